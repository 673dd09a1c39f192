"""Pieces that the backbones are made of."""

from typing import Any

import keras
from keras import layers

from keras_ctx._fast_layers import BatchNormalization, Conv2D, VarianceScaling
from keras_ctx._ops.tensors import Tensor

HEAD = "predictions"
"""The name of each layer of a head starts with this."""

TORCH_NORM = {"momentum": 0.9, "epsilon": 1e-5}
TENSORFLOW_NORM = {"momentum": 0.99, "epsilon": 1e-3}


def channel_axis() -> int:
    return -1 if keras.config.image_data_format() == "channels_last" else 1


def norm(x: Tensor, name: str, settings: dict[str, float]) -> Tensor:
    return BatchNormalization(channel_axis(), name=name, **settings)(x)


def he_conv(
    x: Tensor, filters: int, size: int, name: str, stride: int = 1, rate: int = 1
) -> Tensor:
    """A convolution without bias, padded and initialised as PyTorch's ResNets are."""
    options: dict[str, Any] = {"padding": "same", "dilation_rate": rate}
    if stride > 1 and size > 1:  # "same" would pad one side only
        x = layers.ZeroPadding2D(size // 2, name=f"{name}_pad")(x)
        options = {}
    initializer = VarianceScaling(2.0, "fan_out", "untruncated_normal")
    return Conv2D(
        filters, size, stride, use_bias=False, kernel_initializer=initializer, name=name, **options
    )(x)


def classifier(x: Tensor, classes: int, activation: Any, dropout: float = 0.0) -> Tensor:
    x = layers.GlobalAveragePooling2D(name="avg_pool")(x)
    if dropout:
        x = layers.Dropout(dropout, name="dropout")(x)
    return layers.Dense(classes, activation, name=HEAD, dtype=output_dtype())(x)


def output_dtype() -> str:
    """Class scores keep full precision under a mixed policy."""
    return str(keras.config.dtype_policy().variable_dtype)


def weighted_layers(model: keras.Model, with_head: bool = True) -> list[keras.Layer]:
    weighted = [layer for layer in model.layers if layer.weights]
    return [layer for layer in weighted if with_head or not layer.name.startswith(HEAD)]
