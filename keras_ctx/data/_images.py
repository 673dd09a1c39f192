"""Decoding and resizing. Training and prediction both read their images here."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, TypeAlias

import numpy as np
from PIL import Image, ImageOps

from keras_ctx import _checks

Source: TypeAlias = str | os.PathLike[str] | IO[bytes]
Box: TypeAlias = tuple[float, float, float, float]  # left, top, right, bottom

DEFAULT_SIZE = 224, 224
MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM")
_DETAIL = 2  # random crops zoom in, so images keep this multiple of the size that the model takes
_LARGEST_KEPT_SIDE = 320
_SMALL_PIXELS = 100 * 100


class UnreadableImage(ValueError):
    """A file that is not a whole image, in a known format and within the pixel limit."""


def stored_size(source: Source) -> tuple[int, int] | None:
    """Return the upright (height, width) from the header alone, or None if there is none."""
    try:
        with Image.open(source, formats=_FORMATS) as image:
            turned = image.getexif().get(0x0112, 1) > 4 if "exif" in image.info else False
            return image.size if turned else image.size[::-1]
    except Exception:  # `decode` reports the cause
        return None


def decode(source: Source, size: tuple[int, int], channels: int = 3) -> np.ndarray:
    """Return an upright uint8 (H, W, channels) image, shrunk if it is far larger than `size`."""
    least = _DETAIL * max(size)
    try:
        with Image.open(source, formats=_FORMATS) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(
                    f"{file.width}x{file.height} is past the limit of {MAX_PIXELS:,} pixels"
                )
            file.draft(None, (least, least))
            ImageOps.exif_transpose(file, in_place=True)
            image = _flatten(file)
    except Exception as error:  # Pillow's decoders raise many types
        raise UnreadableImage(str(error) or type(error).__name__) from error
    if min(image.size) > least:
        width, height = (round(side * least / min(image.size)) for side in image.size)
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image.convert("L") if channels == 1 else image))


def centre(shape: tuple[int, ...], size: tuple[int, int], crop: float = 1.0) -> Box:
    """Return the largest central box with the proportions of `size`, shrunk by `crop`."""
    scale = crop * min(shape[0] / size[0], shape[1] / size[1])
    left, top = (
        max(0.0, (shape[1] - scale * size[1]) / 2),
        max(0.0, (shape[0] - scale * size[0]) / 2),
    )
    return left, top, shape[1] - left, shape[0] - top


def cut(image: np.ndarray, box: Box, size: tuple[int, int]) -> np.ndarray:
    """Return `box` of an (H, W, C) image, resized to `size`."""
    if image.shape[:2] == size and box == (0, 0, size[1], size[0]):
        return image
    is_rgb = image.dtype == np.uint8 and image.shape[2] == 3
    planes = [image] if is_rgb else np.moveaxis(image.astype("float32"), 2, 0)
    resized = [
        Image.fromarray(p).resize(size[::-1], Image.Resampling.BILINEAR, box) for p in planes
    ]
    return np.dstack([np.asarray(plane) for plane in resized])


def read_images(
    paths: Iterable[Source],
    image_size: int | tuple[int, int],
    *,
    channels: int = 3,
    crop: float = 1.0,
) -> np.ndarray:
    """Read files exactly as `load` reads validation images: float32 (N, H, W, C) in 0-255.

    Args:
        paths: The image files.
        image_size: The side, or (height, width), that each is scaled and centre-cropped to.
        channels: 3 for RGB, or 1 for grey.
        crop: The fraction of each side to keep.
    """
    size = _checks.size("image_size", image_size)
    _checks.choice("channels", channels, (1, 3))
    _checks.number("crop", crop, "(0, 1]")
    sources = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    images = np.empty((len(sources), *size, channels), "float32")

    def read(index: int) -> None:
        image = decode(sources[index], size, channels)
        images[index] = cut(image, centre(image.shape, size, crop), size)

    if failures := read_each(read, sources):
        lines = "".join(failures.values())
        raise UnreadableImage(f"Cannot read {len(failures)} of the images:{lines}")
    return images


def read_each(read: Callable[[int], None], sources: Sequence[Source]) -> dict[int, str]:
    """Call `read` with each source's index. Return a line of a message for each that failed."""
    failures = {}

    def read_chunk(indices: range) -> None:
        for index in indices:
            try:
                read(index)
            except UnreadableImage as error:
                failures[index] = f"\n  {sources[index]}: {error}"

    # A small image is mostly Python's work, so threads would only wait for each other.
    is_large = any(math.prod(size) > _SMALL_PIXELS for size in sample_sizes(sources, 4))
    chunk, indices = 4 if is_large else 256, range(len(sources))
    with ThreadPoolExecutor(os.cpu_count() if is_large else 1) as pool:
        list(pool.map(read_chunk, (indices[start : start + chunk] for start in indices[::chunk])))
    return dict(sorted(failures.items()))


def sample_sizes(sources: Sequence[Source], count: int) -> list[tuple[int, int]]:
    """Return the stored sizes of about `count` evenly spaced files. Streams are left unread."""
    spaced = sources[:: max(1, len(sources) // count)]
    return list(filter(None, (stored_size(s) for s in spaced if isinstance(s, str | os.PathLike))))


def _flatten(image: Image.Image) -> Image.Image:
    """Return 8-bit RGB, with white behind any transparency."""
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 0xFFFF:
            raise ValueError(
                "its pixels are floats or 32-bit, with no fixed range; save it in 8 or 16 bits"
            )
        image = Image.fromarray((values >> 8).astype("uint8"))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def common_size(sizes: Iterable[tuple[int, int]]) -> tuple[int, int]:
    """Return the size that all the images share if it is small, and 224 x 224 if not."""
    first, *others = set(sizes) or {DEFAULT_SIZE}
    return DEFAULT_SIZE if others or max(first) > _LARGEST_KEPT_SIDE else first
