"""Dilated 3x3 convolution as matrix products, on maps laid out as (batch, H, W, C).

Winograd's minimal filtering cuts the map into tiles of `tile` x `tile` outputs. Each tile and the
kernel are evaluated at (tile + 2)^2 points, multiplied there, and interpolated back. A tile of 4
takes 2.25 multiplications per output where the direct sum takes 9. A tile of 1 is the direct sum,
less the taps that read only padding.

One matrix for each axis does the padding, the tiling and the evaluation. It does the dilation too,
because a dilated convolution is a plain one on interleaved sub-grids.
"""

import functools
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_ctx._ops.tensors import Tensor, constant, is_static, mix

# Finite evaluation points, chosen to keep float32 rounding low.
_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)

# The cost model, fitted to CPU timings. Its unit is one row of C values times a C x C matrix.
_KERNEL_TRANSFORM_ROWS = 48  # transforming the kernel costs this many rows, per point
# A row's transforms, as extra channels. The map's height and width come on top.
_ROW_TRANSFORM_CHANNELS = {"torch": 150, "jax": 40}.get(keras.backend.backend(), 80)
_ASSUMED_TRAINING_BATCH = 32
# The direct sum runs nearer a CPU's peak than its gradients do.
_FORWARD_DISCOUNT = 0.75 if keras.backend.backend() == "tensorflow" else 0.4
# On maps this small and this wide, a convolution's gradient can be many times slower. Dilation
# extends that to maps of twice the side.
_CLIFF_PIXELS, _CLIFF_CHANNELS = 16, 32


class _Axis(NamedTuple):
    """The Toom-Cook matrices along one side of the map."""

    inputs: np.ndarray
    """(points * tiles, side)"""
    kernel: np.ndarray
    """(points, 3)"""
    outputs: np.ndarray
    """(side, points * tiles)"""
    points: int
    tiles: int


def choose_tile(x: Tensor, filters: int, rate: int, training: bool) -> int | None:
    """Return the cheapest tile on a CPU, or None where `ops.conv` is cheaper."""
    batch, height, width, channels = x.shape
    if not is_static(batch) and training:
        batch = _ASSUMED_TRAINING_BATCH
    is_half = "16" in keras.backend.standardize_dtype(x.dtype)
    channels = 2 * channels * filters / (channels + filters)
    # Products in 16 bits run twice as fast, and the transforms do not.
    row = 1 + (_ROW_TRANSFORM_CHANNELS + height + width) * (1 + is_half) / channels
    if not is_static(batch) or row >= 9:  # the transforms alone cost more than the direct sum
        return None

    def cost(tile: int) -> float:
        down, across = _axis(height, rate, tile), _axis(width, rate, tile)
        kernel = _KERNEL_TRANSFORM_ROWS * (tile > 1)
        per_point = batch * down.tiles * across.tiles * row + kernel
        return float(down.points * across.points * per_point)

    # A tile of 4 amplifies rounding about tenfold, which 16-bit types cannot afford.
    tile = min((1, 2) if is_half else (1, 2, 4), key=cost)
    direct = 9 * height * width * batch * (1 if training else _FORWARD_DISCOUNT)
    is_tiny = height * width <= _CLIFF_PIXELS * min(rate, 2) ** 2
    near_cliff = training and is_tiny and channels >= _CLIFF_CHANNELS * (1 + 3 * is_half)
    return tile if near_cliff or cost(tile) < direct else None


def convolve(x: Tensor, kernel: Tensor, rate: int, tile: int) -> Tensor:
    """Convolve with a (3, 3, C, filters) kernel, keeping the map's size."""
    _, height, width, channels = x.shape
    down, across = _axis(height, rate, tile), _axis(width, rate, tile)
    points, filters = down.points * across.points, kernel.shape[3]

    to_points = np.kron(down.kernel, across.kernel)
    if not np.array_equal(to_points, np.eye(9)):
        kernel = ops.matmul(constant(to_points, x), ops.reshape(kernel, (9, -1)))

    x = mix(constant(down.inputs, x), ops.reshape(x, (-1, height, width * channels)))
    x = ops.reshape(x, (-1, down.points, down.tiles, width, channels))
    x = ops.reshape(ops.transpose(x, (1, 3, 0, 2, 4)), (down.points, width, -1))
    x = ops.reshape(mix(constant(across.inputs, x), x), (points, -1, channels))

    x = ops.matmul(x, ops.reshape(kernel, (points, channels, filters)))

    x = mix(constant(across.outputs, x), ops.reshape(x, (down.points, len(across.inputs), -1)))
    x = ops.reshape(x, (down.points, width, -1, down.tiles, filters))
    x = ops.reshape(ops.transpose(x, (2, 0, 3, 1, 4)), (-1, len(down.inputs), width * filters))
    return ops.reshape(mix(constant(down.outputs, x), x), (-1, height, width, filters))


@functools.lru_cache(maxsize=256)
def _axis(side: int, rate: int, tile: int) -> _Axis:
    def evaluate(terms: int) -> np.ndarray:
        finite = np.vander(_POINTS[: tile + 1], terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])  # the last point is infinity

    if tile == 1:
        inputs = kernel = np.eye(3) if rate < side else np.eye(3)[1:2]
        outputs = np.ones((len(kernel), 1))
    else:
        inputs, kernel, outputs = np.linalg.inv(evaluate(tile + 2)).T, evaluate(3), evaluate(tile)
    starts = [start for phase in range(rate) for start in range(phase, side, rate * tile)]
    # Whether each (place in the tile, tile) is each pixel. A place outside the map is none.
    reads = np.add.outer(rate * np.arange(-1, tile + 1), starts)[..., None] == np.arange(side)
    return _Axis(
        np.tensordot(inputs, reads, 1).reshape(-1, side),
        kernel,
        np.tensordot(outputs, reads[1:-1], 1).reshape(-1, side).T,
        len(kernel),
        len(starts),
    )
