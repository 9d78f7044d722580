"""What commands print. Results go to standard output, and all else to standard error.

Text from elsewhere passes through `printable`, and is never read as rich's markup.
"""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

from aenv.client.api import Client, Json

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

    from aenv.client.builds import ByteCounter

MAX_CELL = 200
MIN_LAST_COLUMN_WIDTH = 12
STATE_STYLES = {"running": "green", "paused": "yellow", "ended": "dim"}
LEVEL_STYLES = {"debug": "dim", "warn": "yellow", "error": "red"}


def printable(text: str) -> str:
    """Escape every character that a terminal would interpret rather than show."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else _escape(each) for each in text)


def _escape(character: str) -> str:
    is_stray_byte = "\udc80" <= character <= "\udcff"
    return f"\\x{ord(character) & 0xFF:x}" if is_stray_byte else ascii(character)[1:-1]


def quoted(text: str, also: str = "") -> str:
    """Quote a name if it could pass for several, or for more than a name."""
    if text.isprintable() and not any(each in text for each in ' "\\' + also):
        return text
    escaped = printable(text.replace("\\", "\\\\").replace('"', '\\"'))
    return f'"{escaped}"'


def cut(text: str, length: int = MAX_CELL) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def print_folded(
    mark: str, text: str, *, style: str = "", mark_style: str = "dim", again: str | None = None
) -> None:
    """Print one line behind a mark. What a terminal would wrap goes behind `again`, or spaces."""
    if not sys.stdout.isatty():
        return print(mark + printable(text))
    from rich.cells import chop_cells
    from rich.text import Text

    screen, again = console(), " " * len(mark) if again is None else again
    room = max(2, screen.width - max(len(mark), len(again)))
    for number, piece in enumerate(chop_cells(printable(text), room) or [""]):
        line = Text.assemble((again if number else mark, mark_style), (piece, style))
        screen.print(line, soft_wrap=True)
    return None


def print_status(message: str) -> None:
    print("\n".join(map(printable, message.expandtabs().split("\n"))), file=sys.stderr)


def warn(message: str) -> None:
    print_status(f"Warning: {message}")


def print_error(error: Exception) -> None:
    print_status(f"aenv: {error}")


def warn_if_incomplete(client: Client) -> None:
    if client.unreachable_nodes:
        warn(f"this leaves out nodes that did not answer: {client.unreachable_nodes}")


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def wants_json(asked: bool) -> bool:
    return asked or not sys.stdout.isatty()


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2 if sys.stdout.isatty() else None))


class Column(NamedTuple):
    title: str
    cell: Callable[[Json], object]
    styles: Mapping[str, str] | None = None  # By the text of the cell.
    is_number: bool = False
    # On a narrow terminal, the columns with the highest rank are left out first. Never rank 0.
    rank: int = 0


def table(columns: Sequence[Column], rows: Iterable[Json], width: int) -> "Table":
    """Lay out one line per row. Only the last column is ever cut, so that ids can be copied."""
    from rich.cells import cell_len
    from rich.table import Table
    from rich.text import Text

    texts = [[printable(cut(str(each.cell(row)))) for each in columns] for row in rows]
    titles = [each.title for each in columns]
    widths = [max(map(cell_len, cells)) for cells in zip(titles, *texts, strict=True)]
    shown, last = list(range(len(columns))), len(columns) - 1

    def room_for_last() -> int:
        return width - sum(widths[index] + 2 for index in shown if index != last)

    for index in sorted(shown, key=lambda index: -columns[index].rank):
        if columns[index].rank and room_for_last() < min(widths[last], MIN_LAST_COLUMN_WIDTH):
            shown.remove(index)
    widths[last] = min(widths[last], max(1, room_for_last()))

    result = Table(box=None, pad_edge=False, header_style="bold")
    for index in shown:
        result.add_column(
            titles[index],
            justify="right" if columns[index].is_number else "left",
            no_wrap=True,
            width=widths[index],
        )
    for cells in texts:
        result.add_row(
            *(Text(cells[i], (columns[i].styles or {}).get(cells[i], "")) for i in shown)
        )
    return result


def show_list(rows: list[Json], columns: Sequence[Column], *, as_json: bool, if_none: str) -> None:
    if wants_json(as_json):
        print_json(rows)
    elif rows:
        screen = console()
        screen.print(table(columns, rows, screen.width))
    else:
        print_status(if_none)


@contextmanager
def spinner(title: str) -> Iterator[None]:
    """Show a spinner during the block, if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(
        *columns,
        console=console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # Or what is meant for a pipe goes to the terminal.
    ) as progress:
        progress.add_task(printable(title), total=None)
        yield


@contextmanager
def transfer_bar(title: str, measure: Callable[[], int | None]) -> Iterator["ByteCounter"]:
    """Show a bar of bytes on a terminal. Yields a filter that advances it as chunks pass."""
    if not sys.stderr.isatty():
        yield lambda chunks: chunks
        return
    from rich import progress

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        console=console(stderr=True),
        transient=True,
    ) as bars:
        bar = bars.add_task(printable(title), total=None)
        bars.update(bar, total=measure())

        def count(chunks: Iterator[bytes]) -> Iterator[bytes]:
            for chunk in chunks:
                yield chunk
                bars.advance(bar, len(chunk))

        yield count


def size(count: float) -> str:
    units = ["B", "KiB", "MiB", "GiB", "TiB"]
    while count >= 1000 and len(units) > 1:
        count, units = count / 1024, units[1:]
    return f"{count:.1f}".removesuffix(".0") + f" {units[0]}"


def mebibytes(count: int) -> str:
    return size(count << 20)


def duration(seconds: float) -> str:
    scales = (("d", 86400), ("h", 3600), ("m", 60))
    unit, scale = next((each for each in scales if seconds >= 2 * each[1]), ("s", 1))
    return f"{max(0, round(seconds / scale))}{unit}"


def seconds_until(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp() - time.time()


def age(timestamp: str) -> str:
    return duration(-seconds_until(timestamp))


def plural(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def short_name(reference: str) -> str:
    return reference.removesuffix(":default")
