"""Batch norm on the backend's fused kernel, for the copy that `fit` trains.

Keras composes batch norm from elementwise operations. Without XLA to fuse them, they and their
gradients take up to a quarter of a ResNet's step.
"""

from typing import Any

import keras
from keras import ops

from keras_ctx import _backend
from keras_ctx._ops.tensors import Tensor

_SMALLEST_EPSILON = 1e-5  # cuDNN's


@keras.saving.register_keras_serializable(package="keras_ctx")
class BatchNormalization(keras.layers.BatchNormalization):
    """The same numbers and weights as Keras's layer, which it defers to outside the usual case."""

    def call(self, inputs: Tensor, training: bool | None = None, mask: Any = None) -> Tensor:
        kernel = _backend.fused_batch_norm
        if kernel is None or mask is not None or not self._is_usual(inputs):
            return super().call(inputs, training=training, mask=mask)
        learns = bool(training and self.trainable)
        x = ops.cast(inputs, self.compute_dtype)
        weights = self.gamma, self.beta, self.moving_mean, self.moving_variance
        y, mean, unbiased = kernel(
            x, list(map(ops.convert_to_tensor, weights)), self.epsilon, learns
        )
        if learns:
            batch, height, width, _ = ops.shape(x)
            count = ops.cast(batch * height * width, "float32")
            variance = unbiased * (1 - 1 / count)
            for moving, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
                moving.assign(self.momentum * moving + (1 - self.momentum) * value)
        return y

    def _is_usual(self, inputs: Tensor) -> bool:
        is_map = len(inputs.shape) == 4 and self.axis in (-1, 3)
        is_plain = (
            self.scale and self.center and not (self.synchronized or getattr(self, "renorm", False))
        )
        return (
            is_map
            and is_plain
            and self.epsilon >= _SMALLEST_EPSILON
            and self.variable_dtype == "float32"
        )
