"""One class for each pixel."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Self

import keras
import numpy as np
from keras import ops
from PIL import Image

from keras_ctx import _keras_private
from keras_ctx._ops.tensors import Tensor
from keras_ctx.surgery import graph
from keras_ctx.tasks import _drawing
from keras_ctx.tasks._classification import _OneOfSeveral
from keras_ctx.tasks._evaluation import Evaluation, Mistake, by_class, ratio
from keras_ctx.tasks._losses import PixelCrossEntropy
from keras_ctx.tasks._task import Frame, Judged, Size

VOID = 255


@dataclasses.dataclass(frozen=True, eq=False)
class Mask:
    """An image's label. `load()` gives a class number, or `VOID`, for each pixel."""

    read: Callable[[], np.ndarray]
    numbers: np.ndarray
    """The class of each of the 256 values that the file may hold."""
    pixels: dict[int, int]
    """How many it has of each value."""
    checksum: int

    def load(self) -> np.ndarray:
        return np.asarray(self.numbers[self.read()])

    def __int__(self) -> int:
        return self.checksum


@dataclasses.dataclass(frozen=True, eq=False)
class Segments:
    """What `predict` gives for a photo: a class number for each of its pixels."""

    mask: np.ndarray
    class_names: list[str] = dataclasses.field(repr=False)
    photo: Callable[[], np.ndarray] | None = dataclasses.field(default=None, repr=False)

    def overlay(self, opacity: float = 0.5) -> np.ndarray:
        """Return the photo tinted by class, as uint8 RGB."""
        return _drawing.with_mask(self.photo(), self.mask, opacity)  # type: ignore[misc]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.mask, dtype)


@dataclasses.dataclass(frozen=True)
class Segmentation(_OneOfSeveral):
    """Labels are `Mask`s. The model gives what a classifier does, at each pixel of its input.

    Photos are padded, not cut. Void pixels count in no loss or metric.
    """

    axis: int = -1
    """That of the classes in the model's output."""

    titles: ClassVar = {"mean_iou": "Mean IoU", "mean_accuracy": "Mean accuracy"}
    needs_every_class: ClassVar = False
    picture_names: ClassVar = ("overlay", "mask")
    pads: ClassVar = True

    def counts(self, labels: Any) -> np.ndarray:
        totals = np.zeros(VOID + 1, "int64")
        for label in labels:
            np.add.at(totals, label.numbers[list(label.pixels)], list(label.pixels.values()))
        return totals[: len(self.class_names)]

    def renumbered(self, labels: Any, numbers: np.ndarray, classes: int) -> np.ndarray:
        table = np.full(VOID + 1, VOID, "uint8")
        table[: len(numbers)] = numbers
        return np.array([dataclasses.replace(x, numbers=table[x.numbers]) for x in labels])

    def targets(self, labels: Any, frames: Sequence[Frame], size: Size) -> np.ndarray:
        targets = np.empty((len(frames), *size), "int32")
        for target, label, frame in zip(targets, labels, frames, strict=True):
            mask = np.pad(label.load(), 1, constant_values=VOID)
            shape = mask.shape[0] - 2, mask.shape[1] - 2
            rows, columns = (
                np.clip(np.floor(start + step * (np.arange(count) + 0.5)), -1, side).astype(int) + 1
                for start, step, count, side in zip(
                    *frame.placement(shape), size, shape, strict=True
                )
            )
            target[:] = mask[rows][:, columns[::-1] if frame.flipped else columns]
        return targets

    @classmethod
    def class_count(cls, model: keras.Model, shapes: Any) -> int:
        if not isinstance(shapes, tuple) or len(shapes) != 3:
            raise ValueError(f"Expected scores for each pixel. Received outputs of shape {shapes}.")
        return max(2, int(shapes[-1 if graph.data_format(model) == "channels_last" else 0]))

    @classmethod
    def is_implied(cls, model: keras.Model, sample: np.ndarray, shapes: Any) -> bool:
        return isinstance(shapes, tuple) and len(shapes) == 3

    def for_model(
        self, model: keras.Model, sample: np.ndarray, shapes: Any, outputs: str | None = None
    ) -> Self:
        is_last, classes = graph.data_format(model) == "channels_last", len(self.class_names)
        size = sample.shape[1:3] if is_last else sample.shape[2:]
        fitting = {
            (*size, n) if is_last else (n, *size): n
            for n in {classes, 1 if classes == 2 else classes}
        }
        if not isinstance(shapes, tuple) or shapes not in fitting:
            raise ValueError(
                f"Expected the model to give {classes} scores for each of its {size[0]}x{size[1]} "
                f"pixels, as `DeepLabV2(classes={classes})` does. Received: {shapes}."
            )
        task = dataclasses.replace(self, axis=-1 if is_last else 1)
        return super(Segmentation, task).for_model(model, sample, (fitting[shapes],), outputs)

    def recipe(self, is_pretrained: bool) -> str:
        return "segment" if is_pretrained else "dense_from_scratch"

    def objective(self, smoothing: float, class_weights: list[float] | None) -> dict[str, Any]:
        return {
            "loss": PixelCrossEntropy(self.from_logits, smoothing, class_weights, axis=self.axis),
            "weighted_metrics": [MeanIoU(len(self.class_names), self.from_logits, self.axis)],
        }

    def decode(self, outputs: Any, frames: Sequence[Frame], top: int) -> list[Any]:
        masks = (
            self._mask(y, frame, frame.shape) for y, frame in zip(outputs, frames, strict=True)
        )
        return [Segments(m, self.class_names, f.photo) for m, f in zip(masks, frames, strict=True)]

    def records(self, answer: Segments) -> list[dict[str, Any]]:
        shares = np.bincount(answer.mask.ravel()) / answer.mask.size
        present = np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)]
        return [{"class": self.class_names[i], "share": float(shares[i])} for i in present]

    def pictures(self, answer: Segments) -> Iterator[np.ndarray]:
        yield answer.overlay()
        yield answer.mask

    def judge(self, batches: Iterable[Judged]) -> Evaluation:
        names, mistakes, count = self.class_names, [], 0
        confusion = np.zeros((len(names), len(names)), "int64")
        for batch in batches:
            for scores, label, frame in zip(*batch, strict=True):
                true = label.load()
                cells = true.astype("int32") * len(names) + self._mask(scores, frame, true.shape)
                own = np.bincount(cells[true != VOID], minlength=confusion.size).reshape(
                    confusion.shape
                )
                confusion += own
                if (wrong := own - np.diag(np.diag(own))).any():
                    actual, predicted = divmod(int(wrong.argmax()), len(names))
                    mistakes.append(
                        Mistake(count, names[actual], names[predicted], wrong.sum() / own.sum())
                    )
                count += 1
        hits, pixels = np.diag(confusion), confusion.sum(axis=1)
        iou, accuracy = ratio(hits, pixels + confusion.sum(axis=0) - hits), ratio(hits, pixels)
        return Evaluation(
            {"mean_iou": float(np.nanmean(iou)), "mean_accuracy": float(np.nanmean(accuracy))},
            by_class(names, iou=iou, accuracy=accuracy, count=pixels),
            confusion,
            sorted(mistakes, key=lambda mistake: -mistake.score),
            count,
        )

    def _choices(self, outputs: np.ndarray) -> np.ndarray:
        return super()._choices(np.moveaxis(outputs, self.axis, -1))

    def _mask(self, scores: np.ndarray, frame: Frame, shape: Size) -> np.ndarray:
        """Return the classes at `shape`. Scores are resized one at a time, so memory stays low."""
        scores = scores if self.axis == -1 else np.moveaxis(scores, 0, -1)
        scores = self._probabilities(scores) if self.has_one_unit else scores
        extent = np.minimum(np.divide(shape, frame.placement(shape)[1]), frame.size)
        if tuple(extent) == shape:
            return np.asarray(scores[: shape[0], : shape[1]].argmax(axis=2), "uint8")
        best, mask = np.full(shape, -np.inf, "float32"), np.zeros(shape, "uint8")
        for number in range(scores.shape[2]):
            plane = Image.fromarray(np.ascontiguousarray(scores[..., number]))
            own = np.asarray(
                plane.resize(shape[::-1], Image.Resampling.BILINEAR, (0, 0, extent[1], extent[0]))
            )
            mask[own > best] = number
            np.maximum(best, own, out=best)
        return mask


