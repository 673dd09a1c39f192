"""Batches and augmentation, in NumPy.

Nothing random runs inside the model, so XLA stays on. A training batch is a function of the seed
and the step alone, so a resumed run sees the batches that an uninterrupted one would.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from keras_ctx import _checks
from keras_ctx.data._images import centre, cut
from keras_ctx.data.dataset import Split
from keras_ctx.tasks import Box, Classification, Frame, Task

_PLAIN = Classification([])


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """Random changes, drawn for each training image.

    Attributes:
        shift: The most pixels to move the image by, on each axis.
        fill: What a shift uncovers: `"zeros"` or `"reflect"`.
        flip: Left to right: `"random"`, `"alternate"` (each image on every other epoch) or `None`.
        min_area: If set, first crop between this share and all of the image, at proportions
            between 3:4 and 4:3.
        scale: If set, first enlarge the image by a factor between these two, from the size that it
            has outside training. It is then cut or padded at a random place.
    """

    shift: int = 0
    fill: str = "zeros"
    flip: str | None = None
    min_area: float | None = None
    scale: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        _checks.integer("shift", self.shift, least=0)
        _checks.choice("fill", self.fill, ("zeros", "reflect"))
        _checks.choice("flip", self.flip, ("random", "alternate", None))
        if self.min_area is not None:
            _checks.number("min_area", self.min_area, "(0, 1]")
        if self.scale is not None:
            is_pair = isinstance(self.scale, list | tuple) and len(self.scale) == 2
            if not is_pair or self.min_area is not None:
                _checks.reject("scale", "two factors, and not set beside `min_area`", self.scale)
            vars(self)["scale"] = tuple(_checks.number("scale", x, "(0, inf)") for x in self.scale)


def plain_batch(
    split: Split, indices: np.ndarray, size: tuple[int, int], crop: float = 1.0
) -> np.ndarray:
    """Return the centres of some images, as float32 (N, H, W, C) in 0-255."""
    return framed(map(split.image, indices), size, crop)[0]


def framed(
    images: Iterable[np.ndarray], size: tuple[int, int], crop: float = 1.0, task: Task = _PLAIN
) -> tuple[np.ndarray, list[Frame]]:
    """Return images as a model of `task` sees them outside training, and how they were cut."""
    usual = functools.cache(lambda shape: _usual_box(shape, size, crop, task))
    return _cut_all(images, size, lambda _, shape: usual(shape))


def training_batch(
    split: Split,
    size: tuple[int, int],
    augmentation: Augmentation,
    batch_size: int,
    seed: int,
    step: int,
    share: slice = slice(None),
    task: Task = _PLAIN,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the images and targets of one step, or one process's `share` of them.

    Each epoch is a new shuffle, and leaves out the images that would not fill a batch.
    """
    epoch, position = divmod(step, len(split) // batch_size)
    indices = _shuffle(len(split), seed, epoch)[position * batch_size :][:batch_size][share]
    draws = np.random.default_rng([seed, 1, step]).random((batch_size, 25))[share]
    sources, least = map(split.image, indices), augmentation.min_area
    if (scale := augmentation.scale) is not None:
        images, frames = _cut_all(
            sources,
            size,
            lambda i, shape: _scaled_box(
                shape, _usual_box(shape, size, 1.0, task), scale, draws[i, 3:]
            ),
        )
    elif least is None:
        images, frames = framed(sources, size, task=task)
    else:
        images, frames = _cut_all(
            sources, size, lambda i, shape: _random_box(shape, size, least, draws[i, 3:])
        )
    shift = augmentation.shift
    corners = (draws[:, :2] * (2 * shift + 1)).astype(int)
    flipped = np.zeros(len(images), bool)
    if augmentation.flip:
        parity = _shuffle(len(split), seed, -1)[indices] + epoch
        flipped = parity % 2 == 1 if augmentation.flip == "alternate" else draws[:, 2] < 0.5
    if shift:
        images = _shifted(images, corners, flipped, augmentation)
    else:
        images[flipped] = images[flipped, :, ::-1]
    moves = zip(frames, (shift - corners).tolist(), flipped.tolist(), strict=True)
    frames = [Frame(*frame[:3], tuple(move), flip) for frame, move, flip in moves]
    return images, task.targets(split.labels[indices], frames, size)


def _shifted(
    images: np.ndarray, corners: np.ndarray, flipped: np.ndarray, augmentation: Augmentation
) -> np.ndarray:
    """Cut each padded image at its corner, and flip some. One gather does it, free of the GIL."""
    (count, height, width, channels), shift = images.shape, augmentation.shift
    mode: Any = "reflect" if augmentation.fill == "reflect" else "constant"
    rows, columns = (
        np.pad(np.arange(1, side + 1), shift, mode)[starts[:, None] + np.arange(side)] - 1
        for side, starts in zip((height, width), corners.T, strict=True)
    )  # -1 is outside
    columns[flipped] = columns[flipped, ::-1]
    lines = (np.arange(count)[:, None] * height + rows) * width
    moved = images.reshape(-1, channels).take(lines[:, :, None] + columns[:, None], 0, mode="clip")
    moved[rows < 0] = moved.swapaxes(1, 2)[columns < 0] = 0
    return moved


def _cut_all(
    images: Iterable[np.ndarray], size: tuple[int, int], box: Callable[[int, Any], Box]
) -> tuple[np.ndarray, list[Frame]]:
    parts, frames = [], []
    for index, image in enumerate(images):
        frames.append(Frame(image.shape[:2], box(index, image.shape[:2]), size))
        parts.append(cut(image, frames[-1].box, size))
    return np.stack(parts, dtype="float32"), frames


@functools.lru_cache(maxsize=4)
def _shuffle(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch + 1]).permutation(count)


def _usual_box(shape: tuple[int, int], size: tuple[int, int], crop: float, task: Task) -> Box:
    return task.box(shape, size, crop) or centre(shape, size, crop)


def _scaled_box(
    shape: tuple[int, int], usual: Box, scale: tuple[float, float], draws: np.ndarray
) -> Box:
    factor = scale[0] * (scale[1] / scale[0]) ** draws[2]
    width, height = (usual[2] - usual[0]) / factor, (usual[3] - usual[1]) / factor
    left, top = draws[0] * (shape[1] - width), draws[1] * (shape[0] - height)
    return left, top, left + width, top + height


def _random_box(
    shape: tuple[int, ...], size: tuple[int, int], min_area: float, draws: np.ndarray
) -> Box:
    """Take the first of ten random boxes that fits, or the centre if none does."""
    for area_draw, ratio_draw in draws[2:].reshape(10, 2):
        area = shape[0] * shape[1] * (min_area + (1 - min_area) * area_draw)
        ratio = size[1] / size[0] * (4 / 3) ** (2 * ratio_draw - 1)
        width, height = math.sqrt(area * ratio), math.sqrt(area / ratio)
        if width <= shape[1] and height <= shape[0]:
            left, top = draws[0] * (shape[1] - width), draws[1] * (shape[0] - height)
            return left, top, left + width, top + height
    return centre(shape, size)
