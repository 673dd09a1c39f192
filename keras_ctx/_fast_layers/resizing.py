"""Bilinear enlargement as two batched products, on a GPU.

XLA can fail to tile the product in JAX's own resizing, beside a softmax over few classes.
"""

import keras
from keras import ops

from keras_ctx import _backend
from keras_ctx._ops import resample
from keras_ctx._ops.tensors import Shape, Tensor, is_static


class Resizing(keras.layers.Resizing):
    """The same numbers as Keras's layer, which it defers to outside the usual case."""

    def call(self, data: Tensor, training: bool = True) -> Tensor:
        if not (_backend.on_accelerator() and _is_usual(self, data)) or _backend.CONVERTING.get():
            return keras.layers.Resizing.call(self, data, training)
        _, height, width, channels = data.shape
        cells = ops.reshape(ops.cast(data, self.compute_dtype), (-1, height * width, channels))
        return resample.from_grid(cells, (height, width), (self.height, self.width))


def _is_usual(layer: keras.layers.Resizing, x: Tensor) -> bool:
    shape: Shape = getattr(x, "shape", ())
    is_map = (
        len(shape) == 4 and all(map(is_static, shape[1:])) and layer.data_format == "channels_last"
    )
    is_plain = not (layer.crop_to_aspect_ratio or layer.pad_to_aspect_ratio or layer.antialias)
    return bool(
        is_map
        and is_plain
        and layer.interpolation == "bilinear"
        and shape[1] <= layer.height
        and shape[2] <= layer.width
    )
