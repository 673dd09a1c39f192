"""Scaling each colour a row at a time. On a CPU, TensorFlow broadcasts slowly over a pixel."""

import keras
import numpy as np
from keras import ops

from keras_ctx import _backend
from keras_ctx._ops.tensors import Tensor, constant, is_static


class Rescaling(keras.layers.Rescaling):
    """The same numbers as Keras's layer, which it defers to outside the usual case."""

    def call(self, inputs: Tensor) -> Tensor:
        if not (_backend.can_trace_for_cpu() and _is_usual(self, inputs)):
            return keras.layers.Rescaling.call(self, inputs)
        _, height, width, channels = inputs.shape
        x = ops.reshape(ops.cast(inputs, self.compute_dtype), (-1, width * channels))
        scale, offset = (constant(np.resize(v, x.shape[1]), x) for v in (self.scale, self.offset))
        return ops.reshape(x * scale + offset, (-1, height, width, channels))


def _is_usual(layer: keras.layers.Rescaling, x: Tensor) -> bool:
    shape = tuple(getattr(x, "shape", ()))
    is_map = len(shape) == 4 and all(map(is_static, shape[1:]))
    by_colour = np.shape(layer.scale) == np.shape(layer.offset) == shape[3:]
    return is_map and by_colour and keras.config.image_data_format() == "channels_last"
