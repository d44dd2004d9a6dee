"""Wording shared by messages and tables."""

import html
import re
from collections.abc import Iterable, Sequence

from gpumuster_core.errors import InvalidError

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.\-]{0,127}")


def check_name(name: object, what: str) -> str:
    """Refuse a name that could be mistaken for a path, markup or an option."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InvalidError(
            f"{name!r:.200} cannot name a {what}. Use 1 to 128 letters, digits, '_', '.' and '-', "
            "and do not start with '.' or '-'."
        )
    return name


def count(number: float, noun: str) -> str:
    """`1 GPU`, `2 GPUs`."""
    digits = f"{number:,}" if isinstance(number, int) else f"{number:,.12g}"
    return f"{digits} {noun}{'' if number == 1 else 's'}"


def some(items: Iterable[object], most: int = 12) -> str:
    """A list for a message, cut short if it is long."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest or "none"


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """`rank 1`, `ranks 0, 2`."""
    ordered = sorted(numbers)
    return f"{noun}{'' if len(ordered) == 1 else 's'} {some(ordered)}"


def size(nbytes: float) -> str:
    """`1.5 GiB`."""
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}" if nbytes >= 999 else f"{nbytes:.3g} {unit}"
        nbytes /= 1024
    return f"{nbytes:,.1f} TiB"


def duration(seconds: float) -> str:
    """`45 s`, `12 min`, `3.5 h`, `2 d`."""
    for unit, length in (("d", 86400), ("h", 3600)):
        if seconds >= 2 * length:
            return f"{round(seconds / length, 1):g} {unit}"
    return f"{seconds / 60:.0f} min" if seconds >= 120 else f"{max(seconds, 0):.0f} s"


def sentence(clause: str) -> str:
    """With a capital letter and a full stop."""
    return f"{clause[:1].upper()}{clause[1:]}."


def table(rows: Sequence[Sequence[object]]) -> str:
    """Rows of cells as aligned plain text."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def html_table(rows: Sequence[Sequence[object]], caption: str) -> str:
    """The same for a notebook. The first row is the heading."""

    def cells(row: Sequence[object], tag: str) -> str:
        return "".join(f'<{tag} style="text-align: left">{html.escape(str(cell))}</{tag}>' for cell in row)

    body = "".join(f"<tr>{cells(row, 'td')}</tr>" for row in rows[1:])
    head = f"<thead><tr>{cells(rows[0], 'th')}</tr></thead>"
    return f"<p>{html.escape(caption)}</p><table>{head}<tbody>{body}</tbody></table>"
