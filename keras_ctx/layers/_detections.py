"""A detector's last step: from each region's scores and deltas to a list of objects."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_ctx._ops import boxes
from keras_ctx._ops.tensors import Tensor

_CANDIDATES_FOR_EACH = 4


@keras.saving.register_keras_serializable(package="keras_ctx")
class Detections(keras.layers.Layer):
    """Call as `layer(regions, logits, deltas)`. It gives `boxes`, `classes` and `scores`.

    `logits` has a row for each region of each image, with the background last, and `deltas` has
    four numbers for each other class. Objects come best first. Places that none fills have the
    class -1 and a score of 0.

    Args:
        image_size: The (height, width) that boxes are clipped to.
        classes: How many there are, without the background.
        count: The most objects in an image, kept from four times as many candidates.
        least_score: The probability under which a candidate is dropped.
        overlap: The IoU above which the weaker of two boxes of one class is dropped.
    """

    coding = (10.0, 10.0, 5.0, 5.0)

    def __init__(
        self,
        image_size: Sequence[int],
        classes: int,
        count: int = 100,
        least_score: float = 0.05,
        overlap: float = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs | {"autocast": False})
        self.image_size, self.classes, self.count = tuple(image_size), classes, count
        self.least_score, self.overlap = least_score, overlap

    def call(self, regions: Tensor, logits: Tensor, deltas: Tensor) -> dict[str, Tensor]:
        pairs = regions.shape[1] * self.classes
        chances = ops.softmax(ops.cast(logits, "float32"))[:, :-1]
        candidates = min(_CANDIDATES_FOR_EACH * self.count, pairs)
        scores, best = ops.top_k(ops.reshape(chances, (-1, pairs)), candidates)
        best = ops.cast(best, "int32")
        region = best // self.classes
        classes, sources = best - region * self.classes, boxes.take(regions, region)
        deltas = boxes.take(ops.reshape(ops.cast(deltas, "float32"), (-1, pairs, 4)), best)
        found = boxes.clip(boxes.decode(deltas, sources, self.coding), self.image_size)
        is_valid = ops.logical_and(scores > self.least_score, boxes.area(found) > 0.01)
        kept = boxes.suppress(found, is_valid, self.overlap, classes)
        scores, first = ops.top_k(scores * kept, min(self.count, candidates))
        first = ops.cast(first, "int32")
        return {
            "boxes": boxes.take(found, first) * ops.sign(scores)[..., None],
            "classes": ops.cast(ops.where(scores > 0, boxes.take(classes, first), -1), "int32"),
            "scores": scores,
        }

    def compute_output_spec(
        self, regions: Tensor, logits: Tensor, deltas: Tensor
    ) -> dict[str, Tensor]:
        shape = regions.shape[0], min(self.count, regions.shape[1] * self.classes)
        return {
            "boxes": keras.KerasTensor((*shape, 4)),
            "classes": keras.KerasTensor(shape, "int32"),
            "scores": keras.KerasTensor(shape),
        }

    def get_config(self) -> dict[str, Any]:
        names = "image_size", "classes", "count", "least_score", "overlap"
        return super().get_config() | {name: getattr(self, name) for name in names}
