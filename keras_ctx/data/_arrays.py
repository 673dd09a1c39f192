"""Data sets from arrays and `.npz` files."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_ctx.data._dataset import Loaded, Split

_MAX_CLASSES = 1_000_000


def from_npz(path: Path, class_names: Sequence[str] | None) -> Loaded:
    try:
        with np.load(path) as file:
            arrays = {key.lower(): file[key] for key in file}
    except (OSError, EOFError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"Cannot read {path} as an .npz file of plain arrays: {error}") from error

    def first_pair(*suffixes: str) -> list[tuple[Any, Any]]:
        for suffix in suffixes:
            if (f"x{suffix}" in arrays) != (f"y{suffix}" in arrays):
                raise ValueError(f"Expected {path} to hold both x{suffix} and y{suffix}.")
            if f"x{suffix}" in arrays:
                return [(arrays[f"x{suffix}"], arrays[f"y{suffix}"])]
        return []

    if not (train := first_pair("_train", "")):
        raise ValueError(
            f"Expected {path} to hold x_train and y_train, or x and y. Received: {sorted(arrays)}"
        )
    pairs = train + first_pair("_val", "_valid", "_validation", "_test")
    return from_arrays(pairs, arrays.get("class_names") if class_names is None else class_names)


def from_arrays(pairs: Sequence[tuple[Any, Any]], class_names: Any) -> Loaded:
    """`pairs` is the training (images, labels), then any validation pair."""
    images = [_images(x) for x, _ in pairs]
    if len({x.shape[1:] for x in images}) > 1:
        raise ValueError(f"Expected one image shape. Received: {[x.shape[1:] for x in images]}")
    raw = [_labels(y, len(x)) for x, (_, y) in zip(images, pairs, strict=True)]
    labels, names = _number_classes(raw, class_names)
    splits = [Split(x, np.arange(len(x)), y) for x, y in zip(images, labels, strict=True)]
    return Loaded(splits[0], splits[1] if splits[1:] else None, names, images[0].shape[1:])


def _images(values: Any) -> np.ndarray:
    images = np.asarray(values)
    images = images[..., None] if images.ndim == 3 else images
    is_shaped = images.ndim == 4 and images.size > 0 and images.dtype.kind in "uif"
    if not is_shaped or (images.shape[1] in (1, 3) and images.shape[3] > 4):
        raise ValueError(
            "Expected images as numbers of shape (count, height, width) or (count, height, width, "
            f"channels). Received: {images.dtype} of shape {images.shape}"
        )
    if images.dtype != np.uint8:
        low, high = images.min(), images.max()
        if not (low >= 0 and 1 < high <= 255):
            raise ValueError(
                "Expected pixels in 0-255, which the models scale themselves. "
                f"Received values from {low} to {high}."
            )
    return images


def _labels(values: Any, count: int) -> np.ndarray:
    labels = np.asarray(values)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.shape != (count,):
        raise ValueError(
            f"Expected one label for each of {count} images. Received shape {labels.shape}."
        )
    if labels.dtype.kind in "OSU":
        return labels.astype(str)
    if not ((labels >= 0) & (labels < _MAX_CLASSES) & (labels == np.round(labels))).all():
        raise ValueError(
            f"Expected labels to be names, or whole numbers from 0 and under {_MAX_CLASSES:,}. "
            f"Received values from {labels.min()} to {labels.max()}."
        )
    return labels.astype("int64")


def _number_classes(labels: list[np.ndarray], given: Any) -> tuple[list[np.ndarray], list[str]]:
    names = None if given is None else np.asarray(given).astype(str).tolist()
    if labels[0].dtype.kind == "U":
        names = names or np.unique(labels[0]).tolist()
        numbers = {name: number for number, name in enumerate(names)}
        if unknown := sorted({str(name) for y in labels for name in y} - set(numbers)):
            raise ValueError(f"These labels are not among the training classes: {unknown}")
        labels = [np.array([numbers[str(name)] for name in y]) for y in labels]
    highest = max(int(y.max()) for y in labels)
    names = names or [str(number) for number in range(highest + 1)]
    if highest >= len(names):
        raise ValueError(
            f"Expected labels under {len(names)}, the class count. Received: {highest}"
        )
    counts = np.bincount(labels[0], minlength=len(names))
    if empty := [names[number] for number in np.flatnonzero(counts == 0)[:20]]:
        raise ValueError(f"These classes have no training images: {empty}. Labels count from 0.")
    return labels, names
