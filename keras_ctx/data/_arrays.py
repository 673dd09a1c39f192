"""Data sets from arrays, lists of files and `.npz` files."""

import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from keras_ctx.data import _depth, _labels
from keras_ctx.data._files import from_files
from keras_ctx.data.dataset import Loaded, Request, Split

_SUFFIXES = {
    "train": ("_train", ""),
    "validation": ("_val", "_valid", "_validation"),
    "test": ("_test",),
}


def from_npz(path: Path, request: Request) -> Loaded:
    try:
        with np.load(path) as file:
            arrays = {key.lower(): file[key] for key in file}
    except (OSError, EOFError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"Cannot read {path} as an .npz file of plain arrays: {error}") from error
    pairs: dict[str, Any] = {}
    for split, suffixes in _SUFFIXES.items():
        for suffix in suffixes:
            x, y = arrays.get(f"x{suffix}"), arrays.get(f"y{suffix}")
            is_unlabelled_test = y is None and split == "test" and "validation" in pairs
            if (x is None) != (y is None) and not is_unlabelled_test:
                raise ValueError(f"Expected {path} to hold both x{suffix} and y{suffix}.")
            if y is not None:
                pairs.setdefault(split, (x, y))
    if not pairs or ("train" not in pairs and not request.judges):
        raise ValueError(
            f"Expected {path} to hold x_train and y_train, or x and y. Received: {sorted(arrays)}"
        )
    if "class_names" in arrays:  # they say what the numbers are, and the user's come after
        request = request._replace(class_names=arrays["class_names"].astype(str).tolist())
    return from_pairs(pairs, request)


def from_pairs(pairs: Mapping[str, Any], request: Request) -> Loaded:
    """`pairs` has each split's (images, labels), where the images are an array or paths."""
    for x, y in pairs.values():
        counts = [len(part) if hasattr(part, "__len__") else 0 for part in (x, y)]
        if counts[0] != counts[1] or not counts[0]:
            raise ValueError(
                f"Expected one label for each of {counts[0]} images. Received: {counts[1]}"
            )
    sources, raw = zip(*pairs.values(), strict=True)
    labels, task = _labels.parse(raw, request.task, request.class_names)
    if all(isinstance(next(iter(x)), str | os.PathLike) for x in sources):
        files = [[str(Path(path).expanduser()) for path in x] for x in sources]
        return from_files(
            dict(zip(pairs, zip(files, labels, strict=True), strict=True)), task, request
        )
    images = [_images(x, request.bit_depth) for x in sources]
    if len({x.shape[1:] for x in images}) > 1:
        raise ValueError(f"Expected one image shape. Received: {[x.shape[1:] for x in images]}")
    splits = {
        name: Split(
            _depth.InEightBits(x, request.bit_depth) if _is_deep(x, request.bit_depth) else x,
            np.arange(len(x)),
            y,
        )
        for name, x, y in zip(pairs, images, labels, strict=True)
    }
    return Loaded(splits, task, images[0].shape[1:], request.bit_depth)


def _is_deep(images: np.ndarray, bit_depth: int | None) -> bool:
    return bit_depth is not None and images.dtype != np.uint8


def _images(values: Any, bit_depth: int | None) -> np.ndarray:
    images = np.asarray(values)
    images = images[..., None] if images.ndim == 3 else images
    is_shaped = images.ndim == 4 and images.size > 0 and images.dtype.kind in "uif"
    if not is_shaped or (images.shape[1] in (1, 3) and images.shape[3] > 4):
        raise ValueError(
            "Expected images as numbers of shape (count, height, width) or (count, height, width, "
            f"channels). Received: {images.dtype} of shape {images.shape}"
        )
    if images.dtype != np.uint8:
        low, high, white = images.min(), images.max(), 2 ** (bit_depth or 8) - 1
        if not (low >= 0 and 1 < high <= white):
            advice = " For deeper pixels, pass their `bit_depth`." if high > white else ""
            raise ValueError(
                f"Expected pixels in 0-{white}, which the models scale themselves. "
                f"Received values from {low} to {high}.{advice}"
            )
    return images
