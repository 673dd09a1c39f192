"""What the sources of masks and of boxes share: Pascal VOC's lists, and photos by their names."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_ctx.data._files import from_files
from keras_ctx.data._images import sample_sizes
from keras_ctx.data._listing import image_files, subfolders
from keras_ctx.data.dataset import Loaded, Request
from keras_ctx.data.names import composed
from keras_ctx.tasks import Task

_LARGEST_SIDE = 512


def child(folder: Path, *names: str) -> Path | None:
    """Return the first of these folders that `folder` has, in any case."""
    inner = {name.lower(): path for name, path in subfolders(folder).items()}
    return next((inner[name.lower()] for name in names if name.lower() in inner), None)


def by_stem(folder: Path, files: Sequence[str] | None = None) -> dict[str, str]:
    """Return the pictures below a folder, or these files, by their paths without the extension."""
    found: dict[str, str] = {}
    for file in image_files(folder) if files is None else files:
        stem = composed(Path(file).relative_to(folder).with_suffix("").as_posix())
        if found.setdefault(stem, file) != file:
            raise ValueError(f"{found[stem]} and {file} have one name. Remove one of them.")
    return found


def voc_splits(root: Path, kind: str, labelled: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the names in each split, by the lists in `ImageSets/<kind>` if there are any."""

    def listed(name: str) -> list[str]:
        path = root / "ImageSets" / kind / f"{name}.txt"
        lines = path.read_text("utf-8-sig").splitlines() if path.is_file() else []
        return list(dict.fromkeys(composed(line.strip()) for line in lines if line.strip()))

    splits = {"train": listed("train"), "validation": listed("val"), "test": listed("test")}
    if not (splits["train"] and splits["validation"]) and (both := listed("trainval")):
        held = set(splits["validation"])
        splits["train"] = [name for name in both if name not in held]
    if splits["test"] and not labelled.keys() & splits["test"]:
        warnings.warn(f"The test images of {root} have no labels, and are left out.", stacklevel=2)
        splits["test"] = []
    return {split: names for split, names in splits.items() if names} or {"train": list(labelled)}


def partner(files: Mapping[str, str], name: str, what: str, folder: Path) -> str:
    if name not in files:
        raise FileNotFoundError(f"There is no {what} for {name!r} in {folder}.")
    return files[name]


def from_photos(
    listed: Mapping[str, Sequence[tuple[str, Any]]],
    task: Task,
    request: Request,
    finish: Callable[[str, Any, tuple[int, int]], Any],
) -> Loaded:
    """Load each split's (photo, label). `finish` makes a label from those and the photo's shape."""
    if empty := [split for split, pairs in listed.items() if not pairs]:
        raise ValueError(f"The {empty[0]} split has no images.")
    files = {
        split: ([photo for photo, _ in pairs], np.arange(len(pairs)))
        for split, pairs in listed.items()
    }
    size = request.size or _default_size(next(iter(files.values()))[0])
    loaded, splits = from_files(files, task, request._replace(size=size)), {}
    for name, split in loaded.splits.items():
        shapes = split.store.shapes[split.rows].tolist()  # type: ignore[attr-defined]
        labels = np.empty(len(split), object)
        labels[:] = [
            finish(listed[name][i][0], listed[name][i][1], tuple(shape))
            for i, shape in zip(split.labels, shapes, strict=True)
        ]
        splits[name] = dataclasses.replace(split, labels=labels)
    return dataclasses.replace(loaded, splits=splits)


def _default_size(photos: Sequence[str]) -> tuple[int, int]:
    """Return the smallest size that holds a sample of the photos, each shrunk to 512 at most."""
    sizes = np.array(sample_sizes(photos, 32) or [(_LARGEST_SIDE, _LARGEST_SIDE)])
    height, width = (sizes * np.minimum(1, _LARGEST_SIDE / sizes.max(axis=1))[:, None]).max(axis=0)
    return round(height), round(width)
