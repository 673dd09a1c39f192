"""The base of every block: the identity gate, data formats and shape checks."""

import contextlib
import functools
import inspect
import json
import re
from collections.abc import Callable
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from keras_ctx import _checks, _keras_private
from keras_ctx._ops.tensors import Shape, Tensor, scaled


class Block(keras.layers.Layer):
    """A layer that maps a feature map to another of the same shape, starting as the identity.

    A subclass writes `transform`. It may make weights and sublayers in `__init__` or `build`, like
    any Keras layer. Both `build` and `transform` see (batch, H, W, C), whatever the data format.

    Args:
        identity_start: Whether the output is `x + g * (transform(x) - x)`, with a trainable scalar
            `g` that starts at zero. `False` is the papers' form.
        data_format: `"channels_last"` or `"channels_first"`. Defaults to Keras's setting.

    Example:

    >>> class PixelGate(layers.Block):
    ...     def build(self, input_shape):
    ...         self.score = keras.layers.Dense(1, "sigmoid")
    ...     def transform(self, x, training=False):
    ...         return x * self.score(x)
    >>> PixelGate()(keras.Input((8, 8, 16))).shape
    (None, 8, 8, 16)
    """

    key: str
    """The block's name in layer names and reports. The default is its class's, in snake case."""

    takes_leading_axes: ClassVar[bool] = False
    """Whether inputs may have more axes between the batch and the map, and any channel count."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "call" in vars(cls):
            raise TypeError(
                f"Expected {cls.__name__} to define `transform(self, x, training=False)`. Its own "
                "`call` would skip the gate that starts a block as the identity."
            )
        parameters = inspect.signature(cls.__init__).parameters.values()
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            raise TypeError(
                f"Expected `{cls.__name__}.__init__` to take `**kwargs`, and to pass them to "
                "`super().__init__`."
            )
        cls.key = vars(cls).get("key", snake_case(cls.__name__))
        cls.build = _completing(cls, cls.build)  # type: ignore[method-assign]

    def __init__(
        self, *, identity_start: bool = True, data_format: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.identity_start = _checks.flag("identity_start", identity_start)
        _checks.choice("data_format", data_format, (None, "channels_last", "channels_first"))
        self.data_format = data_format or keras.config.image_data_format()

    def build(self, input_shape: Shape) -> None:
        """Make the block's weights. The gate is added after them."""

    def transform(self, x: Tensor, training: bool = False) -> Tensor:
        """Return the block's whole output for (batch, H, W, C), with any shortcut and no gate."""
        raise NotImplementedError(
            f"Expected {type(self).__name__} to define `transform(self, x, training=False)`."
        )

    def gated_transform(self, x: Tensor, gate: Tensor, training: bool = False) -> Tensor:
        """Return `x + gate * (transform(x) - x)`. Override it only to be faster."""
        return x + scaled(ops.cast(self.transform(x, training), x.dtype) - x, gate)

    def view(self, inputs: Tensor) -> dict[str, Tensor]:
        """Return what the built block attends to in `inputs`, by name, channels last.

        The default is `change`, what it would add to its input with the gate open.
        """
        x = self._to_maps(inputs)
        return {"change": ops.cast(_Ungated(self)(x), x.dtype) - x}

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        x = self._to_maps(inputs)
        if self.identity_start:
            y = self.gated_transform(x, ops.convert_to_tensor(self.identity_gate), bool(training))
        else:
            y = ops.cast(self.transform(x, bool(training)), x.dtype)
        if self.data_format == "channels_first":
            y = ops.transpose(y, (0, 3, 1, 2))
        return ops.reshape(y, ops.shape(inputs)) if len(inputs.shape) > 4 else y

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self._map_shape(input_shape)
        return tuple(input_shape)

    @_keras_private.keeps_automatic_config
    def get_config(self) -> dict[str, Any]:
        config = {"identity_start": self.identity_start, "data_format": self.data_format}
        return {**super().get_config(), **config}

    def save_own_variables(self, store: Any) -> None:
        """Save the config too: a weight file's shapes do not tell a grid or a dilation."""
        super().save_own_variables(store)
        with contextlib.suppress(NotImplementedError):  # Keras can save its weights all the same
            text = json.dumps(keras.saving.serialize_keras_object(self))
            store["config"] = np.frombuffer(text.encode(), "uint8")

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables({key: store[key] for key in store.keys() if key != "config"})  # noqa: SIM118

    def _trace(self, shape: Shape) -> None:
        """Build any sublayers by a symbolic call, which also checks the shape."""
        x = keras.KerasTensor(shape, self.compute_dtype)
        found = getattr(_Ungated(self)(x), "shape", None)
        sizes = zip(found or (), shape, strict=False)
        if found is None or len(found) != 4 or any(a and b and a != b for a, b in sizes):
            raise ValueError(
                f"Expected the block {self.name!r} to keep the shape {shape}. Received: {found}"
            )

    def _to_maps(self, x: Tensor) -> Tensor:
        x = ops.cast(ops.convert_to_tensor(x), self.compute_dtype)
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


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower().strip("_")


class _Ungated(keras.layers.Layer):
    """Runs a block's `transform` outside its `call`, with its weights cast as they are there."""

    def __init__(self, block: Block) -> None:
        super().__init__(name="transform", dtype=block.dtype_policy)
        self.transform = block.transform

    def call(self, x: Tensor) -> Tensor:
        return self.transform(x, False)


def _completing(kind: type[Block], own: Callable[..., None]) -> Callable[..., None]:
    """Wrap a subclass's `build`, so that it need not call the base class's."""

    @functools.wraps(own)
    def build(self: Block, *args: Any, **kwargs: Any) -> None:
        (shape,) = (*args, *kwargs.values())
        if type(self) is not kind:  # called through `super()`
            own(self, shape)
            return
        height, width, channels = self._map_shape(shape)
        own(self, (None, height, width, channels))
        self._trace((None, height, width, channels))
        if self.identity_start:
            self.identity_gate = self.add_weight((), "zeros", autocast=False, name="gate")
        if self.takes_leading_axes:
            self.input_spec = keras.InputSpec(min_ndim=4)
        else:
            axis = -1 if self.data_format == "channels_last" else 1
            self.input_spec = keras.InputSpec(ndim=4, axes={axis: channels})

    return build
