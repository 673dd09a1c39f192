"""Bilinear resizing to a size that is known only when the model runs."""

from typing import Any

import keras
from keras import ops

from keras_ctx._ops import resample
from keras_ctx._ops.tensors import Shape, Tensor


@keras.saving.register_keras_serializable(package="keras_ctx")
class ResizeLike(keras.layers.Layer):
    """Call as `layer(x, like)` to resize `x` bilinearly to the height and width of `like`."""

    def __init__(self, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.data_format = data_format or keras.config.image_data_format()

    def call(self, x: Tensor, like: Tensor) -> Tensor:
        last = self.data_format == "channels_last"
        x = x if last else ops.transpose(x, (0, 2, 3, 1))
        batch, height, width, channels = ops.shape(x)
        size = ops.shape(like)[1:3] if last else ops.shape(like)[2:]
        x = resample.from_grid(
            ops.reshape(x, (batch, height * width, channels)), (height, width), size
        )
        return x if last else ops.transpose(x, (0, 3, 1, 2))

    def compute_output_shape(self, x_shape: Shape, like_shape: Shape) -> Shape:
        if self.data_format == "channels_last":
            return (x_shape[0], *like_shape[1:3], x_shape[3])
        return (*x_shape[:2], *like_shape[2:])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "data_format": self.data_format}
