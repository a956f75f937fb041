"""Runs the recipe as a command."""

from examples.common import command
from examples.tagging import main

if __name__ == "__main__":
    with command.reporting_errors():
        main()
