"""Cross-entropies with label smoothing and class weights, which Keras's sparse ones lack."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_ctx._ops.tensors import Tensor


class _Weighted(keras.losses.Loss):
    def __init__(
        self,
        from_logits: bool,
        smoothing: float,
        class_weights: list[float] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.from_logits, self.smoothing = from_logits, smoothing
        self.class_weights = class_weights

    def get_config(self) -> dict[str, Any]:
        names = "from_logits", "smoothing", "class_weights"
        return super().get_config() | {name: getattr(self, name) for name in names}


@keras.saving.register_keras_serializable(package="keras_ctx")
class CrossEntropy(_Weighted):
    """On one integer label for each row of scores. A single score is that of the second class."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if y_pred.shape[-1] == 1:
            y_pred = ops.concatenate([0 * y_pred if self.from_logits else 1 - y_pred, y_pred], -1)
        # Keras's floor of 1e-7 would stop the gradient of the worst mistakes.
        logs = ops.log_softmax(y_pred) if self.from_logits else ops.log(y_pred + 1e-30)
        classes = y_pred.shape[-1]
        labels = ops.one_hot(ops.cast(ops.reshape(y_true, (-1,)), "int32"), classes)
        targets = (1 - self.smoothing) * labels + self.smoothing / classes
        if self.class_weights:
            targets *= ops.matmul(labels, np.array(self.class_weights, "float32")[:, None])
        return -ops.sum(targets * logs, axis=-1)


@keras.saving.register_keras_serializable(package="keras_ctx")
class PixelCrossEntropy(CrossEntropy):
    """The mean over each image's pixels. Labels past the last class are void."""

    def __init__(self, *args: Any, axis: int = -1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.axis = axis

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        y_pred = y_pred if self.axis == -1 else ops.moveaxis(y_pred, self.axis, -1)
        units = y_pred.shape[-1]
        is_labelled = ops.cast(y_true < max(units, 2), y_pred.dtype)
        losses = super().call(y_true * is_labelled, ops.reshape(y_pred, (-1, units)))
        total = ops.sum(ops.reshape(losses, ops.shape(y_true)) * is_labelled, axis=(1, 2))
        return total / ops.maximum(ops.sum(is_labelled, axis=(1, 2)), 1.0)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"axis": self.axis}


@keras.saving.register_keras_serializable(package="keras_ctx")
class BinaryCrossEntropy(_Weighted):
    """Summed over the classes. A class's weight is that of the images that have it."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        targets = (1 - self.smoothing) * y_true + self.smoothing / max(y_pred.shape[-1], 2)
        losses = ops.binary_crossentropy(targets, y_pred, from_logits=self.from_logits)
        if self.class_weights:
            losses *= 1 + ops.multiply(y_true, np.array(self.class_weights, "float32") - 1)
        return ops.sum(losses, axis=-1)
