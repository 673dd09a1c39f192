"""Decoding and resizing. Training and prediction both read their images here."""

import contextlib
import errno
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageFile

from keras_ctx import _display
from keras_ctx.data import _depth
from keras_ctx.tasks import Box

type Source = str | os.PathLike[str] | IO[bytes]

DEFAULT_SIZE = 224, 224
MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM")
_DETAIL = 2  # random crops zoom in, so images keep this multiple of the size that the model takes
_LARGEST_KEPT_SIDE = 320
_SMALL_PIXELS = 100 * 100
PADDING = 114
_EXHAUSTED = (errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_TURNS = {  # by the value of EXIF's orientation tag
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImage(ValueError):
    """A file that is not a whole image, in a known format and within the pixel limit."""


class Picture(NamedTuple):
    pixels: np.ndarray
    """Upright, uint8 and (H, W, channels)."""
    peak: int | None
    """The largest value, if the file has more than 8 bits."""
    shape: tuple[int, int]
    """The upright height and width, before any shrinking."""


def stored_size(source: Source) -> tuple[int, int] | None:
    """Return the upright (height, width) from the header alone, or None if there is none."""
    try:
        with _open(source) as image:
            is_turned = "exif" in image.info and 4 < _orientation(image) < 9
            return image.size if is_turned else image.size[::-1]
    except Exception:  # `decode` reports the cause
        return None


def decode(
    source: Source, size: tuple[int, int] | None, channels: int = 3, bit_depth: int | None = None
) -> Picture:
    """Return a file's picture, shrunk if it is far larger than `size`."""
    least, peak = _DETAIL * max(size) if size else MAX_PIXELS, None
    with opened(source) as file:
        width, height = file.size
        file.draft(None, (least, least))
        image: Image.Image = file
        if _depth.is_deep(file):
            image, peak = _depth.reduce(file, lambda: _open(source), bit_depth or 16)
        image = upright(_flatten(image), file)
        shape = (width, height) if 4 < _orientation(file) < 9 else (height, width)
    if min(image.size) > least:
        width, height = (round(side * least / min(image.size)) for side in image.size)
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    return Picture(
        np.atleast_3d(np.asarray(image.convert("L") if channels == 1 else image)), peak, shape
    )


@contextlib.contextmanager
def opened(source: Source) -> Iterator[ImageFile.ImageFile]:
    """Open a picture. What goes wrong with it, and not with this machine, is `UnreadableImage`."""
    try:
        with _open(source) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(
                    f"{file.width}x{file.height} is past the limit of {MAX_PIXELS:,} pixels"
                )
            yield file
    except Exception as error:  # Pillow's decoders raise many types
        is_exhausted = (
            getattr(error, "errno", None) in _EXHAUSTED or "out of memory" in str(error).lower()
        )
        if isinstance(error, MemoryError) or is_exhausted:
            error.add_note(f"This happened while reading {source}.")
            raise
        raise UnreadableImage(str(error) or type(error).__name__) from error


def upright(image: Image.Image, file: Image.Image) -> Image.Image:
    """Turn `image` as its loaded `file` asks."""
    turn = _TURNS.get(_orientation(file))
    return image if turn is None else image.transpose(turn)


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
    if min(box[:2]) < 0 or box[2] > image.shape[1] or box[3] > image.shape[0]:
        return _padded(image, box, size)
    is_rgb = image.dtype == np.uint8 and image.shape[2] == 3
    planes = [image] if is_rgb else np.moveaxis(image.astype("float32"), 2, 0)
    resized = [
        Image.fromarray(p).resize(size[::-1], Image.Resampling.BILINEAR, box) for p in planes
    ]
    return np.dstack([np.asarray(plane) for plane in resized])


def resize_and_crop(image: np.ndarray, size: tuple[int, int], crop: float) -> np.ndarray:
    """Return what timm's evaluation does: a bicubic resize to whole pixels, then a central cut."""
    if image.dtype != np.uint8 or image.shape[2] != 3:
        return cut(image, centre(image.shape, size, crop), size)
    (height, width), (down, across) = image.shape[:2], (int(side / crop) for side in size)
    if height * across <= width * down:
        height, width = down, int(down * width / height)
    else:
        height, width = int(across * height / width), across
    resized = np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BICUBIC))
    top, left = round((height - size[0]) / 2), round((width - size[1]) / 2)
    return resized[top : top + size[0], left : left + size[1]]


def read_each(read: Callable[[int], None], sources: Sequence[Source]) -> dict[int, str]:
    """Call `read` with each source's index. Return a line of a message for each that failed."""
    failures = {}

    def read_chunk(indices: range) -> int:
        for index in indices:
            try:
                read(index)
            except UnreadableImage as error:
                failures[index] = f"\n  {sources[index]}: {error}"
        return len(indices)

    # A small image is mostly Python's work, so threads would only wait for each other.
    is_large = any(math.prod(size) > _SMALL_PIXELS for size in sample_sizes(sources, 4))
    chunk, indices = 4 if is_large else 256, range(len(sources))
    with ThreadPoolExecutor(os.cpu_count() if is_large else 1) as pool:
        chunks = (indices[start : start + chunk] for start in indices[::chunk])
        with _display.progress("Reading", len(sources)) as bar:
            for count in pool.map(read_chunk, chunks):
                bar.update(count)
    return dict(sorted(failures.items()))


def sample_sizes(sources: Sequence[Source], count: int) -> list[tuple[int, int]]:
    """Return the stored sizes of about `count` evenly spaced files. Streams are left unread."""
    spaced = sources[:: max(1, len(sources) // count)]
    return list(filter(None, (stored_size(s) for s in spaced if isinstance(s, str | os.PathLike))))


def _padded(image: np.ndarray, box: Box, size: tuple[int, int]) -> np.ndarray:
    """As `cut`, with grey in each pixel that is not wholly inside the image."""
    corner, shape = np.array([box[1], box[0]]), np.array(image.shape[:2])
    step = (np.array([box[3], box[2]]) - corner) / size
    first = np.clip(np.ceil(-corner / step - 1e-6), 0, size).astype(int)
    last = np.clip(np.floor((shape - corner) / step + 1e-6), 0, size).astype(int)
    result = np.full((*size, image.shape[2]), PADDING, image.dtype)
    if (last > first).all():
        (top, left), (bottom, right) = np.clip(
            corner + np.array([first, last]) * step, 0, shape
        ).tolist()
        inside = cut(image, (left, top, right, bottom), tuple((last - first).tolist()))
        result[first[0] : last[0], first[1] : last[1]] = inside
    return result


def _open(source: Source) -> ImageFile.ImageFile:
    return Image.open(source, formats=_FORMATS)


def _orientation(file: Image.Image) -> int:
    """Read this one tag, since cameras and editors often mistype others."""
    try:
        (value, *_) = np.ravel(file.getexif().get(0x0112, 1)).tolist()
        return value[0] if isinstance(value, bytes) else int(value)
    except MemoryError:
        raise
    except Exception:  # the picture is good even if its EXIF block is not
        return 1


def _flatten(image: Image.Image) -> Image.Image:
    """Return 8-bit RGB, with white behind any transparency."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def common_size(sizes: Iterable[tuple[int, int]]) -> tuple[int, int]:
    """Return the size that all the images share if it is small, and 224 x 224 if not."""
    first, *others = set(sizes) or {DEFAULT_SIZE}
    return DEFAULT_SIZE if others or max(first) > _LARGEST_KEPT_SIDE else first
