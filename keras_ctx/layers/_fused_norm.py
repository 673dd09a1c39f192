"""Batch norm on the backend's fused kernel, for the backbones and the copy that `fit` trains.

Keras composes batch norm from elementwise operations. Without XLA to fuse them, they and their
gradients take up to a quarter of a ResNet's step.
"""

from typing import Any

import keras
from keras import ops

from keras_ctx.layers._tensors import Tensor

_SMALLEST_EPSILON = 1e-5  # cuDNN's


@keras.saving.register_keras_serializable(package="keras_ctx")
class BatchNormalization(keras.layers.BatchNormalization):
    """The same numbers and weights as Keras's layer, which it defers to outside the usual case."""

    def call(self, inputs: Tensor, training: bool | None = None, mask: Any = None) -> Tensor:
        kernel = _KERNELS.get(keras.backend.backend())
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


def _tensorflow(x: Tensor, weights: list[Tensor], epsilon: float, learns: bool) -> Any:
    import tensorflow as tf

    given = weights[:2] if learns else weights
    return tf.compat.v1.nn.fused_batch_norm(x, *given, epsilon=epsilon, is_training=learns)


def _torch(x: Tensor, weights: list[Tensor], epsilon: float, learns: bool) -> Any:
    import torch

    gamma, beta, mean, variance = weights
    if learns:  # at a momentum of one, the kernel writes the batch's statistics into these
        mean, variance = torch.zeros_like(mean), torch.zeros_like(variance)
    y = torch.batch_norm(
        x.permute(0, 3, 1, 2), gamma, beta, mean, variance, learns, 1.0, epsilon, True
    )
    return y.permute(0, 2, 3, 1), mean, variance.nan_to_num(0.0)  # one value has no variance


_KERNELS = {"tensorflow": _tensorflow, "torch": _torch}
