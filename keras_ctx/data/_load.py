"""One entry point for every source of labelled images."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_ctx import _checks
from keras_ctx.data._arrays import from_arrays, from_npz
from keras_ctx.data._dataset import Dataset, Loaded, hold_out
from keras_ctx.data._folders import from_folder
from keras_ctx.data._tfds import from_tfds

_SAMPLE = Path(__file__).parent / "sample" / "fashion_mnist.npz"
_TFDS_NAME = re.compile(r"[a-z]\w*(/[\w.-]+)?(:[\d.*]+)?")


def load(
    source: Any,
    image_size: int | tuple[int, int] | None = None,
    *,
    validation_fraction: float = 0.2,
    seed: int = 0,
    class_names: Sequence[str] | None = None,
    skip_unreadable: bool = False,
    data_dir: str | os.PathLike[str] | None = None,
) -> Dataset:
    """Load an image classification data set.

    Args:
        source: `"sample"`, a folder, an `.npz` file, a TFDS name, `(images, labels)`, or a
            training and a validation pair of those arrays. A path wins over a TFDS name.
        image_size: The side, or (height, width), of the batches. By default arrays keep their
            size; files keep theirs if they share one of up to 320 pixels, and take 224 if not.
        validation_fraction: The share of each class to hold out, if the source is not split.
        seed: Picks the held-out images.
        class_names: Names for the classes, in the order of their labels.
        skip_unreadable: Whether to leave out a folder's unreadable files instead of raising.
        data_dir: Where TFDS keeps its files. Defaults to TFDS's own choice.
    """
    size = None if image_size is None else _checks.size("image_size", image_size)
    _checks.number("validation_fraction", validation_fraction, "(0, 1)")
    _checks.integer("seed", seed, least=0)
    loaded = _read(source, size, class_names, skip_unreadable, data_dir)
    names = loaded.class_names if class_names is None else list(map(str, class_names))
    if len(names) != len(loaded.class_names):
        _checks.reject("class_names", f"{len(loaded.class_names)} names", class_names)
    if len(names) < 2:
        raise ValueError(f"Expected at least two classes. Received: {names}")
    train, validation = loaded.train, loaded.validation
    if validation is None:
        train, validation = hold_out(train, validation_fraction, seed, names)
    height, width = size or loaded.image_shape[:2]
    return Dataset(train, validation, names, (height, width, loaded.image_shape[2]))


def _read(source: Any, size: Any, class_names: Any, skip_unreadable: bool, data_dir: Any) -> Loaded:
    if isinstance(source, list | tuple) and len(source) == 2:
        is_split = all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in source)
        pairs: Any = source if is_split else [source]
        return from_arrays(pairs, class_names)
    if not isinstance(source, str | os.PathLike) or source == "":
        received = type(source).__name__
        raise ValueError(
            f"Expected a name, a path, or a pair (images, labels). Received: {received}"
        )
    path = _SAMPLE if source == "sample" else Path(source).expanduser()
    if path.is_dir():
        return from_folder(path, size, skip_unreadable)
    if path.is_file():
        return from_npz(path, class_names)
    if isinstance(source, str) and _TFDS_NAME.fullmatch(source):
        return from_tfds(source, size, data_dir)
    raise FileNotFoundError(f"There is no folder or file at {path}.")
