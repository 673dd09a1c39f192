"""The result of `recipes.evaluate`: as data, as a table and as a picture."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from keras_ctx import _display

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_CLASSES = 30  # in the table and the picture
_COLUMNS = 6


class Mistake(NamedTuple):
    """An image that the model got wrong."""

    row: int
    """Its place in the split."""
    label: str
    predicted: str
    score: float
    """How bad it is, from 0 to 1. For a class, it is the probability given to the wrong answer."""
    file: str | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """How a model does on a split. Every figure is a fraction, and NaN where it is undefined.

    Attributes:
        metrics: The task's figures for the whole split.
        per_class: Each class's figures, the one that ranks it first, and its `count`.
        confusion: Counts, with a row for each true class and a column for each predicted one. For
            several labels it is (classes, 2, 2): each class's own table of absent and present. For
            boxes, the last row and column are the background.
        mistakes: The images that the model got wrong, worst first.
        count: How many images were judged.
        split: Which they were: `"test"`, `"validation"` or `"all"`.
    """

    metrics: dict[str, float]
    per_class: dict[str, dict[str, float]] = dataclasses.field(repr=False)
    confusion: np.ndarray = dataclasses.field(repr=False)
    mistakes: list[Mistake] = dataclasses.field(repr=False)
    count: int
    split: str = "all"
    picture: Callable[[int], np.ndarray] | None = dataclasses.field(default=None, repr=False)

    def table(self) -> str:
        """Return the metrics and the classes in Markdown, the weakest class first."""
        names = list(self.per_class)
        keys = list(self.per_class[names[0]])
        rows = [
            [_display.literal(names[i]), *(_cell(k, self.per_class[names[i]][k]) for k in keys)]
            for i in self._weakest()
        ]
        figures = ", ".join(f"{name} {value:.2%}" for name, value in self.metrics.items())
        part = "" if self.split == "all" else f" {self.split}"
        shown = f" The {len(rows)} weakest classes:" if len(rows) < len(names) else ""
        heading = f"On {self.count:,}{part} images: {figures}.{shown}\n\n"
        return heading + _display.table(["class", *keys], rows)

    def plot(self, mistakes: int = 12) -> "Figure":
        """Return the classes' figures, their confusion, and that many of the worst mistakes."""
        shown = self.mistakes[:mistakes] if self.picture else []
        classes, rows = sorted(self._weakest()), -(-len(shown) // _COLUMNS)
        heights = [2.4 + 0.25 * len(classes), *[2.5 * rows] * bool(rows)]
        figure = _display.blank_figure(13, sum(heights))
        top, *bottom = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
        bars, matrix = top.subplots(1, 2, width_ratios=(1, 1.3))
        top.suptitle(self.table().partition("\n")[0], parse_math=False)
        self._plot_classes(bars, classes)
        self._plot_confusion(matrix, classes)
        for panel in bottom:
            self._plot_mistakes(panel.subplots(rows, _COLUMNS, squeeze=False).ravel(), shown)
        return figure

    def __str__(self) -> str:
        return self.table()

    def _repr_markdown_(self) -> str:
        return self.table()

    def _weakest(self) -> list[int]:
        scores = [next(iter(figures.values())) for figures in self.per_class.values()]
        return list(np.argsort(scores, kind="stable")[:_MOST_CLASSES])

    def _plot_classes(self, axis: Any, classes: list[int]) -> None:
        entries = list(self.per_class.items())
        key = next(iter(entries[0][1]))
        axis.barh(range(len(classes)), [100 * entries[i][1][key] for i in classes])
        names = [f"{_short(entries[i][0])} ({entries[i][1]['count']:,})" for i in classes]
        axis.set_yticks(range(len(classes)), names, parse_math=False)
        axis.set(xlim=(0, 100), ylim=(len(classes) - 0.5, -0.5), xlabel=f"{key}, %")

    def _plot_confusion(self, axis: Any, classes: list[int]) -> None:
        every = list(self.per_class)
        rows = columns = [_short(every[i]) for i in classes]
        if self.confusion.ndim == 3:
            counts = self.confusion[classes].reshape(-1, 4)[:, [3, 2, 1]]
            columns, totals = ["found", "missed", "false alarm"], counts.sum(axis=1)
        else:
            counts, totals = (
                self.confusion[np.ix_(classes, classes)],
                self.confusion[classes].sum(1),
            )
            if len(self.confusion) > len(every):
                counts = np.column_stack([counts, self.confusion[classes, -1]])
                columns = [*rows, "nothing"]
            axis.set(xlabel="predicted", ylabel="true")
        shares = counts / np.maximum(totals, 1)[:, None]
        axis.imshow(shares, "Blues", vmin=0, vmax=1, aspect="auto")
        for (row, column), count in np.ndenumerate(counts):
            text = f"{count}" if counts.max() < 100_000 else f"{shares[row, column]:.0%}"
            if count and text != "0%":
                colour = "white" if shares[row, column] > 0.5 else "black"
                axis.text(column, row, text, ha="center", va="center", color=colour, fontsize=8)
        axis.set_xticks(range(len(columns)), columns, rotation=45, ha="right", parse_math=False)
        axis.set_yticks(range(len(rows)), rows, parse_math=False)

    def _plot_mistakes(self, axes: Sequence[Any], mistakes: list[Mistake]) -> None:
        for axis in axes:
            axis.set_axis_off()
        for axis, (row, label, predicted, score, file) in zip(axes, mistakes, strict=False):
            image = np.clip(self.picture(row), 0, 255).astype("uint8")  # type: ignore[misc]
            axis.imshow(image[..., :3] if image.shape[2] > 2 else image[..., [0, 0, 0]])
            source = f"image {row}" if file is None else _short(file, from_end=True)
            title = f"true: {_short(label)}\nmodel: {_short(predicted)} ({score:.0%})\n{source}"
            axis.set_title(title, fontsize=8, parse_math=False)


def by_class(names: Sequence[str], **figures: np.ndarray) -> dict[str, dict[str, float]]:
    """Return `Evaluation.per_class`. Classes that share a name are told apart by their numbers."""
    repeats = collections.Counter(names)
    keys = [name if repeats[name] == 1 else f"{name} ({i})" for i, name in enumerate(names)]
    return {key: {k: v[i].item() for k, v in figures.items()} for i, key in enumerate(keys)}


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.where(whole > 0, part / np.maximum(whole, 1), np.nan)


def _cell(key: str, value: float) -> str:
    return f"{value:,}" if key == "count" else "" if np.isnan(value) else f"{value:.1%}"


def _short(text: str, from_end: bool = False, most: int = 28) -> str:
    text = " ".join(text.encode(errors="replace").decode().split())
    return (
        text
        if len(text) <= most
        else f"…{text[1 - most :]}"
        if from_end
        else f"{text[: most - 1]}…"
    )
