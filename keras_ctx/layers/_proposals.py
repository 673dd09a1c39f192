"""A detector's proposals: the likeliest of its anchors, moved and thinned out."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_ctx._ops import boxes
from keras_ctx._ops.tensors import Shape, Tensor

_CANDIDATES_FOR_EACH, _OVERLAP = 4, 0.7


@keras.saving.register_keras_serializable(package="keras_ctx")
class Proposals(keras.layers.Layer):
    """Takes (batch, H, W, 5 * anchors), a score and four deltas each. Gives (batch, count, 4).

    Places that no proposal fills hold boxes of no area.

    Args:
        image_size: The (height, width) that boxes are clipped to.
        stride: The pixels from one position of the map to the next.
        sizes: The square roots of the anchors' areas.
        ratios: Their heights over their widths.
        count: How many proposals to keep, from four times as many candidates.
    """

    coding = (1.0, 1.0, 1.0, 1.0)

    def __init__(
        self,
        image_size: Sequence[int],
        stride: int,
        sizes: Sequence[int],
        ratios: Sequence[float],
        count: int,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs | {"autocast": False})
        self.image_size, self.stride, self.count = tuple(image_size), stride, count
        self.sizes, self.ratios = tuple(sizes), tuple(ratios)

    def unpack(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the anchors, as (1, A, 4), and their scores and deltas, in float32."""
        anchors = boxes.anchors(outputs.shape[1:3], self.stride, self.sizes, self.ratios)
        flat = ops.reshape(ops.cast(outputs, "float32"), (-1, len(anchors), 5))
        return ops.convert_to_tensor(anchors[None]), flat[..., 0], flat[..., 1:]

    def call(self, outputs: Tensor) -> Tensor:
        anchors, scores, deltas = self.unpack(ops.stop_gradient(outputs))
        candidates = min(_CANDIDATES_FOR_EACH * self.count, scores.shape[1])
        best = ops.cast(ops.top_k(scores, candidates)[1], "int32")
        moved = boxes.decode(
            boxes.take(deltas, best), ops.take(anchors[0], best, axis=0), self.coding
        )
        moved = boxes.clip(moved, self.image_size)
        kept = boxes.suppress(moved, boxes.area(moved) > 1, _OVERLAP)
        ranks = kept * ops.arange(candidates, 0, -1, dtype="float32")
        ranks, first = ops.top_k(ranks, min(self.count, candidates))
        return boxes.take(moved, ops.cast(first, "int32")) * ops.sign(ranks)[..., None]

    def compute_output_spec(self, outputs: Tensor) -> Tensor:
        shape: Shape = outputs.shape
        return keras.KerasTensor(
            (shape[0], min(self.count, shape[1] * shape[2] * shape[3] // 5), 4)
        )

    def get_config(self) -> dict[str, Any]:
        names = "image_size", "stride", "sizes", "ratios", "count"
        return super().get_config() | {name: getattr(self, name) for name in names}
