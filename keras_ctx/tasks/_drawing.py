"""Masks and boxes on a photo."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw


def colours(classes: np.ndarray) -> np.ndarray:
    """Return a uint8 RGB colour for each class number. The golden ratio keeps neighbours apart."""
    hues = (np.arange(int(classes.max(initial=0)) + 1) * 0.618034 + 0.6) % 1
    palette = np.clip(np.abs((6 * hues[:, None] + [0, 4, 2]) % 6 - 3) - 1, 0, 1)
    return np.asarray((40 + 215 * palette).astype("uint8")[classes])


def with_mask(photo: np.ndarray, mask: np.ndarray, opacity: float) -> np.ndarray:
    return np.asarray(Image.blend(_rgb(photo), Image.fromarray(colours(mask)), opacity))


def with_boxes(
    photo: np.ndarray, boxes: np.ndarray, classes: np.ndarray, captions: Sequence[str]
) -> np.ndarray:
    image = _rgb(photo)
    pen, unit = ImageDraw.Draw(image), max(1, round(max(image.size) / 400))
    for box, colour, caption in zip(
        boxes.tolist(), colours(classes).tolist(), captions, strict=True
    ):
        pen.rectangle(box, outline=tuple(colour), width=unit)
        pen.text(box[:2], caption, "white", font_size=7 * unit, stroke_width=1, stroke_fill="black")
    return np.asarray(image)


def _rgb(photo: np.ndarray) -> Image.Image:
    return Image.fromarray(np.broadcast_to(photo, (*photo.shape[:2], 3)).astype("uint8"))
