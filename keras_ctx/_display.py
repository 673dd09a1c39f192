"""Progress bars, and figures and tables in which a user's names stay plain text."""

import contextvars
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure


SHOWS_PROGRESS = contextvars.ContextVar("shows_progress", default=False)
"""The command sets it. The library by itself draws no bar."""


def progress(title: str, images: int) -> Any:
    """Return a bar that appears once the work has taken a second."""
    from tqdm import tqdm

    is_hidden, pause = not SHOWS_PROGRESS.get(), 0.1 if sys.stderr.isatty() else 5
    options = {"unit": " images", "delay": 1, "mininterval": pause, "leave": False}
    return tqdm(desc=title, total=images, disable=is_hidden, **options)


def print_line(text: str) -> None:
    """Print above any bar."""
    from tqdm import tqdm

    tqdm.write(text)


def blank_figure(width: float, height: float) -> "Figure":
    """Return a figure of that many inches, which opens no window."""
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def new_figure(
    rows: int, columns: int, cell: tuple[float, float], **options: Any
) -> tuple["Figure", Any]:
    """Return a figure and its (rows, columns) axes, each about `cell` inches."""
    figure = blank_figure(cell[0] * columns, cell[1] * rows)
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def literal(text: str) -> str:
    """Return Markdown that shows `text` as it is, on one line."""
    return re.sub(r"([^\w .,=-]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
