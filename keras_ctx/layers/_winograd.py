"""Dilated 3x3 convolution as matrix products, on maps laid out as (H * W, batch, C).

Winograd's minimal filtering cuts the map into tiles of `tile` x `tile` outputs. Each tile and the
kernel are evaluated at (tile + 2)^2 points, multiplied there, and interpolated back. A tile of 4
takes 2.25 multiplications per output where the direct sum takes 9. A tile of 1 is the direct sum,
less the taps that read only padding.

Padding, dilation and tiling are all one gather, because a dilated convolution is a plain one on
interleaved sub-grids.
"""

import functools
from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from keras_ctx.layers import _runtime
from keras_ctx.layers._tensors import Tensor, constant, is_static

# Finite evaluation points, chosen to keep float32 rounding low.
_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)

# The cost model, fitted to CPU timings. Its unit is one row of C values times a C x C matrix.
_KERNEL_TRANSFORM_ROWS = 48  # transforming the kernel costs this many rows, per point
_TILE_TRANSFORM_CHANNELS = {"torch": 220, "jax": 100}  # a row's transforms, as extra channels
_DEFAULT_TILE_TRANSFORM_CHANNELS = 170
_ASSUMED_TRAINING_BATCH = 32
# On maps this small and this wide, a dilated convolution's gradient can be many times slower.
_CLIFF_PIXELS, _CLIFF_CHANNELS = 64, 32


def choose_tiles(x: Tensor, rates: Sequence[int], training: bool) -> list[int] | None:
    """Return the cheapest tile for each rate on (batch, H, W, C), or None for `ops.conv`."""
    batch, height, width, channels = x.shape
    if not is_static(batch) and training:
        batch = _ASSUMED_TRAINING_BATCH
    if not all(map(is_static, (batch, height, width))) or _runtime.on_accelerator():
        return None
    extra = _TILE_TRANSFORM_CHANNELS.get(keras.backend.backend(), _DEFAULT_TILE_TRANSFORM_CHANNELS)

    def cost(rate: int, tile: int) -> float:
        if tile == 1:
            rows = len(_live_taps(height, width, rate)) * height * width * batch
            return float(rows * (1 + extra / 4 / channels))
        rows = batch * len(_starts(height, rate, tile)) * len(_starts(width, rate, tile))
        return float((tile + 2) ** 2 * (rows * (1 + extra / channels) + _KERNEL_TRANSFORM_ROWS))

    # A tile of 4 amplifies rounding about tenfold, which 16-bit types cannot afford.
    options = (1, 2) if "16" in keras.backend.standardize_dtype(x.dtype) else (1, 2, 4)
    tiles = [min(options, key=functools.partial(cost, rate)) for rate in rates]
    direct = 9 * height * width * batch * len(rates)
    near_cliff = training and height * width <= _CLIFF_PIXELS and channels >= _CLIFF_CHANNELS
    return tiles if near_cliff or sum(map(cost, rates, tiles)) < direct else None


def pad(x: Tensor) -> Tensor:
    """Append the zero pixel that `convolve` reads wherever a tap leaves the map."""
    return ops.pad(x, ((0, 1), (0, 0), (0, 0)))


def convolve(padded: Tensor, kernel: Tensor, size: tuple[int, int], rate: int, tile: int) -> Tensor:
    """Convolve the result of `pad` with a (3, 3, C, C) kernel, keeping the map's size."""
    pixels, channels = size[0] * size[1], padded.shape[-1]
    reads, writes = _indices(*size, rate, tile)
    rows = ops.reshape(padded, (pixels + 1, -1))
    if tile == 1:
        taps = _live_taps(*size, rate)
        kernel = ops.reshape(kernel, (9, channels, channels))
        if len(taps) < 9:
            kernel = ops.take(kernel, np.array(taps, "int32"), axis=0)
        shifted = ops.reshape(
            ops.take(rows, reads[taps].ravel(), axis=0), (len(taps), -1, channels)
        )
        return ops.reshape(ops.sum(ops.matmul(shifted, kernel), axis=0), (pixels, -1, channels))

    to_points, kernel_to_points, from_points = (constant(m, padded) for m in _transforms(tile))
    points, tiles = reads.shape
    inputs = ops.matmul(to_points, ops.reshape(ops.take(rows, reads.ravel(), axis=0), (points, -1)))
    kernel = ops.matmul(kernel_to_points, ops.reshape(kernel, (9, -1)))
    products = ops.matmul(
        ops.reshape(inputs, (points, -1, channels)), ops.reshape(kernel, (points, channels, -1))
    )
    outputs = ops.matmul(from_points, ops.reshape(products, (points, -1)))
    outputs = ops.take(ops.reshape(outputs, (tile**2 * tiles, -1)), writes, axis=0)
    return ops.reshape(outputs, (pixels, -1, channels))


@functools.cache
def _transforms(tile: int) -> list[np.ndarray]:
    """Return the Toom-Cook matrices for a flattened input tile, kernel and output tile."""

    def evaluate(terms: int) -> np.ndarray:
        finite = np.vander(_POINTS[: tile + 1], terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])  # the last point is infinity

    one_axis = np.linalg.inv(evaluate(tile + 2)).T, evaluate(3), evaluate(tile).T
    return [np.kron(matrix, matrix) for matrix in one_axis]


def _starts(size: int, rate: int, tile: int) -> list[int]:
    return sorted(start for phase in range(rate) for start in range(phase, size, rate * tile))


def _live_taps(height: int, width: int, rate: int) -> list[int]:
    rows, columns = (range(3) if rate < size else [1] for size in (height, width))
    return [3 * row + column for row in rows for column in columns]


@functools.lru_cache(maxsize=256)
def _indices(height: int, width: int, rate: int, tile: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixel that each (point, tile) reads, and the tile output that each pixel takes."""

    def pixels(offsets: np.ndarray) -> np.ndarray:
        rows = np.add.outer(offsets * rate, _starts(height, rate, tile))[:, None, :, None]
        columns = np.add.outer(offsets * rate, _starts(width, rate, tile))[None, :, None, :]
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        index = np.where(inside, rows * width + columns, height * width)
        return index.reshape(len(offsets) ** 2, -1).astype("int32")

    writes = np.argsort(pixels(np.arange(tile)), axis=None)[: height * width]
    return pixels(np.arange(-1, tile + 1)), writes.astype("int32")
