"""Batches and augmentation, in NumPy.

Nothing random runs inside the model, so XLA stays on. A training batch is a function of the seed
and the step alone, so a resumed run sees the batches that an uninterrupted one would.
"""

import dataclasses
import functools
import math

import numpy as np

from keras_ctx import _checks
from keras_ctx.data._dataset import Split
from keras_ctx.data._images import Box, centre, cut


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """Random changes, drawn for each training image.

    Attributes:
        shift: The most pixels to move the image by, on each axis.
        fill: What a shift uncovers: `"zeros"` or `"reflect"`.
        flip: Left to right: `"random"`, `"alternate"` (each image on every other epoch) or `None`.
        min_area: If set, first crop between this share and all of the image, at proportions
            between 3:4 and 4:3.
    """

    shift: int = 0
    fill: str = "zeros"
    flip: str | None = None
    min_area: float | None = None

    def __post_init__(self) -> None:
        _checks.integer("shift", self.shift, least=0)
        _checks.choice("fill", self.fill, ("zeros", "reflect"))
        _checks.choice("flip", self.flip, ("random", "alternate", None))
        if self.min_area is not None:
            _checks.number("min_area", self.min_area, "(0, 1]")


def plain_batch(
    split: Split, indices: np.ndarray, size: tuple[int, int], crop: float = 1.0
) -> np.ndarray:
    """Return the centres of some images, as float32 (N, H, W, C) in 0-255."""
    images = map(split.image, indices)
    return np.stack([cut(x, centre(x.shape, size, crop), size) for x in images], dtype="float32")


def training_batch(
    split: Split,
    size: tuple[int, int],
    augmentation: Augmentation,
    batch_size: int,
    seed: int,
    step: int,
    share: slice = slice(None),
) -> tuple[np.ndarray, np.ndarray]:
    """Return the images and labels of one step, or one process's `share` of them.

    Each epoch is a new shuffle, and leaves out the images that would not fill a batch.
    """
    epoch, position = divmod(step, len(split) // batch_size)
    indices = _shuffle(len(split), seed, epoch)[position * batch_size :][:batch_size][share]
    draws = np.random.default_rng([seed, 1, step]).random((batch_size, 25))[share]
    if augmentation.min_area is None:
        images = plain_batch(split, indices, size)
    else:
        whole = zip(map(split.image, indices), draws[:, 3:], strict=True)
        crops = [
            cut(x, _random_box(x.shape, size, augmentation.min_area, d), size) for x, d in whole
        ]
        images = np.stack(crops, dtype="float32")
    if shift := augmentation.shift:
        margins = ((0, 0), (shift, shift), (shift, shift), (0, 0))
        padded = (
            np.pad(images, margins, "reflect")
            if augmentation.fill == "reflect"
            else np.pad(images, margins)
        )
        for image, source, (top, left) in zip(
            images, padded, (draws[:, :2] * (2 * shift + 1)).astype(int), strict=True
        ):
            image[:] = source[top : top + size[0], left : left + size[1]]
    if augmentation.flip:
        parity = _shuffle(len(split), seed, -1)[indices] + epoch
        flipped = parity % 2 == 1 if augmentation.flip == "alternate" else draws[:, 2] < 0.5
        images[flipped] = images[flipped, :, ::-1]
    return images, split.labels[indices].astype("int32")


@functools.lru_cache(maxsize=4)
def _shuffle(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch + 1]).permutation(count)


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
