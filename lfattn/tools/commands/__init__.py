"""One module for each subcommand of `lfattn`, with `declare(parser)` and `run(options)`."""
