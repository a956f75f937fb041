"""`make gpu-check`: runs the tests and benchmarks that need a GPU, within a time limit."""
