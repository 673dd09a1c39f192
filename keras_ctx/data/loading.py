"""One entry point for every source of labelled images."""

import dataclasses
import os
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from keras_ctx import _checks, tasks
from keras_ctx.data import _depth
from keras_ctx.data._arrays import from_npz, from_pairs
from keras_ctx.data._boxes import from_boxes, has_boxes
from keras_ctx.data._csv import from_csv
from keras_ctx.data._dense import child
from keras_ctx.data._folders import from_folder, split_folders
from keras_ctx.data._listing import subfolders
from keras_ctx.data._masks import from_masks, has_masks
from keras_ctx.data._tfds import from_tfds
from keras_ctx.data.dataset import SPLITS, ClassNames, Dataset, Loaded, Request
from keras_ctx.data.names import renamed
from keras_ctx.data.splits import hold_out, report_shared, role

_HOME = Path(__file__).parent / "sample"
_SAMPLES = {"sample": _HOME / "fashion_mnist.npz", "sample_boxes": _HOME / "bccd"}
_TFDS_NAME = re.compile(r"[a-z]\w*(/[\w.-]+)?(:[\d.*]+)?")


def load(
    source: Any,
    image_size: int | tuple[int, int] | None = None,
    task: str | None = None,
    bit_depth: int | None = None,
    *,
    validation_fraction: float = 0.2,
    seed: int = 0,
    class_names: ClassNames = None,
    skip_unreadable: bool = False,
    data_dir: str | os.PathLike[str] | None = None,
) -> Dataset:
    """Load and check a set of labelled images.

    Args:
        source: `"sample"` or `"sample_boxes"`; a folder of classes, of images and masks, or in
            Pascal VOC's or COCO's layout; a `.csv`, `.json` or `.npz` file; a TFDS name; or
            `(images, labels)` or `(paths, labels)`, or up to three such pairs: training,
            validation and test. A path wins over a TFDS name.
        image_size: The side, or (height, width), of the batches. By default arrays keep their
            size; files keep theirs if they share one of up to 320 pixels, and take 224 if not.
        task: A name in `tasks.TASKS`. The default follows from the form of the labels.
        bit_depth: How many bits of 16-bit images are in use. Needed unless that is plainly 16.
        validation_fraction: The share of each class to hold out, if the source is not split.
        seed: Picks the held-out images.
        class_names: The source's own classes in another order, names for numbered classes, or a
            dict from each class to a new name.
        skip_unreadable: Whether to leave out unreadable files instead of raising.
        data_dir: Where TFDS keeps its files. Defaults to TFDS's own choice.

    Example:

    >>> dataset = data.load("sample")
    >>> dataset.task.name, dataset.image_shape, len(dataset.train)
    ('classification', (28, 28, 1), 3800)
    """
    size = None if image_size is None else _checks.size("image_size", image_size)
    _checks.number("validation_fraction", validation_fraction, "(0, 1)")
    _checks.integer("seed", seed, least=0)
    loaded = read(source, Request(size, task, bit_depth, class_names, skip_unreadable, data_dir))
    if "train" not in loaded.splits:
        raise ValueError(f"Expected a training split. Received: {list(loaded.splits)}")
    # Beside training alone, a test split serves as the validation one.
    splits = dict(zip(SPLITS, loaded.splits.values(), strict=False))
    require_classes(loaded.task, splits["train"].labels)
    if empty := [name for name, split in loaded.splits.items() if not len(split)]:
        raise ValueError(f"The {empty[0]} split has no readable images.")
    cut = None if "validation" in splits else (validation_fraction, seed)
    if cut:
        splits["train"], splits["validation"] = hold_out(splits["train"], *cut, loaded.task)
    else:
        report_shared({name: split.contents() for name, split in loaded.splits.items()})
    height, width = size or loaded.image_shape[:2]
    return Dataset(
        splits["train"],
        splits["validation"],
        loaded.task.class_names,
        (height, width, loaded.image_shape[2]),
        loaded.task,
        splits.get("test"),
        loaded.bit_depth,
        cut,
    )


def read(source: Any, request: Request) -> Loaded:
    """Return a source's own splits, with the user's class names."""
    _checks.choice("task", request.task, (None, *tasks.TASKS))
    request = request._replace(bit_depth=_depth.checked(request.bit_depth))
    return renamed(_from_source(source, request), request.class_names)


