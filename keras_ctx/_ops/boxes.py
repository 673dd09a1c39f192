"""Boxes as (..., 4) of left, top, right and bottom, in pixels. Every shape is static."""

import math
from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_ctx._ops.tensors import Tensor, constant, swap

BACKGROUND, UNSURE = -1, -2
"""What `match` gives in place of a box's index."""

_MOST_GROWTH = math.log(1000 / 16)


def anchors(
    grid: Sequence[int], stride: int, sizes: Sequence[int], ratios: Sequence[float]
) -> np.ndarray:
    """Return (rows * columns * ratios * sizes, 4). A ratio is a height over a width."""
    stretch = np.sqrt(np.array(ratios))[:, None]
    width, height = (np.array(sizes) / stretch).ravel(), (np.array(sizes) * stretch).ravel()
    shapes = np.round(np.stack([-width, -height, width, height], axis=1) / 2)
    y, x = stride * np.indices(grid)
    return np.float32(np.stack([x, y, x, y], axis=2)[:, :, None] + shapes).reshape(-1, 4)


def encode(boxes: Tensor, references: Tensor, weights: Sequence[float]) -> Tensor:
    """Return the shifts and log-scales that take `references` to `boxes`."""
    (centre, size), (start, unit) = _centre_and_size(boxes), _centre_and_size(references)
    unit = ops.maximum(unit, 1e-3)
    deltas = [(centre - start) / unit, ops.log(ops.maximum(size, 1e-3) / unit)]
    return ops.concatenate(deltas, axis=-1) * constant(np.array(weights), centre)


def decode(deltas: Tensor, references: Tensor, weights: Sequence[float]) -> Tensor:
    start, unit = _centre_and_size(references)
    shift, growth = ops.split(deltas / constant(np.array(weights), deltas), 2, axis=-1)
    centre, half = start + shift * unit, ops.exp(ops.minimum(growth, _MOST_GROWTH)) * unit / 2
    return ops.concatenate([centre - half, centre + half], axis=-1)


def clip(boxes: Tensor, size: Sequence[int]) -> Tensor:
    return ops.minimum(ops.maximum(boxes, 0.0), constant(np.array([size[1], size[0]] * 2), boxes))


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(first: Tensor, second: Tensor) -> Tensor:
    """(batch, M, 4) and (batch, N, 4) to (batch, M, N)."""
    rows, columns = ops.split(first, 4, axis=2), ops.split(swap(second), 4, axis=1)
    width, height = (
        ops.relu(ops.minimum(rows[i + 2], columns[i + 2]) - ops.maximum(rows[i], columns[i]))
        for i in (0, 1)
    )
    return width * height


def iou(first: Tensor, second: Tensor, shared: Tensor | None = None) -> Tensor:
    """`shared` is their `intersection`, if the caller has it."""
    shared = intersection(first, second) if shared is None else shared
    return shared / (area(first)[:, :, None] + 1e-9 + area(second)[:, None] - shared)


def match(overlaps: Tensor, low: float, high: float, keeps_best: bool) -> Tensor:
    """Return each candidate's true box, from their (batch, true, candidates) overlaps.

    Under `low` it is `BACKGROUND`, and under `high` it is `UNSURE`. With `keeps_best`, the
    candidates that a true box overlaps most are matched whatever their overlap.
    """
    best, index = ops.max(overlaps, axis=1), ops.cast(ops.argmax(overlaps, axis=1), "int32")
    is_matched = best >= high
    if keeps_best:
        own_best = ops.maximum(ops.max(overlaps, axis=2, keepdims=True), 1e-6)
        is_matched = ops.logical_or(is_matched, ops.max(overlaps - own_best, axis=1) >= 0)
    return ops.where(is_matched, index, ops.where(best < low, BACKGROUND, UNSURE))


def suppress(boxes: Tensor, is_valid: Tensor, threshold: float, groups: Tensor = None) -> Tensor:
    """Greedy suppression of (batch, N, 4), best first. Return 1 for each box that stays, else 0.

    A box stays if no better one that stays overlaps it. Applying that rule to all boxes at once
    until nothing changes gives the greedy result, in as many rounds as the longest chain of
    overlaps. Boxes of different `groups` never meet.
    """
    count, sizes = boxes.shape[1], area(boxes)
    # The IoU passes t where the shared area passes t / (1 + t) of the two areas' sum.
    limits = sizes * (threshold / (1 + threshold))
    overlaps = intersection(boxes, boxes) > limits[:, :, None] + limits[:, None]
    overlaps = ops.logical_and(overlaps, ops.arange(count)[:, None] < ops.arange(count))
    if groups is not None:
        overlaps = ops.logical_and(overlaps, ops.equal(groups[:, :, None], groups[:, None]))
    beats, valid = ops.cast(overlaps, "float32"), ops.cast(is_valid, "float32")[:, None]

    def again(kept: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        now = valid * ops.cast(ops.matmul(kept, beats) < 0.5, "float32")
        return now, ops.sum(ops.abs(now - kept))

    kept, _ = ops.while_loop(lambda _, changes: changes > 0, again, (valid, ops.sum(valid)))
    return kept[:, 0]


def take(values: Tensor, indices: Tensor) -> Tensor:
    """Return the (batch, K) `indices` of each sample's (batch, N, ...) values."""
    count, rest = values.shape[1], tuple(values.shape[2:])
    starts = count * ops.cumsum(ops.ones_like(indices[:, :1]), axis=0) - count
    return ops.take(ops.reshape(values, (-1, *rest)), indices + starts, axis=0)


def roi_align(features: Tensor, boxes: Tensor, cells: int, samples: int = 2) -> Tensor:
    """Pool (batch, H, W, C) in (batch, R, 4) boxes of its units, to (batch * R, cells, cells, C).

    It is torchvision's with `aligned=True`. Bilinear sampling and averaging are separable, so they
    are two matrix products, whose gradients need no scatter.
    """
    (_, height, width, channels), regions = features.shape, boxes.shape[1]
    rows = ops.cast(_sampling(boxes[..., 1], boxes[..., 3], height, cells, samples), features.dtype)
    columns = ops.cast(
        _sampling(boxes[..., 0], boxes[..., 2], width, cells, samples), features.dtype
    )
    strips = ops.matmul(
        ops.reshape(rows, (-1, regions * cells, height)),
        ops.reshape(features, (-1, height, width * channels)),
    )
    strips = ops.reshape(strips, (-1, cells, width, channels))
    return ops.matmul(ops.reshape(columns, (-1, 1, cells, width)), strips)


def _sampling(start: Tensor, end: Tensor, side: int, cells: int, samples: int) -> Tensor:
    """Return each pixel's weight in each cell along one axis: (batch, R, cells, side)."""
    pixels, total = constant(np.arange(side), start), 0
    for sample in range(samples):
        steps = constant((np.arange(cells) + (sample + 0.5) / samples) / cells, start)
        points = (start[..., None] - 0.5 + (end - start)[..., None] * steps)[..., None]
        is_inside = ops.cast(ops.logical_and(points >= -1, points <= side), "float32")
        total += ops.relu(1 - ops.abs(ops.clip(points, 0, side - 1) - pixels)) * (
            is_inside / samples
        )
    return total


def _centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    low, high = ops.split(boxes, 2, axis=-1)
    return (low + high) / 2, high - low
