"""Any shape-preserving layer as a block."""

from typing import Any

import keras
from keras import ops

from keras_ctx import _checks, _keras_config
from keras_ctx._ops.tensors import Shape, Tensor
from keras_ctx.layers._block import Block, snake_case


@keras.saving.register_keras_serializable(package="keras_ctx")
class Gated(Block):
    """Computes `x + g * (layer(x) - x)`, with a trainable scalar `g` that starts at zero.

    `insert_blocks` and `context=` wrap any layer that is not a `Block` in this.

    Args:
        layer: Keeps the shape of a feature map, which it receives in `data_format`. It may hold
            sublayers, batch norm and dropout.
        **kwargs: `identity_start`, `data_format` and Keras's own arguments.

    Example:

    >>> block = layers.Gated(keras.layers.DepthwiseConv2D(3, padding="same"))
    >>> x = keras.random.normal((2, 8, 8, 16))
    >>> bool(keras.ops.all(block(x) == x))
    True
    """

    def __init__(self, layer: keras.Layer, **kwargs: Any) -> None:
        if not isinstance(layer, keras.Layer):
            _checks.reject("layer", "a Keras layer", layer)
        super().__init__(**{"data_format": getattr(layer, "data_format", None), **kwargs})
        self.layer = layer
        self.key = snake_case(type(layer).__name__)

    def build(self, input_shape: Shape) -> None:
        if isinstance(self.layer, keras.Sequential) and not self.layer.built:
            batch, height, width, channels = input_shape
            is_last = self.data_format == "channels_last"
            self.layer.build(input_shape if is_last else (batch, channels, height, width))

    def transform(self, x: Tensor, training: bool = False) -> Tensor:
        if self.data_format == "channels_last":
            return self.layer(x, training=training)
        y = self.layer(ops.transpose(x, (0, 3, 1, 2)), training=training)
        return ops.transpose(y, (0, 2, 3, 1))

    def get_config(self) -> dict[str, Any]:
        layer = keras.saving.serialize_keras_object(self.layer)
        layer["config"] = _keras_config.accepted(type(self.layer), layer["config"])
        return {**super().get_config(), "layer": layer}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Gated":
        layer = config["layer"]
        if not isinstance(layer, keras.Layer):
            layer = keras.saving.deserialize_keras_object(layer)
        return cls(**config | {"layer": layer})