def as_loaded(dataset: Dataset) -> Loaded:
    splits = {name: split for name in SPLITS if (split := getattr(dataset, name)) is not None}
    return Loaded(splits, dataset.task, dataset.image_shape, dataset.bit_depth)


def as_dataset(dataset: Any, task: str | None, class_names: ClassNames) -> Dataset:
    """Return a data set, loaded if it is a source, with this task and these names."""
    if not isinstance(dataset, Dataset):
        return load(dataset, task=task, class_names=class_names)
    if task not in (None, dataset.task.name):
        raise ValueError(
            f"Expected data for {task}. Received data for {dataset.task.name}: load it with "
            f"`task={task!r}`."
        )
    loaded = renamed(as_loaded(dataset), class_names)
    splits: dict[str, Any] = loaded.splits
    return dataclasses.replace(dataset, class_names=loaded.task.class_names, **splits)


def require_classes(task: tasks.Task, labels: Any) -> None:
    """Check that training has something to learn for every class."""
    names = task.class_names
    if isinstance(task, tasks.Classification) and len(names) < 2:
        raise ValueError(f"Expected at least two classes. Received: {names}")
    empty = [names[number] for number in np.flatnonzero(task.counts(labels) == 0)[:20]]
    if empty and task.needs_every_class:
        counting = " Labels count from 0." if empty[0] == "0" else ""
        raise ValueError(f"These classes have no training images: {empty}.{counting}")


def _from_source(source: Any, request: Request) -> Loaded:
    if isinstance(source, list | tuple) and len(source) in (2, 3):
        if all(map(_is_pair, source)):
            return from_pairs(dict(zip(SPLITS, source, strict=False)), request)
        if len(source) == 2:
            return from_pairs({"train": source}, request)
    if not isinstance(source, str | os.PathLike) or source == "":
        received = type(source).__name__
        raise ValueError(
            f"Expected a name, a path, or a pair (images, labels). Received: {received}"
        )
    path = _SAMPLES[source] if source in _SAMPLES else Path(source).expanduser()
    if path.is_dir():
        return _from_any_folder(path, request)
    if path.is_file() and path.suffix.lower() == ".json":
        return from_boxes(path, {}, request)
    if path.is_file():
        return (from_csv if path.suffix.lower() in (".csv", ".tsv") else from_npz)(path, request)
    if isinstance(source, str) and _TFDS_NAME.fullmatch(source):
        return from_tfds(source, request)
    raise FileNotFoundError(f"There is no folder or file at {path}.")


def _from_any_folder(root: Path, request: Request) -> Loaded:
    if request.task in (tasks.Classification.name, tasks.MultiLabel.name):
        return from_folder(root, request)
    home, splits = _layout(root)
    sources = {
        tasks.Segmentation.name: (has_masks, from_masks),
        tasks.Detection.name: (has_boxes, from_boxes),
    }
    found = [
        name
        for name, (has, _) in sources.items()
        if request.task in (None, name) and has(home, splits)
    ]
    if len(found) > 1:
        raise ValueError(f"{home} has both masks and boxes. Pass `task=` as one of {found}.")
    if request.task in sources and not found:
        raise ValueError(
            f"Expected {root} to hold data for {request.task}: `images/` beside `masks/`, Pascal "
            "VOC's layout, or COCO's."
        )
    return sources[found[0]][1](home, splits, request) if found else from_folder(root, request)


def is_dense_folder(root: Path) -> bool:
    """Whether a folder is laid out as data for segmentation or detection."""
    return has_masks(*_layout(root)) or has_boxes(*_layout(root))


def _layout(root: Path) -> tuple[Path, Any]:
    """Return the folder that would hold masks or boxes, and its splits' folders."""
    home = root
    while len(inner := subfolders(home)) == 1 and not (role(*inner) or any(home.glob("[!.]*.*"))):
        (home,) = inner.values()  # such as VOCdevkit/VOC2012
    with warnings.catch_warnings(action="ignore"):  # `from_folder` would give them again
        return home, {} if child(home, "images", "annotations") else split_folders(home)


def _is_pair(value: Any) -> bool:
    """Whether `value` is (images, labels), as against two paths or two labels."""
    is_two = isinstance(value, list | tuple) and len(value) == 2
    return is_two and all(hasattr(part, "__len__") and not isinstance(part, str) for part in value)
