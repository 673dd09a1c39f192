"""The result of a comparison: its statistics, its table and its plot."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_ctx.analysis._plots import new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class Result:
    """One variant's last-epoch validation accuracies, one for each seed, and its cost."""

    name: str
    top1: list[float]
    top5: list[float]
    parameters: int
    multiply_adds: int
    latency_ms: float


@dataclasses.dataclass(frozen=True)
class Report:
    """The plain model, then each block. Intervals are Student's 95% ones, over the seeds."""

    results: list[Result]
    seeds: list[int]
    validation_images: int

    def difference(self, name: str) -> tuple[float, float]:
        """Return a variant's mean top-1 gain over plain, seed by seed, and its half-interval."""
        (result,) = (result for result in self.results if result.name == name)
        mean, margin = interval(np.subtract(result.top1, self.results[0].top1).tolist())
        # Seeds can agree by chance, and accuracy moves in steps of one image.
        return mean, max(margin, 1 / self.validation_images)

    def verdict(self, name: str) -> str:
        gain, margin = self.difference(name)
        if len(self.seeds) == 1:
            return "one seed: cannot be told from noise"
        return "within noise" if abs(gain) <= margin + 1e-6 else "better" if gain > 0 else "worse"

    def table(self) -> str:
        """Return the results in Markdown."""
        columns = [
            "Model",
            "Top-1 %",
            "Top-5 %",
            "Gain",
            "Verdict",
            "Parameters",
            "MFLOPs",
            "Latency ms",
        ]
        rows = [columns, ["---"] * len(columns)]
        for result in self.results:
            is_plain = result is self.results[0]
            rows.append(
                [
                    re.sub(r"([^\w .=-])", r"\\\1", " ".join(result.name.split())),
                    _percent(*interval(result.top1)),
                    _percent(*interval(result.top5)),
                    "" if is_plain else _percent(*self.difference(result.name), sign="+"),
                    "" if is_plain else self.verdict(result.name),
                    f"{result.parameters:,}",
                    f"{2 * result.multiply_adds / 1e6:,.1f}",
                    f"{result.latency_ms:.1f}",
                ]
            )
        note = (
            f"Last epoch on {self.validation_images:,} validation images, seeds {self.seeds}. "
            "Intervals are 95%, over seeds. A multiply-add is two FLOPs. Latency is for two images."
        )
        return "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{note}\n"

    def plot(self) -> "Figure":
        """Return each variant's top-1 accuracy, with its seeds and interval, beside its cost."""
        figure, (axes,) = new_figure(1, 4, cell=(2.7, 1.2 + 0.4 * len(self.results)), sharey=True)
        for row, result in enumerate(self.results):
            mean, margin = interval(result.top1)
            error = 100 * margin if math.isfinite(margin) else None
            axes[0].errorbar(100 * mean, row, xerr=error, fmt="o", color="C0", capsize=4)
            axes[0].plot(100 * np.array(result.top1), [row] * len(result.top1), "|", color="C1")
            costs = result.parameters / 1e6, 2 * result.multiply_adds / 1e6, result.latency_ms
            for axis, cost in zip(axes[1:], costs, strict=True):
                axis.barh(row, cost, 0.6, color="C0")
        titles = "Top-1 %, 95% interval", "Parameters, millions", "MFLOPs", "Latency, ms"
        for axis, title in zip(axes, titles, strict=True):
            axis.set_xlabel(title)
        names: Any = [result.name for result in self.results]
        axes[0].set_yticks(range(len(names)), names, parse_math=False)
        axes[0].invert_yaxis()
        return figure

    def __str__(self) -> str:
        return self.table()

    def _repr_markdown_(self) -> str:
        return self.table()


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
