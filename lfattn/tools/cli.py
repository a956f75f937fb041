"""The `lfattn` command."""

import argparse
import sys
from collections.abc import Sequence

from lfattn import __version__
from lfattn.core.errors import BackendError
from lfattn.tools.commands import build, check, convert, info

COMMANDS = {"info": info, "check": check, "build": build, "convert": convert}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="lfattn",
        description="lfattn makes transformer models faster on long inputs, and lets an encoder "
        "read documents of any length.",
        epilog="Start with `lfattn info`. For a command's options, add --help after it.",
    )
    parser.add_argument("--version", action="version", version=f"lfattn {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for name, module in COMMANDS.items():
        module.declare(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    options = parser.parse_args(arguments)
    try:
        COMMANDS[options.command].run(options)
    except (BackendError, OSError, ValueError) as error:
        sys.exit(f"lfattn {options.command}: {error}")
