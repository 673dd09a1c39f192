"""A box and a class for each object in an image."""

import dataclasses
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Self

import keras
import numpy as np

from keras_ctx import layers
from keras_ctx.surgery import graph
from keras_ctx.tasks import _drawing
from keras_ctx.tasks._average_precision import judge_boxes
from keras_ctx.tasks._detector_training import CROWD, EMPTY, Computed, Trainer
from keras_ctx.tasks._evaluation import Evaluation
from keras_ctx.tasks._task import Frame, Judged, Size, Task

_LEAST_VISIBLE = (
    0.3  # of a box that augmentation has cut. With less, it is neither object nor background
)


@dataclasses.dataclass(frozen=True, eq=False)
class Objects:
    """An image's label: (N, 4) boxes of left, top, right and bottom, in the photo's own pixels."""

    boxes: np.ndarray
    classes: np.ndarray
    is_crowd: np.ndarray
    is_difficult: np.ndarray
    shape: Size
    """The photo's height and width."""

    def __int__(self) -> int:
        """Return a checksum."""
        parts = self.boxes, self.classes, self.is_crowd, self.is_difficult
        return zlib.crc32(np.column_stack(parts).astype("<f8").tobytes())


@dataclasses.dataclass(frozen=True, eq=False)
class Found:
    """What `predict` gives for a photo: its objects, best first, with boxes in its own pixels."""

    boxes: np.ndarray
    classes: np.ndarray
    scores: np.ndarray
    names: list[str]
    photo: Callable[[], np.ndarray] | None = dataclasses.field(default=None, repr=False)

    def overlay(self, least_score: float = 0.5) -> np.ndarray:
        """Return the photo with those boxes drawn that reach a score, as uint8 RGB."""
        shown = np.flatnonzero(self.scores >= least_score)
        captions = [f"{self.names[i]} {self.scores[i]:.0%}" for i in shown]
        return _drawing.with_boxes(self.photo(), self.boxes[shown], self.classes[shown], captions)  # type: ignore[misc]


@dataclasses.dataclass(frozen=True)
class Detection(Task):
    """Labels are `Objects`. The model is an `applications.FasterRCNN`. Photos are padded, not cut.

    Attributes:
        most_objects: The most that any image has.
    """

    most_objects: int = 1

    titles: ClassVar = {"ap": "AP", "ap50": "AP50"}
    takes: ClassVar = ()
    needs_every_class: ClassVar = False
    picture_names: ClassVar = ("overlay",)
    pads: ClassVar = True

    def counts(self, labels: Any) -> np.ndarray:
        classes = np.concatenate([label.classes[~label.is_crowd] for label in labels])
        return np.bincount(classes, minlength=len(self.class_names))

    def renumbered(self, labels: Any, numbers: np.ndarray, classes: int) -> np.ndarray:
        return np.array([dataclasses.replace(x, classes=numbers[x.classes]) for x in labels])

    def targets(self, labels: Any, frames: Sequence[Frame], size: Size) -> np.ndarray:
        targets = np.zeros((len(frames), self.most_objects, 5), "float32")
        targets[..., 4] = EMPTY
        for rows, label, frame in zip(targets, labels, frames, strict=True):
            corner, step = frame.placement(label.shape)
            moved = (label.boxes - np.tile(corner[::-1], 2)) / np.tile(step[::-1], 2)
            cut = np.clip(moved, 0, np.tile(size[::-1], 2))
            is_whole = _areas(cut) >= _LEAST_VISIBLE * _areas(moved)
            if frame.flipped:
                cut[:, [0, 2]] = size[1] - cut[:, [2, 0]]
            kinds = np.where(is_whole & ~label.is_crowd, label.classes, CROWD)
            rows[: len(cut)] = np.column_stack([cut, kinds])
        return targets

    @classmethod
    def class_count(cls, model: keras.Model, shapes: Any) -> int:
        layer = last_layer(model)
        if layer is None:
            raise ValueError(
                f"Expected an `applications.FasterRCNN` for detection. Received: {model.name}"
            )
        return int(layer.classes)

    @classmethod
    def is_implied(cls, model: keras.Model, sample: np.ndarray, shapes: Any) -> bool:
        return last_layer(model) is not None

    def for_model(
        self, model: keras.Model, sample: np.ndarray, shapes: Any, outputs: str | None = None
    ) -> Self:
        if (count := self.class_count(model, shapes)) != len(self.class_names):
            raise ValueError(
                f"Expected a detector of the data's {len(self.class_names)} classes: build it with "
                f"`classes={len(self.class_names)}`, without the background. Received: {count}"
            )
        return self

    def recipe(self, is_pretrained: bool) -> str:
        return "detect" if is_pretrained else "dense_from_scratch"

    def trainer(self, model: keras.Model) -> keras.Model:
        return Trainer(model)

    def objective(self, smoothing: float, class_weights: list[float] | None) -> dict[str, Any]:
        return {"loss": Computed(class_weights)}

    def decode(self, outputs: Any, frames: Sequence[Frame], top: int) -> list[Any]:
        return [self._found(outputs, row, frame, frame.shape) for row, frame in enumerate(frames)]

    def records(self, answer: Found) -> list[dict[str, Any]]:
        sides = ("left", "top", "right", "bottom")
        return [
            {"class": name, "score": score, **dict(zip(sides, box, strict=True))}
            for name, score, box in zip(
                answer.names, answer.scores.tolist(), answer.boxes.tolist(), strict=True
            )
        ]

    def pictures(self, answer: Found) -> Iterator[np.ndarray]:
        yield answer.overlay()

    def judge(self, batches: Iterable[Judged]) -> Evaluation:
        pairs = [
            (label, self._found(outputs, row, frame, label.shape))
            for outputs, labels, frames in batches
            for row, (label, frame) in enumerate(zip(labels, frames, strict=True))
        ]
        return judge_boxes(pairs, self.class_names)

    def _found(self, outputs: Any, row: int, frame: Frame, shape: Size) -> Found:
        corner, step = frame.placement(shape)
        boxes = outputs["boxes"][row] * np.tile(step[::-1], 2) + np.tile(corner[::-1], 2)
        boxes = np.clip(boxes, 0, np.tile(shape[::-1], 2)).astype("float32")
        kept = (outputs["classes"][row] >= 0) & (_areas(boxes) > 0)  # not all in the padding
        classes = outputs["classes"][row][kept]
        names = [self.class_names[number] for number in classes]
        return Found(boxes[kept], classes, outputs["scores"][row][kept], names, frame.photo)


def last_layer(model: keras.Model) -> layers.Detections | None:
    """Return the layer that makes a model a detector, if it has one."""
    parts = model.layers if graph.has_graph(model) else ()
    return next((layer for layer in parts if isinstance(layer, layers.Detections)), None)


def _areas(boxes: np.ndarray) -> np.ndarray:
    return np.asarray(np.prod(boxes[:, 2:] - boxes[:, :2], axis=1))
