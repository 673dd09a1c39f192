"""Faster forms of a 3x3 convolution on a CPU.

An undilated one keeps the backend's own operation in inference, which runtimes know how to fuse.
"""

import keras
from keras import ops

from keras_ctx._ops import convolution
from keras_ctx._ops.tensors import Tensor


class Conv2D(keras.layers.Conv2D):
    """The same numbers and weights as Keras's layer, which it defers to outside the usual case."""

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        return convolve(self, inputs, training)


def convolve(layer: keras.layers.Conv2D, inputs: Tensor, training: bool | None = None) -> Tensor:
    """Do what the `call` of a convolution layer does."""
    rate = layer.dilation_rate[0]
    if is_usual(layer) and (rate > 1 or training):
        outputs = convolution.convolve(inputs, _kernel(layer), rate, bool(training))
    elif training and _is_strided(layer) and convolution.suits_patches(inputs):
        outputs = convolution.by_patches(inputs, _kernel(layer), layer.strides)
    else:
        return keras.layers.Conv2D.call(layer, inputs)
    return layer.activation(ops.add(outputs, layer.bias) if layer.use_bias else outputs)


def is_usual(layer: keras.layers.Conv2D) -> bool:
    """Whether it is a 3x3 convolution that keeps the size of a map."""
    is_even = layer.dilation_rate[0] == layer.dilation_rate[1]
    return _is_3x3(layer) and is_even and (layer.strides, layer.padding) == ((1, 1), "same")


def _is_strided(layer: keras.layers.Conv2D) -> bool:
    return _is_3x3(layer) and max(layer.strides) > 1 and layer.padding == "valid"


def _is_3x3(layer: keras.layers.Conv2D) -> bool:
    return (layer.kernel_size, layer.groups, layer.data_format) == ((3, 3), 1, "channels_last")


def _kernel(layer: keras.layers.Conv2D) -> Tensor:
    return ops.convert_to_tensor(layer.kernel)
