"""Segmentation data: `images/` beside `masks/`, in splits or not, and Pascal VOC's layout."""

import functools
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from keras_ctx import tasks
from keras_ctx.data._dense import by_stem, child, from_photos, partner, voc_splits
from keras_ctx.data._folders import split_folders
from keras_ctx.data._images import UnreadableImage, opened, read_each, upright
from keras_ctx.data.dataset import Loaded, Request
from keras_ctx.data.names import composed
from keras_ctx.tasks import VOID

Pairs = dict[str, list[tuple[str, str]]]
"""Each split's (photo, mask)."""

_VOC_CLASSES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse "
    "motorbike person pottedplant sheep sofa train tvmonitor"
).split()
_MOST_UNNAMED = 200  # more values than this are the shades of a mask that was resized smoothly


def has_masks(root: Path, splits: dict[str, Path]) -> bool:
    folders = [root, *splits.values()]
    is_voc = child(root, "JPEGImages") and child(root, "SegmentationClass")
    return bool(is_voc or any(child(f, "images") and child(f, "masks") for f in folders))


def from_masks(root: Path, splits: dict[str, Path], request: Request) -> Loaded:
    pairs = _voc(root) if child(root, "SegmentationClass") else _side_by_side(root, splits)
    pairs = dict([*pairs.items()][-1:]) if request.judges else pairs
    files = [mask for own in pairs.values() for _, mask in own]
    surveys: dict[str, tuple[Any, dict[int, int], int]] = {}

    def survey(index: int) -> None:
        mask = _read(files[index])
        counts = np.bincount(mask.ravel())
        pixels = {int(value): int(counts[value]) for value in np.flatnonzero(counts)}
        surveys[files[index]] = mask.shape, pixels, zlib.crc32(mask.tobytes())

    if failures := read_each(survey, files):
        raise UnreadableImage(
            f"Cannot use {len(failures)} of the masks:{''.join(failures.values())}"
        )
    names, numbers = _classes(root, request, {file: surveys[file][1] for file in files})

    def finish(photo: str, mask: str, shape: tuple[int, int]) -> tasks.Mask:
        own, pixels, checksum = surveys[mask]
        if own != shape:
            raise ValueError(
                f"The mask {mask} is {own[1]}x{own[0]}, and {photo} is {shape[1]}x{shape[0]}."
            )
        return tasks.Mask(functools.partial(_read, mask), numbers, pixels, checksum)

    return from_photos(pairs, tasks.Segmentation(names), request, finish)


def _side_by_side(root: Path, splits: dict[str, Path]) -> Pairs:
    images, masks = child(root, "images"), child(root, "masks")
    if images and masks:  # any splits are inside each
        inner = split_folders(images)
        folders = {split: (path, masks / path.relative_to(images)) for split, path in inner.items()}
        folders = folders or {"train": (images, masks)}
    else:
        folders = {
            s: (child(f, "images") or f / "images", child(f, "masks") or f / "masks")
            for s, f in splits.items()
        }
    pairs: Pairs = {}
    for split, (images, masks) in folders.items():
        if split == "test" and pairs and not masks.is_dir():
            continue  # a competition's test images have no masks
        photos, own = by_stem(images), by_stem(masks)
        own = {
            s if s in photos else re.sub(r"(?i)[_-](mask|gt|label)$", "", s): f
            for s, f in own.items()
        }
        for stem in own:
            partner(photos, stem, "photo", images)
        pairs[split] = [
            (photo, partner(own, stem, "mask", masks)) for stem, photo in photos.items()
        ]
    return pairs


def _voc(root: Path) -> Pairs:
    images, masks = (
        child(root, name) or root / name for name in ("JPEGImages", "SegmentationClass")
    )
    photos, own = by_stem(images), by_stem(masks)
    return {
        split: [
            (partner(photos, n, "photo", images), partner(own, n, "mask", masks)) for n in names
        ]
        for split, names in voc_splits(root, "Segmentation", own).items()
    }


def _read(path: str) -> np.ndarray:
    with opened(path) as file:
        if file.format == "JPEG":
            raise ValueError("JPEG changes a mask's values; save it as PNG")
        values = np.atleast_3d(np.asarray(file))
        if values.shape[2] > 2 and (values[..., :3] != values[..., :1]).any():
            raise ValueError("it is in colour; save class numbers as a grey or palette PNG")
        if values.dtype.kind == "f" or values.min() < 0 or values.max() > VOID:
            raise ValueError(
                f"its values are not class numbers up to {VOID - 1}, with {VOID} as void"
            )
        return np.asarray(upright(Image.fromarray(values[..., 0].astype("uint8")), file))


def _classes(
    root: Path, request: Request, pixels: dict[str, dict[int, int]]
) -> tuple[list[str], np.ndarray]:
    """Return the class names, and the class of each value of a mask."""
    numbers, values = np.arange(VOID + 1, dtype="uint8"), set[int]().union(*pixels.values())
    names = _VOC_CLASSES if re.fullmatch(r"VOC\d{4}", root.name) else []
    if (root / "classes.txt").is_file():
        lines = (root / "classes.txt").read_text("utf-8-sig").splitlines()
        names = [composed(line.strip()) for line in lines if line.strip()]
    elif isinstance(request.class_names, list | tuple):
        names = list(map(str, request.class_names))
    if values <= {0, VOID} and len(names) < 3:
        numbers[VOID] = 1
        return ["background", *(names or ["foreground"])][-2:], numbers
    highest = max(values - {VOID}, default=0)
    culprit = next(file for file, own in pixels.items() if highest in own or not highest)
    if not names and (highest >= _MOST_UNNAMED or 2 * len(values) < highest):
        raise ValueError(
            f"Expected masks to hold class numbers from 0, with {VOID} as void. {culprit} holds "
            f"{highest}, and {len(values)} values are in use. If they are classes, name each "
            "number up to it on a line of classes.txt."
        )
    names = names or list(map(str, range(highest + 1)))
    if not highest < len(names) <= VOID:
        raise ValueError(
            f"{culprit} holds the class {highest}, and {len(names)} classes are named."
        )
    return names, numbers
