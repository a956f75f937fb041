"""Reads a user's text file, however it was saved."""

import argparse
import re
import sys
from pathlib import Path

import chardet

# Those that people still save in. With all of chardet's, rare ones win on short files.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256"),
    *("koi8-r", "koi8-u", "cp866", "iso8859-5", "mac-cyrillic"),
    *("iso8859-2", "gb18030", "big5hkscs", "cp932", "euc_jis_2004", "cp949"),
)


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", help="of the files, such as cp1251 (default: detected)")


def read_text(path: Path, encoding: str | None = None) -> str:
    return with_plain_newlines(read_as_written(path, encoding))


def with_plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_as_written(path: Path, encoding: str | None = None) -> str:
    """Without byte-order marks, of which joined files have several."""
    data, fix = path.read_bytes(), "or name its encoding with --encoding"
    if encoding is None:
        found = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=sys.maxsize)
        if (encoding := found["encoding"]) is None:
            raise ValueError(
                f"{path} is not plain text. Export it as text or CSV, {fix}, such as utf-8."
            )
        if not encoding.lower().startswith(("ascii", "utf")):
            print(
                f"{path} is not UTF-8. Reading it as {encoding}: see --encoding.", file=sys.stderr
            )
    try:
        text = re.sub("(?<![^\r\n])\ufeff+", "", data.decode(encoding))
    except UnicodeDecodeError as error:
        before = with_plain_newlines(error.object[: error.start].decode(error.encoding, "replace"))
        line = before.count("\n") + 1
        raise ValueError(f"{path}, line {line}: not {encoding} text. Mend it, {fix}.") from error
    except LookupError as error:
        raise ValueError(f"--encoding {encoding} is unknown. Try utf-8 or cp1252.") from error
    if "\0" in text:
        raise ValueError(f"{path} holds zero bytes. Export it as text or CSV, {fix}.")
    if not text.strip():
        raise ValueError(f"{path} is empty.")
    return text
