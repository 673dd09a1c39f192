"""Splits of image files. Each is decoded once, into a store that does not grow in memory."""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_ctx.data import _depth
from keras_ctx.data._images import (
    DEFAULT_SIZE,
    UnreadableImage,
    common_size,
    read_each,
    sample_sizes,
)
from keras_ctx.data._store import DecodingStore
from keras_ctx.data.dataset import Loaded, Request, Split, digest
from keras_ctx.tasks import Task


class _Decoded(NamedTuple):
    store: DecodingStore
    readable: np.ndarray
    digests: np.ndarray
    sizes: set[Any]


def from_files(
    listed: Mapping[str, tuple[list[str], np.ndarray]], task: Task, request: Request
) -> Loaded:
    """`listed` has each split's files and their labels."""
    listed = dict([*listed.items()][-1:]) if request.judges else listed
    paths = [path for files, _ in listed.values() for path in files]
    part = np.repeat(np.arange(len(listed)), [len(files) for files, _ in listed.values()])
    labels = np.concatenate([labels for _, labels in listed.values()])
    # A third split has no say in the size or the checksum, so that adding one changes no run.
    used = int(np.sum(part < (2 if len(listed) == 3 else 3)))

    # A sample guesses the size, which saves opening every file twice. The reading then checks it.
    guess = request.size or common_size(sample_sizes(paths[:used], 16))
    decoded = _decode_all(paths, used, guess, request)
    size = request.size or (guess if guess == DEFAULT_SIZE else common_size(decoded.sizes))
    if size != guess:
        decoded = _decode_all(paths, used, size, request)
    store, readable, digests, _ = decoded
    depth = _depth.settle({paths[i]: peak for i, peak in store.peaks.items()}, request.bit_depth)
    origin = str(zlib.crc32((digests[:used] & 0xFFFFFFFF).astype("<i8").tobytes()))
    everything = Split(store, np.arange(len(paths)), labels, origin, paths, digests)
    splits = {
        name: everything.subset(np.flatnonzero(readable & (part == number)))
        for number, name in enumerate(listed)
    }
    return Loaded(splits, task, (*size, 3), depth)


def _decode_all(paths: list[str], used: int, size: tuple[int, int], request: Request) -> _Decoded:
    store = DecodingStore(paths.__getitem__, len(paths), size, bit_depth=request.bit_depth)
    digests, sizes = np.zeros(len(paths), "uint64"), set()

    def read(index: int) -> None:
        image = store[index]
        digests[index] = digest(image)
        if index < used:
            sizes.add(image.shape[:2])

    failures = read_each(read, paths)
    if failures and not request.skip_unreadable:
        raise UnreadableImage(
            f"Cannot read {len(failures)} of {len(paths)} images. Fix or remove them, or leave "
            f"them out with `skip_unreadable=True` (--skip-unreadable):{''.join(failures.values())}"
        )
    return _Decoded(store, ~np.isin(np.arange(len(paths)), list(failures)), digests, sizes)
