"""Data sets from TensorFlow Datasets, read by index so that any step's batch can be rebuilt."""

import dataclasses
import importlib.util
import inspect
import io
import itertools
import os
import re
import threading
from pathlib import Path
from typing import Any

import numpy as np

from keras_ctx import _checks
from keras_ctx.data import _labels
from keras_ctx.data._images import common_size
from keras_ctx.data._store import DecodingStore
from keras_ctx.data.dataset import SPLITS, Loaded, Request, Split, digest

_ALIASES = {"imagenet": "imagenet2012"}
_NEEDED = ("tensorflow", "tensorflow_datasets", "array_record", "importlib_resources")


def from_tfds(name: str, request: Request) -> Loaded:
    if missing := [name for name in _NEEDED if importlib.util.find_spec(name) is None]:
        raise ImportError(
            f"{name!r} is no path. To read it from TFDS: `pip install {' '.join(missing)}`."
        )
    import tensorflow_datasets as tfds

    size, data_dir = request.size, request.data_dir
    home = Path(data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    try:
        # Random access needs ArrayRecord files, which TFDS does not keep beside its default ones.
        builder = tfds.builder(
            _ALIASES.get(name, name),
            data_dir=home / "array_record",
            file_format="array_record",
            try_gcs=False,
        )
    except tfds.core.registered.DatasetNotFoundError as error:
        known = ["sample", *tfds.list_builders(with_community_datasets=False)]
        raise FileNotFoundError(
            f"{name!r} is neither a path that exists nor a TFDS data set."
            + _checks.suggestion(name, known)
        ) from error
    features, keys = builder.info.features, builder.info.supervised_keys or ("image", "label")
    kinds = [
        features[key] if isinstance(key, str) and key in features else None for key in keys[:2]
    ]
    if not isinstance(kinds[0], tfds.features.Image) or not isinstance(
        kinds[1], tfds.features.ClassLabel
    ):
        raise ValueError(
            f"Expected an image classification set. {name!r} has the features {list(features)}."
        )
    if not builder.is_prepared():
        _require_dependencies(builder)
    builder.download_and_prepare(
        download_dir=home / "downloads",
        download_config=tfds.download.DownloadConfig(try_download_gcs=False),
    )

    height, width, channels = features[keys[0]].shape
    size = size or common_size([(height, width)] if height and width else [])
    shape = (*size, 1 if channels == 1 else 3)
    if "train" not in builder.info.splits:
        raise ValueError(
            f"Expected {name!r} to have a train split. Received: {list(builder.info.splits)}"
        )
    splits = {s: _split(builder, s, keys, shape) for s in SPLITS if s in builder.info.splits}
    splits = {s: split for s, split in splits.items() if split.labels.min() >= 0}  # -1 is hidden
    names = list(features[keys[1]].names)
    labels, task = _labels.parse([split.labels for split in splits.values()], request.task, names)
    for (name, split), own in zip(splits.items(), labels, strict=True):
        splits[name] = dataclasses.replace(split, labels=own)
    return Loaded(splits, task, shape)


def _require_dependencies(builder: Any) -> None:
    """TFDS imports what a data set needs only after downloading it. Its source names each."""
    from tensorflow_datasets.core import lazy_imports

    source = inspect.getsource(inspect.getmodule(type(builder)))  # type: ignore[arg-type]
    for name in sorted(set(re.findall(r"\blazy_imports\.(\w+)\.", source))):
        try:
            getattr(lazy_imports, name, None)
        except ImportError as error:
            raise ImportError(
                f"TFDS needs the package {error.name or name!r} to prepare {builder.name!r}. "
                "Install it first: nothing was downloaded."
            ) from error


def _split(builder: Any, name: str, keys: tuple[str, str], shape: tuple[int, int, int]) -> Split:
    import tensorflow as tf

    records = builder.as_data_source(name).data_source
    lock = threading.Lock()

    def encoded(index: int) -> io.BytesIO:
        with lock:
            record = records[index]
        return io.BytesIO(
            tf.train.Example.FromString(record).features.feature[keys[0]].bytes_list.value[0]
        )

    count = len(records)
    chunks = (records.__getitems__(range(i, min(i + 512, count))) for i in range(0, count, 512))
    labels, digests = [], []
    for record in itertools.chain.from_iterable(chunks):
        features = tf.train.Example.FromString(record).features.feature
        labels.append(features[keys[1]].int64_list.value[0])
        digests.append(digest(features[keys[0]].bytes_list.value[0]))
    store, origin = (
        DecodingStore(encoded, count, shape[:2], shape[2]),
        f"{builder.info.full_name}/{name}",
    )
    return Split(
        store, np.arange(count), np.array(labels), origin, digests=np.array(digests, "uint64")
    )
