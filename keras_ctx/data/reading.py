"""Reading files for a trained model, with the code that read its training images."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from keras_ctx import _checks
from keras_ctx.data import _depth
from keras_ctx.data._images import Source, UnreadableImage, decode, read_each, resize_and_crop
from keras_ctx.data.batches import framed
from keras_ctx.tasks import Classification, Frame, Task


def read_images(
    paths: Iterable[Source],
    image_size: int | tuple[int, int],
    *,
    channels: int = 3,
    crop: float = 1.0,
    interpolation: str = "bilinear",
    bit_depth: int | None = None,
) -> np.ndarray:
    """Read files exactly as `load` reads validation images: float32 (N, H, W, C) in 0-255.

    Args:
        paths: The image files.
        image_size: The side, or (height, width), that each is scaled and centre-cropped to.
        channels: 3 for RGB, or 1 for grey.
        crop: The fraction of each side to keep.
        interpolation: `"bicubic"`, with a crop of 0.95, is how timm reads for its ResNets.
        bit_depth: As in `load`.
    """
    size = _checks.size("image_size", image_size)
    _checks.choice("channels", channels, (1, 3))
    _checks.number("crop", crop, "(0, 1]")
    _checks.choice("interpolation", interpolation, ("bilinear", "bicubic"))
    sources = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    options = channels, crop, interpolation, _depth.checked(bit_depth)
    return read_framed(sources, size, Classification([]), *options)[0]


def read_framed(
    sources: Sequence[Source],
    size: tuple[int, int],
    task: Task,
    channels: int,
    crop: float,
    interpolation: str,
    bit_depth: int | None,
) -> tuple[np.ndarray, list[Frame]]:
    """As `read_images` for any task, with how each image was cut."""
    images = np.empty((len(sources), *size, channels), "float32")
    frames, peaks = {}, {}

    def read(index: int) -> None:
        is_timms = interpolation == "bicubic"
        source = sources[index]
        image, peak, shape = decode(source, None if is_timms else size, channels, bit_depth)
        peaks[str(source)] = peak or 0
        if is_timms:
            image = resize_and_crop(image, size, crop)
        images[index : index + 1], (frame,) = framed([image], size, 1.0 if is_timms else crop, task)
        box: Any = tuple(np.multiply(frame.box, np.tile(np.divide(shape, frame.shape)[::-1], 2)))
        frames[index] = Frame(
            shape, box, size, photo=lambda: decode(source, None, 3, bit_depth).pixels
        )

    if failures := read_each(read, sources):
        lines = "".join(failures.values())
        raise UnreadableImage(f"Cannot read {len(failures)} of the images:{lines}")
    _depth.settle(peaks, bit_depth)
    return images, [frames[index] for index in range(len(sources))]
