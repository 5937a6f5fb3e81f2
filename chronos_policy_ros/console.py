"""Console output. Progress and logs go to standard error, and only results to standard output."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

Item = TypeVar("Item")
# Markup is off, so that users' names and paths are printed verbatim.
stderr_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
stdout_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
for console in (stderr_console, stdout_console):
    if not console.is_terminal:
        console.width = 200


def make_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    grid = Table(*header, box=None, show_header=bool(header), pad_edge=False)
    for row in rows:
        grid.add_row(*(Text("-" if cell is None else str(cell)) for cell in row))
    for column in grid.columns:
        column.overflow = "fold"
    return grid


def track_progress(items: Iterable[Item], label: str, total: int) -> Iterator[Item]:
    yield from track(
        items,
        label,
        total,
        console=stderr_console,
        transient=True,
        disable=not stderr_console.is_terminal,
    )
