"""A labelled image data set, and the splits that it is made of."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Protocol

import numpy as np


class Images(Protocol):
    """Images by index, each (H, W, C) in 0-255. A NumPy array is one such store."""

    def __getitem__(self, index: int, /) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Labelled images with random access. It holds rows of a store, never a copy of them."""

    store: Images
    rows: np.ndarray
    labels: np.ndarray
    origin: str | None = None
    """Identifies the images, where that is known without reading them all."""

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Split({len(self)} images)"

    def image(self, index: int) -> np.ndarray:
        return self.store[int(self.rows[index])]

    def subset(self, indices: np.ndarray) -> "Split":
        return dataclasses.replace(self, rows=self.rows[indices], labels=self.labels[indices])

    def fingerprint(self) -> str:
        """Return a checksum that changes with any image or label."""
        checksum = zlib.crc32(np.stack([self.rows, self.labels]).astype("<i8").tobytes())
        if self.origin is not None:
            checksum = zlib.crc32(self.origin.encode(), checksum)
        else:
            for index in range(len(self)):
                checksum = zlib.crc32(self.image(index).tobytes(), checksum)
        return f"{checksum:08x}"


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """What `load` returns and `recipes.fit` takes."""

    train: Split
    validation: Split
    class_names: list[str] = dataclasses.field(repr=False)
    image_shape: tuple[int, int, int]
    """The (height, width, channels) that batches have."""


def hold_out(
    split: Split, fraction: float, seed: int, class_names: Sequence[str]
) -> tuple[Split, Split]:
    """Cut a validation split that has `fraction` of each class, and at least one image of each."""
    order = np.random.default_rng(seed).permutation(len(split))
    order = order[np.argsort(split.labels[order], kind="stable")]
    counts = np.bincount(split.labels, minlength=len(class_names))
    if scarce := [name for name, count in zip(class_names, counts, strict=True) if count < 2]:
        raise ValueError(
            "Expected at least two images in each class, one to train on and one to validate. "
            f"These classes have fewer: {scarce}"
        )
    held = np.zeros(len(split), bool)
    for members in np.split(order, np.cumsum(counts)[:-1]):
        held[members[: np.clip(round(fraction * len(members)), 1, len(members) - 1)]] = True
    return split.subset(np.flatnonzero(~held)), split.subset(np.flatnonzero(held))


@dataclasses.dataclass(frozen=True)
class Loaded:
    """What a source gives `load`: no validation split if the source has none."""

    train: Split
    validation: Split | None
    class_names: list[str]
    image_shape: tuple[int, int, int]
