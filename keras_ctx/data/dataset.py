"""A labelled image data set, and the splits that it is made of."""

import dataclasses
import os
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from keras_ctx.tasks import Classification, Task

type ClassNames = Sequence[str] | Mapping[Any, str] | None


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
    paths: Sequence[str] | None = None
    """The file of each row of the store, if it has files."""
    digests: np.ndarray | None = None
    """The `digest` of each row of the store, if it is known."""

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Split({len(self)} images)"

    def image(self, index: int) -> np.ndarray:
        return self.store[int(self.rows[index])]

    def file(self, index: int) -> str | None:
        return None if self.paths is None else self.paths[self.rows[index]]

    def subset(self, indices: np.ndarray) -> "Split":
        return dataclasses.replace(self, rows=self.rows[indices], labels=self.labels[indices])

    def joined(self, other: "Split") -> "Split":
        """Return this split and another of the same source as one."""
        if other.store is not self.store:
            raise ValueError("Only splits of files from one call of `load` can be joined.")
        rows, labels = (
            np.concatenate([getattr(s, n) for s in (self, other)]) for n in ("rows", "labels")
        )
        return dataclasses.replace(self, rows=rows, labels=labels)

    def contents(self) -> np.ndarray:
        """Return a number for each image, which only identical images share."""
        if self.digests is not None:
            return np.asarray(self.digests[self.rows])
        return np.array([digest(self.image(index)) for index in range(len(self))], "uint64")

    def fingerprint(self) -> str:
        """Return a checksum that changes with any image or label."""
        checksum = zlib.crc32(self.rows.astype("<i8").tobytes())
        checksum = zlib.crc32(self.labels.astype("<i8").tobytes(), checksum)
        if self.origin is not None:
            checksum = zlib.crc32(self.origin.encode(), checksum)
        else:
            for index in range(len(self)):
                checksum = zlib.crc32(self.image(index).tobytes(), checksum)
        return f"{checksum:08x}"


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """What `load` returns and `recipes.fit` takes.

    Attributes:
        image_shape: The (height, width, channels) that batches have.
        task: What the labels are.
        test: Images that neither training nor validation sees, if the source has them.
        bit_depth: How many bits of its 16-bit images are in use, if it has any.
        hold_out: The fraction and the seed by which validation was cut from training, if it was.
    """

    train: Split
    validation: Split
    class_names: list[str] = dataclasses.field(repr=False)
    image_shape: tuple[int, int, int]
    task: Task = dataclasses.field(default_factory=lambda: Classification([]))
    test: Split | None = None
    bit_depth: int | None = None
    hold_out: tuple[float, int] | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        vars(self)["task"] = dataclasses.replace(self.task, class_names=self.class_names)


class Request(NamedTuple):
    """What a source is asked for."""

    size: tuple[int, int] | None = None
    task: str | None = None
    bit_depth: int | None = None
    class_names: ClassNames = None
    skip_unreadable: bool = False
    data_dir: str | os.PathLike[str] | None = None
    judges: bool = False
    """Whether only the last split will be used, to judge a model."""


@dataclasses.dataclass(frozen=True)
class Loaded:
    """What a source gives."""

    splits: dict[str, Split]
    """Some of `"train"`, `"validation"` and `"test"`, in that order."""
    task: Task
    image_shape: tuple[int, int, int]
    bit_depth: int | None = None

    def relabelled(self, task: Task, numbers: np.ndarray) -> "Loaded":
        """Return the data with class i as class `numbers[i]` of `task`."""
        classes = len(task.class_names)
        splits = {
            name: dataclasses.replace(s, labels=self.task.renumbered(s.labels, numbers, classes))
            for name, s in self.splits.items()
        }
        return dataclasses.replace(self, splits=splits, task=task)


SPLITS = ("train", "validation", "test")


def digest(content: np.ndarray | bytes) -> int:
    """Return 64 bits of checksum, of which the low half is the CRC-32."""
    pixels = content if isinstance(content, bytes) else content.tobytes()
    return zlib.adler32(pixels) << 32 | zlib.crc32(pixels)
