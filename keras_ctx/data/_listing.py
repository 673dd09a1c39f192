"""Finding the pictures in folders, past system junk and links that lead back."""

import os
from pathlib import Path

from keras_ctx.data.names import composed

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
SUFFIXES = {f".{suffix}" for suffix in f"{_READABLE} {_OTHER_PICTURES}".split()}


def image_files(folder: str | os.PathLike[str]) -> list[str]:
    """Return the pictures in a folder and below it, in a fixed order and without system junk.

    A folder that links lead to more than once is listed once. A link to a parent is not followed.
    """
    return [file for files in pictures_by_folder(folder).values() for file in files]


def pictures_by_folder(folder: str | os.PathLike[str]) -> dict[str, list[str]]:
    """Return `image_files`, by the real path of the folder that holds them."""
    found: dict[str, list[str]] = {}

    def visit(path: str) -> None:
        if (real := os.path.realpath(path)) in found:
            return
        entries = _entries(path)
        found[real] = [
            e.path for e in entries if not e.is_dir() and (_is_picture(e) or _dangles(e))
        ]
        for entry in entries:
            if entry.is_dir() and not _leads_back(entry):
                visit(entry.path)

    visit(os.fspath(folder))
    return found


def subfolders(folder: Path) -> dict[str, Path]:
    """Return the folders in a folder, by name."""
    entries = _entries(folder)
    for entry in filter(_dangles, entries):
        if not Path(entry.name).suffix:
            raise FileNotFoundError(
                f"{entry.path} is a link to {Path(entry.path).readlink()}, which does not exist. "
                "Mend the link or remove it."
            )
    return {composed(e.name): Path(e) for e in entries if e.is_dir() and not _leads_back(e)}


def loose_pictures(folder: Path) -> list[str]:
    """Return the names of the pictures directly in a folder."""
    files = (entry for entry in _entries(folder) if not entry.is_dir())
    return [entry.name for entry in files if Path(entry.name).suffix.lower() in SUFFIXES]


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _JUNK]
    return sorted(kept, key=lambda entry: composed(entry.name))


def _is_picture(entry: os.DirEntry[str]) -> bool:
    _, dot, suffix = entry.name.rpartition(".")
    return not dot or dot + suffix.lower() in SUFFIXES


def _dangles(entry: os.DirEntry[str]) -> bool:
    return entry.is_symlink() and not Path(entry).exists()


def _leads_back(entry: os.DirEntry[str]) -> bool:
    """Whether a link's target holds the link, by its real path or by the one that reached it."""
    if not entry.is_symlink():
        return False
    target = Path(entry).resolve()
    reached = Path(os.path.abspath(entry))  # noqa: PTH100, as `resolve` would follow the link
    return any(parent.resolve().is_relative_to(target) for parent in reached.parents)
