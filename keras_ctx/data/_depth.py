"""Images of more than 8 bits. A 16-bit file does not say how many of its bits are in use."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from keras_ctx import _checks

_DEEP_COLOUR = re.compile(r"(RGB[AXa]?|LA);16[BLN]")


class InEightBits:
    """An array of deep images, each scaled as it is read."""

    def __init__(self, images: np.ndarray, bit_depth: Any) -> None:
        self._images, self._bit_depth = images, bit_depth

    def __getitem__(self, index: int, /) -> np.ndarray:
        return _high_bits(self._images[index], self._bit_depth)


def checked(bit_depth: Any) -> int | None:
    return None if bit_depth is None else int(_checks.choice("bit_depth", bit_depth, range(8, 17)))


def is_deep(file: ImageFile.ImageFile) -> bool:
    """Whether an open file has more than 8 bits in a channel. Ask before it is loaded."""
    return file.mode.startswith(("I", "F")) or any(
        _DEEP_COLOUR.fullmatch(_raw_mode(tile)) for tile in file.tile
    )


def reduce(
    file: ImageFile.ImageFile, reopen: Callable[[], ImageFile.ImageFile], bit_depth: int
) -> tuple[Image.Image, int]:
    """Return a deep file's picture in 8 bits, and its largest value."""
    is_grey_with_alpha = any(_raw_mode(tile).startswith("LA") for tile in file.tile)
    values = np.asarray(file)
    if file.mode == "F" or values.min() < 0 or values.max() > 0xFFFF:
        raise ValueError(
            "its pixels are floats or 32-bit, with no fixed range; save it in 8 or 16 bits"
        )
    if values.ndim == 2:
        return Image.fromarray(_high_bits(values, bit_depth)), int(values.max())
    colour = values[..., :3].astype("uint16") << 8
    if bit_depth < 16 or colour.max() < 0x8000:
        # Pillow keeps only the high byte of 16-bit colour. The other byte order gives the low one.
        with reopen() as again:
            again.tile = [_swapped(tile) for tile in again.tile]
            low = np.asarray(again)
        colour |= low[..., [1, 1, 1]] if is_grey_with_alpha else low[..., :3]
    pixels = np.dstack([_high_bits(colour, bit_depth), values[..., 3:]])
    return Image.fromarray(pixels), int(colour.max())


def settle(peaks: Mapping[str, int], bit_depth: int | None) -> int | None:
    """Return the depth of a set, from the largest value in each of its 16-bit files.

    Raises:
        ValueError: If a file passes the given depth, or none is given and 16 bits are in doubt.
    """
    lit = {name: peak for name, peak in peaks.items() if peak}
    if not lit:
        return bit_depth
    darkest, brightest = min(lit, key=lit.__getitem__), max(lit, key=lit.__getitem__)
    if bit_depth is not None and lit[brightest] >= 2**bit_depth:
        raise ValueError(
            f"{brightest} has values up to {lit[brightest]:,}, which do not fit in "
            f"`bit_depth={bit_depth}`."
        )
    if bit_depth is None and (lit[brightest] < 2**15 or lit[darkest] < 2**12):
        name = brightest if lit[brightest] < 2**15 else darkest
        likely = max(8, 2 * -(-lit[name].bit_length() // 2))
        raise ValueError(
            f"The depth of the 16-bit images is in doubt: {name} goes no higher than "
            f"{lit[name]:,}. Pass `bit_depth={likely}` (--bit-depth) if that is the camera's, or "
            "`bit_depth=16` if the images are just dark."
        )
    return bit_depth or 16


def _high_bits(values: np.ndarray, bit_depth: int) -> np.ndarray:
    return np.minimum(values.astype("uint16") >> (bit_depth - 8), 255).astype("uint8")


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _swapped(tile: Any) -> Any:
    mode = _raw_mode(tile)
    mode = "RGBA" if mode.startswith("LA") else mode[:-1] + ("L" if mode[-1] == "B" else "B")
    return tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
