"""Plain-text tables that are also Markdown."""

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    header, *body = ([cell.ljust(n) for cell, n in zip(row, widths, strict=True)] for row in rows)
    lines = [header, ["-" * n for n in widths], *body]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