@keras.saving.register_keras_serializable(package="keras_ctx")
class MeanIoU(keras.metrics.Metric):
    """Mean IoU during training, at the size of the batches. A sample's weight covers its pixels."""

    def __init__(
        self, classes: int, from_logits: bool, axis: int, name: str = "mean_iou", **kwargs: Any
    ) -> None:
        super().__init__(name=name, **kwargs)
        _keras_private.mark_as_rising(self)
        self.classes, self.from_logits, self.axis = classes, from_logits, axis
        self.confusion = self.add_variable((classes**2,), "zeros", name="confusion")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        if y_pred.shape[self.axis] == 1:
            predicted = ops.squeeze(y_pred, self.axis) > (0.0 if self.from_logits else 0.5)
        else:
            predicted = ops.argmax(y_pred, self.axis)
        true, predicted = ops.cast(y_true, "int32"), ops.cast(predicted, "int32")
        weights = ops.cast(true < self.classes, "float32")
        if sample_weight is not None:
            weights *= ops.reshape(ops.cast(sample_weight, "float32"), (-1, 1, 1))
        cells = ops.minimum(true, self.classes - 1) * self.classes + predicted
        flat = ops.reshape(weights, (-1,)), ops.reshape(cells, (-1,))
        self.confusion.assign_add(ops.segment_sum(*flat, self.classes**2))

    def result(self) -> Tensor:
        confusion = ops.reshape(self.confusion, (self.classes, self.classes))
        hits = ops.diagonal(confusion)
        unions = ops.sum(confusion, axis=0) + ops.sum(confusion, axis=1) - hits
        return ops.divide_no_nan(
            ops.sum(ops.divide_no_nan(hits, unions)), ops.sum(ops.sign(unions))
        )

    def get_config(self) -> dict[str, Any]:
        names = "classes", "from_logits", "axis"
        return super().get_config() | {name: getattr(self, name) for name in names}
