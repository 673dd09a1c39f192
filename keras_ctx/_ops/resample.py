"""Adaptive average pooling and bilinear resizing, as matrix products.

Matrices work where the stock operations do not: on unknown sizes, on grids larger than the map,
and in XLA's gradients. A matrix is a NumPy constant if its sizes are known, and a tensor if not.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_ctx import _backend
from keras_ctx._ops.tensors import Size, Tensor, constant, is_static, mix

Matrix = Callable[[Size, int], Tensor]
"""Takes the map's side and the grid's, and gives each pixel's weight in each cell: (grid, side)."""

_ONE_STAGE_SIDE = 16  # a CPU resamples larger maps one axis at a time


def _axis(size: Size, cells: Size) -> tuple[Any, Tensor, Tensor, Tensor, Tensor]:
    """Return the array library to use, both sizes as its numbers, and both ranges of indices."""
    if is_static(size) and is_static(cells):
        return np, size, cells, np.arange(size)[None], np.arange(cells)[:, None]
    pixel, cell = (ops.cast(ops.arange(n), "float32") for n in (size, cells))
    return ops, ops.max(pixel) + 1, ops.max(cell) + 1, pixel[None], cell[:, None]


def pooling(size: Size, cells: Size) -> Tensor:
    """Cell i averages pixels floor(i * size / cells) to ceil((i + 1) * size / cells)."""
    xp, size, cells, pixel, cell = _axis(size, cells)
    overlaps = xp.logical_and((pixel + 1) * cells > cell * size, pixel * cells < (cell + 1) * size)
    inside = xp.where(overlaps, 1.0, 0.0)
    return inside / xp.sum(inside, axis=1, keepdims=True)


def bilinear(size: Size, cells: Size) -> Tensor:
    """Half-pixel centres, clamped at the edges, with no antialiasing."""
    xp, size, cells, pixel, cell = _axis(size, cells)
    position = xp.clip((pixel + 0.5) * cells / size - 0.5, 0.0, cells - 1.0)
    return xp.maximum(1 - xp.abs(position - cell), 0.0)


def to_grid(x: Tensor, grid: tuple[int, int]) -> Tensor:
    """Pool (batch, H, W, C) to (batch, cells, C)."""
    _, height, width, channels = ops.shape(x)
    divides = is_static(height) and is_static(width) and height % grid[0] == width % grid[1] == 0
    # On a CPU the stock kernel sums in the map's own type, and float16 would overflow.
    overflows = (
        keras.backend.standardize_dtype(x.dtype) == "float16" and not _backend.on_accelerator()
    )
    if divides and not overflows:
        window, (height, width) = (height // grid[0], width // grid[1]), grid
        if window != (1, 1):  # equal bins suit the stock kernel, which is faster
            x = ops.average_pool(x, window, window, data_format="channels_last")
    if not _same(height, grid[0]):
        rows = ops.reshape(x, (-1, height, width * channels))
        x = mix(constant(pooling(height, grid[0]), x), rows)
    if not _same(width, grid[1]):
        columns = ops.reshape(x, (-1, width, channels))
        x = mix(constant(pooling(width, grid[1]), x), columns)
    return ops.reshape(x, (-1, grid[0] * grid[1], channels))


def from_grid(x: Tensor, grid: Sequence[Size], size: Sequence[Size]) -> Tensor:
    """Resize (batch, cells, C) to (batch, H, W, C)."""
    (height, width), channels = size, x.shape[2]
    if not _same(width, grid[1]):
        columns = ops.reshape(x, (-1, grid[1], channels))
        x = mix(ops.transpose(constant(bilinear(width, grid[1]), x)), columns)
    if not _same(height, grid[0]):
        rows = ops.reshape(x, (-1, grid[0], width * channels))
        x = mix(ops.transpose(constant(bilinear(height, grid[0]), x)), rows)
    return ops.reshape(x, (-1, height, width, channels))


def to_pyramid(x: Tensor, size: Sequence[Size], grids: tuple[int, ...]) -> list[Tensor]:
    """Pool (batch, pixels, C) to (batch, grid^2, C) for each square grid, reading x once."""
    batch, *_, channels = ops.shape(x)
    for stage in _pyramid(pooling, size[0], size[1], grids):
        x = mix(constant(stage, x), ops.reshape(x, (batch, ops.shape(stage)[1], -1)))
    x = ops.reshape(x, (batch, sum(grid**2 for grid in grids), channels))
    return list(ops.split(x, np.cumsum(np.square(grids))[:-1].tolist(), axis=1))


def from_pyramid(levels: list[Tensor], grids: tuple[int, ...], size: Sequence[Size]) -> Tensor:
    """Resize each (batch, grid^2, C) level to (batch, pixels, C) and add them, writing once."""
    x = ops.concatenate(levels, axis=1)
    batch, _, channels = ops.shape(x)
    for stage in reversed(_pyramid(bilinear, size[0], size[1], grids)):
        rows = ops.reshape(x, (batch, ops.shape(stage)[0], -1))
        x = mix(ops.transpose(constant(stage, x)), rows)
    return ops.reshape(x, (batch, size[0] * size[1], channels))


def _pyramid(matrix: Matrix, height: Size, width: Size, grids: tuple[int, ...]) -> list[Tensor]:
    """Return the matrices that take a map to all the pyramid's cells, in the order they apply."""
    known = is_static(height) and is_static(width)
    return (_cached_stages if known else _stages)(
        matrix, height, width, grids, _backend.on_accelerator()
    )


def _stages(
    matrix: Matrix, height: Size, width: Size, grids: tuple[int, ...], at_once: bool
) -> list[Tensor]:
    xp: Any = np if is_static(height) and is_static(width) else ops
    rows = xp.concatenate([matrix(height, grid) for grid in grids])
    columns = xp.concatenate([xp.tile(matrix(width, grid), (grid, 1)) for grid in grids])
    row_of_cell = np.repeat(np.eye(sum(grids), dtype="float32"), np.repeat(grids, grids), axis=0)

    def outer(vertical: Tensor) -> Tensor:
        return xp.reshape(
            xp.multiply(vertical[:, :, None], columns[:, None]), (len(row_of_cell), -1)
        )

    if xp is np and (at_once or max(height, width) <= _ONE_STAGE_SIDE):
        return [outer(row_of_cell @ rows)]
    return [rows, outer(row_of_cell)]


_cached_stages = functools.lru_cache(maxsize=256)(_stages)


def _same(size: Size, cells: Size) -> bool:
    return is_static(size) and is_static(cells) and size == cells
