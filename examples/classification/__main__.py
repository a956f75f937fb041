"""Runs the recipe as a command."""

from examples.classification import main
from examples.common import command

if __name__ == "__main__":
    with command.reporting_errors():
        main()
