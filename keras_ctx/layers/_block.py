"""The base of every block: weights, the identity gate, data formats and shape checks."""

import math
from typing import Any, ClassVar

import keras
from keras import ops

from keras_ctx import _checks
from keras_ctx.layers._tensors import Affine, Shape, Tensor, Weights


class Block(keras.layers.Layer):
    """A layer that maps a feature map to another of the same shape.

    A subclass lists its kernels in `_kernel_shapes` and computes in `_forward`, always on
    (batch, H, W, C).

    Args:
        identity_start: Whether the output is `x + g * (block(x) - x)`, with a trainable scalar
            `g` that starts at zero and is the last weight. `False` is the papers' form.
        data_format: `"channels_last"` or `"channels_first"`. Defaults to Keras's setting.
    """

    key: ClassVar[str]
    """The block's name in `insert_blocks` and in `context=`."""

    takes_leading_axes: ClassVar[bool] = False
    """Whether inputs may have more axes between the batch and the map."""

    _has_shortcut: ClassVar[bool] = True

    def __init__(
        self, *, identity_start: bool = True, data_format: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.identity_start = _checks.flag("identity_start", identity_start)
        _checks.choice("data_format", data_format, (None, "channels_last", "channels_first"))
        self.data_format = data_format or keras.config.image_data_format()

    def build(self, input_shape: Shape) -> None:
        height, width, channels = self._map_shape(input_shape)
        shapes = self._kernel_shapes(height, width, channels)
        self._kernel_names = tuple(shapes)
        for name, shape in shapes.items():
            self.add_weight(name=f"{name}_kernel", shape=shape, initializer="glorot_uniform")
            self.add_weight(name=f"{name}_bias", shape=shape[-1:], initializer="zeros")
        if self.identity_start:
            self.add_weight(name="gate", shape=(), initializer="zeros", autocast=False)
        if self.takes_leading_axes:
            self.input_spec = keras.InputSpec(min_ndim=4)
        else:
            axis = -1 if self.data_format == "channels_last" else 1
            self.input_spec = keras.InputSpec(ndim=4, axes={axis: channels})

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        inputs = ops.cast(inputs, self.compute_dtype)
        weights, gain = self._read_weights()
        y = self._forward(self._to_maps(inputs), weights, gain, bool(training))
        if self.data_format == "channels_first":
            y = ops.transpose(y, (0, 3, 1, 2))
        if len(inputs.shape) > 4:
            y = ops.reshape(y, ops.shape(inputs))
        return inputs + y if self._has_shortcut else y

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self._map_shape(input_shape)
        return tuple(input_shape)

    def get_config(self) -> dict[str, Any]:
        config = {"identity_start": self.identity_start, "data_format": self.data_format}
        return {**super().get_config(), **config}

    def view(self, inputs: Tensor) -> dict[str, Tensor]:
        """Return what the built block attends to in `inputs`, by name, channels last."""
        x = self._to_maps(ops.cast(ops.convert_to_tensor(inputs), self.compute_dtype))
        return self._view(x, self._read_weights()[0])

    def multiply_adds(self, input_shape: Shape) -> int:
        """Return the multiply-adds per sample of the papers' formulation, on `input_shape`.

        Dense layers, convolutions and C3's messages count. Resampling and activations do not.
        """
        height, width, channels = self._map_shape(input_shape)
        shapes = self._kernel_shapes(height, width, channels)
        per_map = self._parameter_free_multiply_adds(channels) + sum(
            math.prod(shape) * self._uses(name, height * width, channels)
            for name, shape in shapes.items()
        )
        return int(per_map * math.prod(input_shape[1:-3]))

    def _kernel_shapes(self, height: Any, width: Any, channels: int) -> dict[str, Shape]:
        """Return each kernel's name and shape, in the order that saved files depend on."""
        raise NotImplementedError

    def _forward(self, x: Tensor, weights: Weights, gain: Tensor | None, training: bool) -> Tensor:
        """Return the branch times `gain` if the block has a shortcut, and the output if not."""
        raise NotImplementedError

    def _view(self, x: Tensor, weights: Weights) -> dict[str, Tensor]:
        raise NotImplementedError

    def _uses(self, kernel: str, pixels: int, channels: int) -> int:
        """Return how many times one map applies `kernel`."""
        return 1 if kernel.endswith(("squeeze", "excite")) else pixels

    def _parameter_free_multiply_adds(self, channels: int) -> int:
        return 0

    def _read_weights(self) -> tuple[Weights, Tensor | None]:
        values = map(ops.convert_to_tensor, self.weights)
        weights = {
            name: Affine(*(ops.cast(next(values), self.compute_dtype) for _ in range(2)))
            for name in self._kernel_names
        }
        return weights, next(values, None)

    def _to_maps(self, x: Tensor) -> Tensor:
        if len(x.shape) > 4:
            x = ops.reshape(x, (-1, *ops.shape(x)[-3:]))
        return ops.transpose(x, (0, 2, 3, 1)) if self.data_format == "channels_first" else x

    def _map_shape(self, shape: Shape) -> tuple[Any, Any, int]:
        """Check an input shape and return its (H, W, C)."""
        last = self.data_format == "channels_last"
        is_one_tensor = not any(map(keras.tree.is_nested, shape)) and not isinstance(shape, dict)
        if is_one_tensor and (len(shape) == 4 or (len(shape) > 4 and self.takes_leading_axes)):
            height, width, channels = shape[-3:] if last else (*shape[-2:], shape[-3])
            if channels and 0 not in (height, width):
                return height, width, channels
        batch = "batch, ..." if self.takes_leading_axes else "batch"
        axes = "height, width, channels" if last else "channels, height, width"
        raise ValueError(
            f"Expected the input of {type(self).__name__} to be one feature map of shape "
            f"({batch}, {axes}), not empty and with a known number of channels. "
            f"Received: input_shape={shape}"
        )
