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
    if not is_usual(layer) or (rate == 1 and not training):
        return keras.layers.Conv2D.call(layer, inputs)
    kernel = ops.convert_to_tensor(layer.kernel)
    outputs = convolution.convolve(inputs, kernel, rate, bool(training))
    return layer.activation(ops.add(outputs, layer.bias) if layer.use_bias else outputs)


def is_usual(layer: keras.layers.Conv2D) -> bool:
    """Whether it is a 3x3 convolution that keeps the size of a map, channels last."""
    return bool(
        (layer.kernel_size, layer.strides, layer.groups) == ((3, 3), (1, 1), 1)
        and (layer.padding, layer.data_format) == ("same", "channels_last")
        and layer.dilation_rate[0] == layer.dilation_rate[1]
    )
