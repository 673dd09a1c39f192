"""The result of a comparison: its statistics, its table and its plot."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_ctx._display import literal, new_figure, table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class Result:
    """One variant's validation metrics, each a list by seed, with its cost and its blocks' sites.

    Each metric is an attribute too, as in `result.top1`.
    """

    name: str
    metrics: dict[str, list[float]]
    parameters: int
    multiply_adds: int
    latency_ms: float
    sites: list[str] = dataclasses.field(default_factory=list)

    def __getattr__(self, name: str) -> list[float]:
        if name not in vars(self).get("metrics", ()):
            raise AttributeError(name)
        return self.metrics[name]


@dataclasses.dataclass(frozen=True)
class Report:
    """The plain model, then each block. Intervals are Student's 95% ones, over the seeds.

    Attributes:
        titles: The heading of each metric. Gains are in the first.
        start: The starting weights, in words.
    """

    results: list[Result]
    seeds: list[int]
    validation_images: int
    titles: dict[str, str]
    start: str

    def difference(self, name: str) -> tuple[float, float]:
        """Return a variant's mean gain over plain, seed by seed, and its half-interval."""
        (result,) = (result for result in self.results if result.name == name)
        mean, margin = interval(
            np.subtract(self._main(result), self._main(self.results[0])).tolist()
        )
        # Seeds can agree by chance, and accuracy moves in steps of one image.
        return mean, max(margin, 1 / self.validation_images)

    def verdict(self, name: str) -> str:
        gain, margin = self.difference(name)
        if len(self.seeds) == 1:
            return "one seed: cannot be told from noise"
        return "within noise" if abs(gain) <= margin + 1e-6 else "better" if gain > 0 else "worse"

    def table(self) -> str:
        """Return the results in Markdown."""
        metrics = [f"{title} %" for title in self.titles.values()]
        columns = ["Model", *metrics, "Gain", "Verdict", "Parameters", "MFLOPs", "Latency ms"]
        rows = [
            [
                literal(result.name),
                *(_percent(*interval(result.metrics[key])) for key in self.titles),
                _percent(*self.difference(result.name), sign="+") if row else "",
                self.verdict(result.name) if row else "",
                f"{result.parameters:,}",
                f"{2 * result.multiply_adds / 1e6:,.1f}",
                f"{result.latency_ms:.1f}",
            ]
            for row, result in enumerate(self.results)
        ]
        note = (
            f"Each run's final model on {self.validation_images:,} validation images, seeds "
            f"{self.seeds}. Intervals are 95%, over seeds. A multiply-add is two FLOPs. Latency is "
            "for two images."
        )
        sites = "".join(
            f"- {literal(r.name)} is after {literal(', '.join(r.sites))}\n"
            for r in self.results[1:]
        )
        return (
            f"{table(columns, rows)}\n{note}\n\n- Starting weights: {literal(self.start)}\n{sites}"
        )

    def plot(self) -> "Figure":
        """Return each variant's first metric, with its seeds and interval, beside its cost."""
        figure, (axes,) = new_figure(1, 4, cell=(2.7, 1.2 + 0.4 * len(self.results)), sharey=True)
        for row, result in enumerate(self.results):
            values = self._main(result)
            mean, margin = interval(values)
            error = 100 * margin if math.isfinite(margin) else None
            axes[0].errorbar(100 * mean, row, xerr=error, fmt="o", color="C0", capsize=4)
            axes[0].plot(100 * np.array(values), [row] * len(values), "|", color="C1")
            costs = result.parameters / 1e6, 2 * result.multiply_adds / 1e6, result.latency_ms
            for axis, cost in zip(axes[1:], costs, strict=True):
                axis.barh(row, cost, 0.6, color="C0")
        first = f"{next(iter(self.titles.values()))} %, 95% interval"
        for axis, title in zip(
            axes, (first, "Parameters, millions", "MFLOPs", "Latency, ms"), strict=True
        ):
            axis.set_xlabel(title)
        names: Any = [result.name for result in self.results]
        axes[0].set_yticks(range(len(names)), names, parse_math=False)
        axes[0].invert_yaxis()
        return figure

    def __str__(self) -> str:
        return self.table()

    def _repr_markdown_(self) -> str:
        return self.table()

    def _main(self, result: Result) -> list[float]:
        return result.metrics[next(iter(self.titles))]


def interval(values: Sequence[float]) -> tuple[float, float]:
    """Return the mean and the half-width of its 95% interval, which one value leaves infinite."""
    count = len(values)
    if count == 1:
        return values[0], math.inf
    # With t = sqrt(n - 1) tan(angle), Student's density is proportional to cos(angle)^(n - 2).
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (count - 2))
    quantile = math.sqrt(count - 1) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
    return float(np.mean(values)), quantile * float(np.std(values, ddof=1)) / math.sqrt(count)


def _percent(mean: float, margin: float, sign: str = "") -> str:
    return f"{100 * mean:{sign}.2f}" + (f" ± {100 * margin:.2f}" if math.isfinite(margin) else "")
