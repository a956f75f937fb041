"""What is built on the ops for people to use: the `lfattn` command, the self-test and plots."""
