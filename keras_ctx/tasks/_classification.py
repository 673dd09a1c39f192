"""One class for each image."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import keras
import numpy as np

from keras_ctx.tasks import _scores
from keras_ctx.tasks._evaluation import Evaluation, Mistake, by_class, ratio
from keras_ctx.tasks._losses import CrossEntropy
from keras_ctx.tasks._task import Frame, Judged, Size, Task


@dataclasses.dataclass(frozen=True)
class _OneOfSeveral(Task):
    """Classes that exclude each other. One unit may stand for the second of two."""

    has_one_unit: bool = False

    @property
    def from_logits(self) -> bool:
        return self.outputs in ("logits", "log_softmax")

    def _probabilities(self, outputs: np.ndarray) -> np.ndarray:
        if not self.has_one_unit:
            return outputs if self.outputs == "softmax" else _scores.softmax(outputs)
        second = outputs if self.outputs == "sigmoid" else _scores.sigmoid(outputs)
        return np.concatenate([1 - second, second], axis=-1)

    def _choices(self, outputs: np.ndarray) -> np.ndarray:
        return np.asarray(self._probabilities(outputs).argmax(axis=-1))

    def _check_shapes(self, shapes: Any, sample: np.ndarray) -> None:
        if (shapes, len(self.class_names)) != ((1,), 2):
            _scores.require_one_each(shapes, len(self.class_names))

    def _with_outputs(self, kind: str, shapes: Any) -> Self:
        if shapes != (1,):
            return dataclasses.replace(super()._with_outputs(kind, shapes), has_one_unit=False)
        if kind not in ("logits", "sigmoid"):
            raise ValueError(
                "A softmax over one unit is always 1. End the model in a sigmoid or in no "
                "activation, or give it two units."
            )
        return dataclasses.replace(self, outputs=kind, has_one_unit=True)


@dataclasses.dataclass(frozen=True)
class Classification(_OneOfSeveral):
    """Labels are class numbers. The model gives a softmax or logits, or one unit for two classes.

    That unit is a logit or a sigmoid, and stands for the second class.
    """

    titles: ClassVar = {"top1": "Top-1", "top5": "Top-5"}
    has_one_winner: ClassVar = True

    def counts(self, labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels, minlength=len(self.class_names))

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def renumbered(self, labels: np.ndarray, numbers: np.ndarray, classes: int) -> np.ndarray:
        return np.asarray(numbers[labels])

    def targets(self, labels: np.ndarray, frames: Sequence[Frame], size: Size) -> np.ndarray:
        return labels.astype("int32")

    @classmethod
    def class_count(cls, model: keras.Model, shapes: Any) -> int:
        return max(2, super().class_count(model, shapes))

    def objective(self, smoothing: float, class_weights: list[float] | None) -> dict[str, Any]:
        if self.has_one_unit:
            metrics = [
                keras.metrics.BinaryAccuracy("top1", threshold=0.0 if self.from_logits else 0.5)
            ]
        else:
            metrics = [
                keras.metrics.SparseCategoricalAccuracy(name="top1"),
                keras.metrics.SparseTopKCategoricalAccuracy(min(5, len(self.class_names)), "top5"),
            ]
        loss = CrossEntropy(self.from_logits, smoothing, class_weights)
        return {"loss": loss, "weighted_metrics": metrics}

    def log_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        return np.asarray(np.log(np.maximum(self._probabilities(outputs), 1e-30)))

    def decode(self, outputs: np.ndarray, frames: Sequence[Frame], top: int) -> list[Any]:
        return _scores.ranked(self._probabilities(outputs), self.class_names, top)

    def judge(self, batches: Iterable[Judged]) -> Evaluation:
        parts = []
        for outputs, labels, _ in batches:
            chances = self._probabilities(outputs)
            # Logits keep their order where their probabilities round to zero.
            order = np.argsort(-(chances if self.has_one_unit else outputs), axis=1, kind="stable")
            in_top5 = (order[:, :5] == labels[:, None]).any(axis=1)
            parts.append((labels, order[:, 0], chances.max(axis=1), in_top5))
        labels, predicted, confidence, in_top5 = map(np.concatenate, zip(*parts, strict=True))

        names, wrong = self.class_names, np.flatnonzero(labels != predicted)
        confusion = np.zeros((len(names), len(names)), "int64")
        np.add.at(confusion, (labels, predicted), 1)
        hits, count = np.diag(confusion), self.counts(labels)
        return Evaluation(
            {"top1": float(np.mean(labels == predicted)), "top5": float(in_top5.mean())},
            by_class(
                names,
                recall=ratio(hits, count),
                precision=ratio(hits, self.counts(predicted)),
                count=count,
            ),
            confusion,
            [
                Mistake(int(i), names[labels[i]], names[predicted[i]], float(confidence[i]))
                for i in wrong[np.argsort(-confidence[wrong], kind="stable")]
            ],
            len(labels),
        )
