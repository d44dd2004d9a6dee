"""What the commands share: their common options, how they print, and their exit codes."""

import re
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from gpumuster_core import errors, text

Url = Annotated[
    str | None, typer.Option(help="The server, or its connection file. By default GPUMUSTER_URL, or yours here.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
GroupName = Annotated[str, typer.Argument(metavar="GROUP", help="The group's name or id.")]

_EXIT_CODES: dict[type[errors.Error], int] = {
    errors.InvalidError: 2,
    errors.BadIndexError: 2,
    errors.NotFoundError: 3,
    errors.CapacityError: 4,
    errors.AuthError: 5,
    errors.UnavailableError: 6,
    errors.DeadlineError: 7,
    errors.RankError: 8,
}


def exit_code(error: errors.Error) -> int:
    return next((code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)), 1)


def printable(words: str) -> str:
    """Escape control characters, so that text from other people cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], words)


def show(value: object, as_json: bool, *plain: str | Sequence[Sequence[object]]) -> None:
    """A value as JSON, or else sentences and tables, whose first row is their heading."""
    if as_json:
        from gpumuster_core import codec

        print(codec.encode(value).decode(), flush=True)
        return
    for part in plain:
        if isinstance(part, str) or not sys.stdout.isatty():
            print(printable(part if isinstance(part, str) else text.table(part)), flush=True)
        else:
            _draw(part)


def _draw(rows: Sequence[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    colours = {"free": "green", "ready": "green", "ok": "green", "lost": "red", "failed": "red", "problem": "red"}
    colours |= {"succeeded": "green", "faulty": "red"}
    colours |= dict.fromkeys(("waiting", "starting", "warning", "drained", "preempted"), "yellow")
    table = Table(*map(str, rows[0]), box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in rows[1:]:
        table.add_row(*(Text(printable(str(cell)), colours.get(str(cell), "")) for cell in row))
    Console().print(table)


def integers(given: str, what: str) -> list[int]:
    """Parse a list such as `1,2,6` or `0-3,6`. `what` names the option in the error."""
    numbers: list[int] = []
    for part in given.replace(",", " ").strip("[] ").split():
        found = re.fullmatch(r"(?P<first>-?\d{1,18})(?:-(?P<last>\d{1,7}))?", part)
        span = range(int(found["first"]), int(found["last"] or found["first"]) + 1) if found else None
        if not span:
            raise errors.InvalidError(f"{what} must be whole numbers such as 1,2,6 or 0-3, and not {part!r}.")
        numbers += span
    return numbers
