"""The papers' formulations, written with stock Keras layers: the baseline of the benchmarks.

They need static shapes and have no gate.
"""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_ctx.layers import Block
from keras_ctx.layers._kernel_block import MIN_HIDDEN


def _numbered() -> str:
    return f"step_{keras.backend.get_uid('step'):06}"


def _conv(x: Any, channels: int, size: int = 1, **options: Any) -> Any:
    return layers.Conv2D(channels, size, padding="same", name=_numbered(), **options)(x)


def _mlp(x: Any, hidden: int, activation: str | None = None) -> Any:
    narrow = layers.Dense(max(MIN_HIDDEN, hidden), "relu", name=_numbered())(x)
    return layers.Dense(x.shape[-1], activation, name=_numbered())(narrow)


def _pool(x: Any, grid: int) -> Any:
    side = x.shape[1]
    if side == grid:
        return x
    # The stock pooling kernel is the faster one wherever the adaptive bins are evenly spaced.
    starts = np.arange(grid) * side // grid
    sizes = -(-np.arange(1, grid + 1) * side // grid) - starts
    if len(set(sizes)) == 1 and len(set(np.diff(starts))) == 1 and starts[1]:
        return layers.AveragePooling2D(int(sizes[0]), int(starts[1]))(x)
    bins = [slice(int(start), int(start + size)) for start, size in zip(starts, sizes, strict=True)]
    x = ops.stack([ops.mean(x[:, rows], axis=1) for rows in bins], axis=1)
    return ops.stack([ops.mean(x[:, :, columns], axis=2) for columns in bins], axis=2)


def _up(x: Any, side: int) -> Any:
    return x if x.shape[1] == side else ops.image.resize(x, (side, side), "bilinear")


def _squeeze_excite(x: Any) -> Any:
    return x * _mlp(ops.mean(x, axis=(1, 2), keepdims=True), x.shape[-1] // 16, "sigmoid")


def c3(x: Any, grid: int | None = None) -> Any:
    _, side, _, channels = x.shape
    grid = grid or min(side, 28)
    v = layers.Permute((2, 1))(layers.Reshape((grid * grid, channels))(_pool(x, grid)))
    z = _mlp(v, grid * grid // 8)
    m = ops.mean(z, axis=2)
    a = ops.softmax(-ops.square(m[:, :, None] - m[:, None, :]), axis=2)
    y = _mlp(ops.matmul(a, z), grid * grid // 8)
    return x + _up(layers.Reshape((grid, grid, channels))(layers.Permute((2, 1))(y)), side)


def mscam(x: Any) -> Any:
    levels = [_squeeze_excite(x)] + [_up(_squeeze_excite(_pool(x, g)), x.shape[1]) for g in (2, 4)]
    return x + _conv(layers.Concatenate()(levels), x.shape[-1])


def mssam(x: Any) -> Any:
    u, channels = x, x.shape[-1]
    for _ in range(2):
        paths = [_conv(u, channels, 3, dilation_rate=rate, activation="relu") for rate in (1, 2)]
        u = _conv(layers.Concatenate()(paths), channels)
    return x + x * _conv(u, channels, activation="sigmoid")


def build(name: str, shape: Sequence[int], **options: Any) -> keras.Model:
    """Return the literal block `name` as a model for square maps of `shape` (H, W, C)."""
    inputs = keras.Input(shape, dtype=keras.config.dtype_policy().compute_dtype)
    block: Any = {"c3": c3, "mscam": mscam, "mssam": mssam}[name]
    return keras.Model(inputs, block(inputs, **options))


class Literal(layers.Layer):
    """A literal block as a layer, which also serves as a template for `context=`."""

    def __init__(self, block: str, options: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kind, self.options = block, options or {}

    def build(self, input_shape: Sequence[int]) -> None:
        self.block = build(self.kind, input_shape[1:], **self.options)

    def call(self, x: Any) -> Any:
        return self.block(x)

    def compute_output_shape(self, input_shape: Sequence[int]) -> Sequence[int]:
        return input_shape


def twin(model: keras.Model) -> keras.Model:
    """Return the same network in stock layers, with literal blocks and new weights."""

    def stock(layer: keras.Layer) -> keras.Layer:
        if isinstance(layer, Block):
            return Literal(layer.key, {"grid": layer.grid[0]} if layer.key == "c3" else None)
        return getattr(layers, type(layer).__name__).from_config(layer.get_config())

    return keras.models.clone_model(model, clone_function=stock)


def set_weights(model: keras.Model, arrays: Sequence[np.ndarray]) -> None:
    """Load the weights of the package's block, less its gate, into the result of `build`."""
    variables = [w for layer in sorted(model.layers, key=lambda x: x.name) for w in layer.weights]
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array.reshape(variable.shape))
