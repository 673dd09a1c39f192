"""Data sets from folders: one folder per class, split or not, and Tiny-ImageNet's layout."""

import os
import unicodedata
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from keras_ctx.data._dataset import Loaded, Split
from keras_ctx.data._images import (
    DEFAULT_SIZE,
    UnreadableImage,
    common_size,
    read_each,
    sample_sizes,
)
from keras_ctx.data._store import DecodingStore

Listing = dict[str, list[str]]
"""Each class's files."""

_JUNK = {
    "__macosx",
    "__pycache__",
    "@eadir",
    "$recycle.bin",
    "system volume information",
    "lost+found",
    "icon\r",
}
_READABLE = "jpg jpeg jpe jfif png webp tif tiff bmp gif avif ppm pgm"
# Listed so that they are reported as unreadable, not passed over.
_OTHER_PICTURES = "heic heif jxl jp2 svg psd tga dcm dng cr2 cr3 nef arw orf raf rw2"
_SUFFIXES = {"", *(f".{suffix}" for suffix in f"{_READABLE} {_OTHER_PICTURES}".split())}
_TRAIN = ("train", "training")
_VALIDATION = ("val", "valid", "validation", "test", "testing")


def image_files(folder: str | os.PathLike[str]) -> list[str]:
    """Return the pictures in a folder and below it, in a fixed order and without system junk."""
    files, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_raise):
        if (real := os.path.realpath(parent)) in seen:  # a link to a folder already listed
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted((name for name in folders if not _is_junk(name)), key=_composed)
        files += [
            f"{parent}{os.sep}{name}" for name in sorted(filter(_is_picture, names), key=_composed)
        ]
    return files


def from_folder(root: Path, size: tuple[int, int] | None, skip_unreadable: bool) -> Loaded:
    is_tiny_imagenet = (root / "wnids.txt").is_file() and (
        root / "val/val_annotations.txt"
    ).is_file()
    listings = _tiny_imagenet(root) if is_tiny_imagenet else _class_folders(root)
    names = sorted(listings[0])
    if len(names) < 2:
        raise ValueError(
            f"Expected a folder for each of two or more classes in {root}. Received: {names}"
        )
    if set(names) != set(listings[-1]):
        raise ValueError(
            f"The splits of {root} have different classes. Only in training: "
            f"{sorted(set(names) - set(listings[-1]))}. Only in validation: "
            f"{sorted(set(listings[-1]) - set(names))}."
        )
    paths = [path for listing in listings for name in names for path in listing[name]]
    counts = np.array([[len(listing[name]) for name in names] for listing in listings])
    part, labels = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), len(names))
    _require_every_class(root, names, part, labels, len(listings))

    # A sample guesses the size, which saves opening every file twice. The reading then checks it.
    guess = size or common_size(sample_sizes(paths, 16))
    store, readable, checksum, sizes = _read_all(paths, guess, skip_unreadable)
    size = size or (guess if guess == DEFAULT_SIZE else common_size(sizes))
    if size != guess:
        store, readable, checksum, _ = _read_all(paths, size, skip_unreadable)
    _require_every_class(root, names, part[readable], labels[readable], len(listings))
    everything = Split(store, np.arange(len(paths)), labels, origin=str(checksum))
    splits = [
        everything.subset(np.flatnonzero(readable & (part == n))) for n in range(len(listings))
    ]
    if is_tiny_imagenet and (root / "words.txt").is_file():
        words = dict(row[:2] for row in _rows(root / "words.txt"))
        names = [words.get(name, name).split(",")[0] for name in names]
    return Loaded(splits[0], splits[1] if splits[1:] else None, names, (*size, 3))


def _read_all(
    paths: list[str], size: tuple[int, int], skip: bool
) -> tuple[DecodingStore, np.ndarray, int, set[Any]]:
    """Decode every file once. Return their store, which could be read, a checksum and the sizes."""
    store = DecodingStore(paths.__getitem__, len(paths), size)
    checksums, sizes = np.zeros(len(paths), "<i8"), set()

    def read(index: int) -> None:
        image = store[index]
        checksums[index] = zlib.crc32(image.tobytes())
        sizes.add(image.shape[:2])

    failures = read_each(read, paths)
    if failures and not skip:
        raise UnreadableImage(
            f"Cannot read {len(failures)} of {len(paths)} images. Fix or remove them, or leave "
            f"them out with `skip_unreadable=True` (--skip-unreadable):{''.join(failures.values())}"
        )
    readable = ~np.isin(np.arange(len(paths)), list(failures))
    return store, readable, zlib.crc32(checksums.tobytes()), sizes


def _require_every_class(
    root: Path, names: list[str], part: np.ndarray, labels: np.ndarray, parts: int
) -> None:
    for number, split in enumerate(("training", "validation")[:parts]):
        counts = np.bincount(labels[part == number], minlength=len(names))
        if empty := [names[label] for label in np.flatnonzero(counts == 0)]:
            raise ValueError(f"These classes in {root} have no readable {split} images: {empty}")


def _class_folders(root: Path) -> list[Listing]:
    folders = {name.lower(): path for name, path in _subfolders(root).items()}
    train, validation = (
        [folders[n] for n in names if n in folders] for names in (_TRAIN, _VALIDATION)
    )
    if train and (validation or len(folders) == 1):
        return [_classes(folder) for folder in train[:1] + validation[:1]]
    # "train" is also a class of vehicle, but then it holds pictures and not folders of them.
    for name, path in folders.items():
        if "train" in name and len(_subfolders(path)) > 1 and not _loose_pictures(path):
            raise ValueError(
                f"Cannot tell whether {path} is a class or a split. Name the splits 'train' and "
                "'val', load that folder itself, or put a class's images directly in its folder."
            )
    return [_classes(root)]


def _classes(folder: Path) -> Listing:
    if loose := _loose_pictures(folder):
        raise ValueError(
            f"Expected every image in {folder} to be inside its class's folder. "
            f"{len(loose)} are not, such as {loose[0]!r}."
        )
    return {name: image_files(path) for name, path in _subfolders(folder).items()}


def _tiny_imagenet(root: Path) -> list[Listing]:
    validation: Listing = {}
    for file, name, *_ in _rows(root / "val/val_annotations.txt"):
        validation.setdefault(name, []).append(str(root / "val/images" / file))
    return [_classes(root / "train"), validation]


def _rows(path: Path) -> list[list[str]]:
    return [line.split("\t") for line in path.read_text("utf-8-sig").splitlines() if line.strip()]


def _subfolders(folder: Path) -> dict[str, Path]:
    return {_composed(p.name): p for p in folder.iterdir() if p.is_dir() and not _is_junk(p.name)}


def _loose_pictures(folder: Path) -> list[str]:
    return sorted(
        p.name for p in folder.iterdir() if p.suffix and _is_picture(p.name) and p.is_file()
    )


def _is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in _JUNK


def _is_picture(name: str) -> bool:
    return not _is_junk(name) and Path(name).suffix.lower() in _SUFFIXES


def _composed(name: str) -> str:
    """macOS stores accents as separate characters. Other systems do not."""
    return unicodedata.normalize("NFC", name)


def _raise(error: OSError) -> None:
    raise error
