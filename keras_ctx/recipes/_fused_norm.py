"""Batch norm on the backend's fused kernel, for the copy that `fit` trains.

Keras composes batch norm from elementwise operations. Without XLA to fuse them, they and their
gradients take about a quarter of a ResNet-20 step.
"""

from typing import Any

import keras
from keras import ops

from keras_ctx.layers._tensors import Tensor


@keras.saving.register_keras_serializable(package="keras_ctx")
class BatchNormalization(keras.layers.BatchNormalization):
    """The same numbers and weights as Keras's layer, which it defers to outside the usual case."""

    def call(self, inputs: Tensor, training: bool | None = None, mask: Any = None) -> Tensor:
        is_usual = (
            self.scale and self.center and mask is None and not getattr(self, "renorm", False)
        )
        is_map = len(inputs.shape) == 4 and self.axis in (-1, 3)
        # cuDNN refuses a smaller epsilon.
        if not (training and self.trainable and is_usual and is_map and self.epsilon >= 1e-5):
            return super().call(inputs, training=training, mask=mask)
        fused = _torch if keras.backend.backend() == "torch" else _tensorflow
        x = ops.cast(inputs, self.compute_dtype)
        y, mean, unbiased = fused(x, self.gamma.value, self.beta.value, self.epsilon)
        count = ops.cast(ops.size(x) // x.shape[3], "float32")
        statistics = (self.moving_mean, mean), (self.moving_variance, unbiased * (1 - 1 / count))
        for moving, value in statistics:
            moving.assign(self.momentum * moving + (1 - self.momentum) * value)
        return y


def _tensorflow(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Any:
    import tensorflow as tf

    return tf.compat.v1.nn.fused_batch_norm(x, gamma, beta, epsilon=epsilon)


def _torch(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Any:
    import torch

    mean, variance = torch.zeros_like(gamma), torch.zeros_like(gamma)
    y = torch.batch_norm(
        x.permute(0, 3, 1, 2), gamma, beta, mean, variance, True, 1.0, epsilon, True
    )
    return y.permute(0, 2, 3, 1), mean, variance.nan_to_num(0.0)  # one value has no variance
