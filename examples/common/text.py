"""Reads a user's text file. Its encoding is never guessed, since a wrong guess raises no error."""

import argparse
import re
from pathlib import Path

_FIX = "Save it as UTF-8 text, or name its encoding, such as --encoding cp1252 or utf-16."


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", help="of the files, such as cp1252 (default: utf-8)")


def read_text(path: Path, encoding: str | None = None) -> str:
    return with_plain_newlines(read_as_written(path, encoding))


def with_plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_as_written(path: Path, encoding: str | None = None) -> str:
    """Without byte-order marks, of which joined files have several."""
    try:
        text = path.read_bytes().decode(encoding or "utf-8")
    except (UnicodeDecodeError, LookupError) as error:
        raise ValueError(f"{path} can't be read: {error}. {_FIX}") from error
    if "\0" in text:  # which is valid UTF-8
        raise ValueError(f"{path} holds zero bytes. {_FIX}")
    if not (text := re.sub("(?<![^\r\n])\ufeff+", "", text)).strip():
        raise ValueError(f"{path} is empty.")
    return text
