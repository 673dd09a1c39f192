"""Batch norm on the backend's fused kernel.

Keras composes batch norm from elementwise operations. Without XLA to fuse them, they and their
gradients take up to a quarter of a ResNet's step.
"""

from typing import Any

import keras
from keras import ops

from keras_ctx._ops import native
from keras_ctx._ops.tensors import Tensor

_SMALLEST_EPSILON = 1e-5  # cuDNN's


class BatchNormalization(keras.layers.BatchNormalization):
    """The same numbers and weights as Keras's layer, which it defers to outside the usual case."""

    def call(self, inputs: Tensor, training: bool | None = None, mask: Any = None) -> Tensor:
        return normalize(self, inputs, training, mask)


def normalize(layer: Any, inputs: Tensor, training: bool | None = None, mask: Any = None) -> Tensor:
    """Do what the `call` of a batch norm layer does."""
    kernel = native.fused_batch_norm
    if kernel is None or mask is not None or not _is_usual(layer, inputs):
        return keras.layers.BatchNormalization.call(layer, inputs, training=training, mask=mask)
    learns = bool(training and layer.trainable)
    x = ops.cast(inputs, layer.compute_dtype)
    weights = layer.gamma, layer.beta, layer.moving_mean, layer.moving_variance
    y, mean, unbiased = kernel(x, list(map(ops.convert_to_tensor, weights)), layer.epsilon, learns)
    if learns:
        batch, height, width, _ = ops.shape(x)
        count = ops.cast(batch * height * width, "float32")
        variance = unbiased * (1 - 1 / count)
        for moving, value in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
            moving.assign(layer.momentum * moving + (1 - layer.momentum) * value)
    return y


def _is_usual(layer: Any, inputs: Tensor) -> bool:
    is_map = len(inputs.shape) == 4 and layer.axis in (-1, 3)
    is_special = layer.synchronized or getattr(layer, "renorm", False)
    is_plain = layer.scale and layer.center and not is_special and layer.variable_dtype == "float32"
    return bool(is_map and is_plain and layer.epsilon >= _SMALLEST_EPSILON)
