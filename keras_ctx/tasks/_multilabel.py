"""Any number of classes for each image."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from keras_ctx import _keras_private
from keras_ctx._ops.tensors import Tensor
from keras_ctx.surgery import ends
from keras_ctx.tasks import _scores
from keras_ctx.tasks._evaluation import Evaluation, Mistake, by_class, ratio
from keras_ctx.tasks._losses import BinaryCrossEntropy
from keras_ctx.tasks._task import Frame, Judged, Size, Task

_BINS, _LARGEST_LOGIT = 1024, 16.0


@dataclasses.dataclass(frozen=True)
class MultiLabel(Task):
    """Labels are rows of 0 and 1. The model gives a sigmoid or a logit for each class.

    A class counts as predicted above a probability of one half.
    """

    titles: ClassVar = {"mean_ap": "Mean AP"}
    takes: ClassVar = ("logits", "sigmoid")
    activation: ClassVar = "sigmoid"

    def counts(self, labels: np.ndarray) -> np.ndarray:
        return np.asarray(labels.sum(axis=0, dtype="int64"))

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """Group images by their rarest class."""
        rarest_first = np.argsort(self.counts(labels), kind="stable")
        return np.where(
            labels.any(axis=1), rarest_first[labels[:, rarest_first].argmax(axis=1)], -1
        )

    def renumbered(self, labels: np.ndarray, numbers: np.ndarray, classes: int) -> np.ndarray:
        moved = np.zeros((len(labels), classes), labels.dtype)
        moved[:, numbers] = labels
        return moved

    def targets(self, labels: np.ndarray, frames: Sequence[Frame], size: Size) -> np.ndarray:
        return labels.astype("float32")

    @classmethod
    def is_implied(cls, model: keras.Model, sample: np.ndarray, shapes: Any) -> bool:
        is_row = isinstance(shapes, tuple) and len(shapes) == 1 and shapes != (1,)
        return is_row and ends.scores(model, sample.shape[1:]).kind == "sigmoid"

    def objective(self, smoothing: float, class_weights: list[float] | None) -> dict[str, Any]:
        from_logits = self.outputs == "logits"
        return {
            "loss": BinaryCrossEntropy(from_logits, smoothing, class_weights),
            "weighted_metrics": [MeanAveragePrecision(len(self.class_names), from_logits)],
        }

    def decode(self, outputs: np.ndarray, frames: Sequence[Frame], top: int) -> list[Any]:
        return _scores.ranked(self._probabilities(outputs), self.class_names, top)

    def judge(self, batches: Iterable[Judged]) -> Evaluation:
        outputs, labels = map(np.concatenate, zip(*(batch[:2] for batch in batches), strict=True))
        chances, present = self._probabilities(outputs), labels > 0
        predicted = chances > 0.5
        cells = 2 * present + predicted
        confusion = np.stack([(cells == cell).sum(axis=0) for cell in range(4)], axis=1)
        precisions = np.array(list(map(_average_precision, outputs.T, present.T)))
        hits, count = confusion[:, 3], present.sum(axis=0)
        errors = np.abs(chances - present).max(axis=1)
        wrong = np.flatnonzero((present != predicted).any(axis=1))

        def listed(row: np.ndarray) -> str:
            return ", ".join(self.class_names[i] for i in np.flatnonzero(row)) or "nothing"

        return Evaluation(
            {"mean_ap": float(np.nanmean(precisions))},
            by_class(
                self.class_names,
                ap=precisions,
                recall=ratio(hits, count),
                precision=ratio(hits, predicted.sum(axis=0)),
                count=count,
            ),
            confusion.reshape(-1, 2, 2),
            [
                Mistake(int(i), listed(present[i]), listed(predicted[i]), float(errors[i]))
                for i in wrong[np.argsort(-errors[wrong], kind="stable")]
            ],
            len(labels),
        )

    def _probabilities(self, outputs: np.ndarray) -> np.ndarray:
        return outputs if self.outputs == "sigmoid" else _scores.sigmoid(outputs)

    def _choices(self, outputs: np.ndarray) -> np.ndarray:
        return self._probabilities(outputs) > 0.5

    def _check_shapes(self, shapes: Any, sample: np.ndarray) -> None:
        _scores.require_one_each(shapes, len(self.class_names))

    def _balanced(self, labels: np.ndarray) -> np.ndarray:
        """Weigh each class's images as much, in all, as the images without it."""
        counts = self.counts(labels)
        return np.asarray(np.maximum(len(labels) - counts, 1) / np.maximum(counts, 1))


@keras.saving.register_keras_serializable(package="keras_ctx")
class MeanAveragePrecision(keras.metrics.Metric):
    """Mean AP during training, from a histogram of each class's logits in steps of 1/32."""

    def __init__(
        self, classes: int, from_logits: bool, name: str = "mean_ap", **kwargs: Any
    ) -> None:
        super().__init__(name=name, **kwargs)
        _keras_private.mark_as_rising(self)
        self.classes, self.from_logits = classes, from_logits
        self.histogram = self.add_variable((classes * _BINS, 2), "zeros", name="histogram")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        y_true, y_pred = ops.cast(y_true, "float32"), ops.cast(y_pred, "float32")
        logits = y_pred if self.from_logits else ops.log(y_pred + 1e-9) - ops.log(1 - y_pred + 1e-9)
        bins = ops.clip((1 - ops.nan_to_num(logits) / _LARGEST_LOGIT) * (_BINS / 2), 0, _BINS - 1)
        cells = ops.cast(bins, "int32") + _BINS * ops.arange(self.classes, dtype="int32")
        counts = ops.stack([y_true, ops.ones_like(y_true)], axis=2)
        if sample_weight is not None:
            counts *= ops.reshape(ops.cast(sample_weight, "float32"), (-1, 1, 1))
        flat = ops.reshape(counts, (-1, 2)), ops.reshape(cells, (-1,))
        self.histogram.assign_add(ops.segment_sum(*flat, self.classes * _BINS))

    def result(self) -> Tensor:
        counts = ops.reshape(self.histogram, (self.classes, _BINS, 2))
        above = ops.cumsum(counts, axis=1)
        precision, positives = ops.divide_no_nan(above[..., 0], above[..., 1]), above[:, -1, 0]
        each = ops.divide_no_nan(ops.sum(counts[..., 0] * precision, axis=1), positives)
        return ops.divide_no_nan(ops.sum(each), ops.sum(ops.sign(positives)))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"classes": self.classes, "from_logits": self.from_logits}


def _average_precision(scores: np.ndarray, present: np.ndarray) -> float:
    """Return the mean precision at each image with the class. Equal scores share one threshold."""
    if not present.any():
        return np.nan
    ours = np.sort(scores[present])
    hits = len(ours) - np.searchsorted(ours, ours)
    return float(np.mean(hits / (len(scores) - np.searchsorted(np.sort(scores), ours))))
