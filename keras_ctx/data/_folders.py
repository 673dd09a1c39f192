"""Data sets from folders: one folder per class, split or not, and Tiny-ImageNet's layout."""

import dataclasses
import warnings
from pathlib import Path

import numpy as np

from keras_ctx.data import _labels
from keras_ctx.data._files import from_files
from keras_ctx.data._listing import image_files, loose_pictures, pictures_by_folder, subfolders
from keras_ctx.data.dataset import Loaded, Request
from keras_ctx.data.splits import USUAL_NAMES, role

Listing = dict[str, list[str]]
"""Each class's files."""

_PLAIN_NAMES = [name for names in USUAL_NAMES.values() for name in names]


def from_folder(root: Path, request: Request) -> Loaded:
    is_tiny = (root / "wnids.txt").is_file() and (root / "val/val_annotations.txt").is_file()
    listings = _tiny_imagenet(root) if is_tiny else _listings(root)
    names = sorted(next(iter(listings.values())))
    if len(names) < (1 if request.judges else 2):
        raise ValueError(
            f"Expected a folder for each of two or more classes in {root}. Received: {names}"
        )
    for number, (split, listing) in enumerate(listings.items()):
        absent = sorted(set(names) - set(listing)) if number < 2 and not request.judges else []
        if absent or set(listing) - set(names):
            raise ValueError(
                f"The splits of {root} have different classes. Only in training: {absent}. "
                f"Only in {split}: {sorted(set(listing) - set(names))}."
            )
    files = [[listing.get(name, []) for name in names] for listing in listings.values()]
    numbers = [np.repeat(np.arange(len(names)), list(map(len, lists))) for lists in files]
    labels, task = _labels.parse(numbers, request.task, names)
    paths = ([path for own in lists for path in own] for lists in files)
    loaded = from_files(
        dict(zip(listings, zip(paths, labels, strict=True), strict=True)), task, request
    )
    if is_tiny and (root / "words.txt").is_file():
        words = dict(row[:2] for row in _rows(root / "words.txt"))
        task = dataclasses.replace(task, class_names=[words.get(n, n).split(",")[0] for n in names])
    return dataclasses.replace(loaded, task=task)


def split_folders(root: Path) -> dict[str, Path]:
    """Return the folder of each split, inside any that an archive doubled. It may have none."""
    folders = subfolders(root)
    named = {name: split for name in folders if (split := role(name))}
    # "train" is also a class of vehicle, but then it holds pictures, beside other classes.
    trains = [name for name, split in named.items() if split == "train"]
    is_nested = {name: bool(subfolders(folders[name])) for name in named}
    others = [name for name in named if name not in trains]
    is_plain = any(name.lower() in _PLAIN_NAMES for name in others)
    only_splits = bool(named) and len(named) == len(folders)
    has_splits = (only_splits and (len(named) > 1 or any(is_nested.values()))) or (
        trains and others and (is_plain or any(map(is_nested.get, trains)))
    )
    if not has_splits:
        if len(folders) == 1 and not loose_pictures(root):
            return split_folders(*folders.values())
        _refuse_doubtful(folders)
        return {}
    chosen = {}
    for split in USUAL_NAMES:
        names = [name for name in named if named[name] == split]
        plain = [name for usual in USUAL_NAMES[split] for name in names if name.lower() == usual]
        if len(names) > 1 and not plain:
            raise ValueError(f"Cannot tell which of {names} in {root} is the {split} split.")
        if names:
            chosen[split] = folders[(plain or names)[0]]
    if rest := [
        n for n, path in folders.items() if path not in chosen.values() and image_files(path)
    ]:
        warnings.warn(
            f"These folders in {root} are not splits, and are left out: {rest}", stacklevel=2
        )
    return {split: _undoubled(folder) for split, folder in chosen.items()}


def _listings(root: Path) -> dict[str, Listing]:
    owners: dict[str, str] = {}
    folders = split_folders(root) or {"train": _undoubled(root)}
    listings: dict[str, Listing] = {}
    for split, folder in folders.items():
        inner = subfolders(folder)
        # A competition's test folder has pictures alone, or in one folder that is no class.
        if (
            split == "test"
            and listings
            and len(inner) < 2
            and not inner.keys() & next(iter(listings.values()))
        ):
            warnings.warn(f"{folder} has no folders of classes, and is left out.", stacklevel=2)
        else:
            listings[split] = _classes(folder, owners)
    return listings


def _undoubled(folder: Path) -> Path:
    inner = subfolders(folder)
    if len(inner) == 1 and not loose_pictures(folder):
        ((name, path),) = inner.items()
        is_double = name == folder.name or (role(name) and role(name) == role(folder.name))
        if is_double and subfolders(path):
            return _undoubled(path)
    return folder


def _refuse_doubtful(folders: dict[str, Path]) -> None:
    for name, path in folders.items():
        if "train" in name.lower() and len(subfolders(path)) > 1 and not loose_pictures(path):
            raise ValueError(
                f"Cannot tell whether {path} is a class or a split. Name the splits 'train' and "
                "'val', load that folder itself, or put a class's images directly in its folder."
            )


def _classes(folder: Path, owners: dict[str, str]) -> Listing:
    """`owners` has the class of each real folder of pictures so far, and gains these."""
    if loose := loose_pictures(folder):
        raise ValueError(
            f"Expected every image in {folder} to be inside its class's folder. "
            f"{len(loose)} are not, such as {loose[0]!r}."
        )
    listing: Listing = {}
    for name, path in subfolders(folder).items():
        listing[name] = []
        for real, files in pictures_by_folder(path).items():
            if files and owners.setdefault(real, name) != name:
                raise ValueError(
                    f"A link puts {real} in two classes, {owners[real]!r} and {name!r}."
                )
            listing[name] += files
    return listing


def _tiny_imagenet(root: Path) -> dict[str, Listing]:
    validation: Listing = {}
    for file, name, *_ in _rows(root / "val/val_annotations.txt"):
        validation.setdefault(name, []).append(str(root / "val/images" / file))
    return {"train": _classes(root / "train", {}), "validation": validation}


def _rows(path: Path) -> list[list[str]]:
    return [line.split("\t") for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
