"""What `model.fit` reads: even batches, from a `data.Dataset` or from a user's `tf.data.Dataset`.

Every batch has the same size, so that it splits over devices and compiles once. The last
validation batch is filled with images of zero weight.
"""

import collections
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import keras
import numpy as np

from keras_ctx import _checks, data
from keras_ctx.layers._runtime import SMALLEST_BATCH
from keras_ctx.recipes._devices import Devices
from keras_ctx.recipes._recipe import Recipe

_READERS = min(8, max(1, (os.cpu_count() or 1) // 2))


class Feed:
    """The sizes that both kinds of feed share."""

    class_names: list[str] | None
    sample: np.ndarray
    """A small batch, to try the model on."""
    classes: int

    def __init__(
        self, train_count: int, validation_count: int, recipe: Recipe, devices: Devices
    ) -> None:
        if recipe.batch_size % devices.replicas:
            _checks.reject(
                "batch_size", f"a multiple of the {devices.replicas} devices", recipe.batch_size
            )
        if train_count < devices.replicas:
            raise ValueError(
                f"Expected at least {devices.replicas} training images. Received: {train_count}"
            )
        self.batch_size = min(recipe.batch_size, train_count - train_count % devices.replicas)
        self.share = devices.share(self.batch_size)
        self.steps = train_count // self.batch_size
        self.validation_steps = -(-validation_count // self.batch_size)
        # Keras divides the loss by the batch size, filler included. This weight undoes that.
        self.weight = self.validation_steps * self.batch_size / max(validation_count, 1)
        self.counts = {"train": train_count, "validation": validation_count}

    def describe(self) -> dict[str, Any]:
        """Return what identifies the data."""
        raise NotImplementedError

    def training(self, first_step: int) -> Any:
        """Return endless batches, from `first_step` of the run on."""
        raise NotImplementedError

    def validation(self) -> Any:
        raise NotImplementedError


class DatasetFeed(Feed):
    def __init__(
        self,
        dataset: data.Dataset,
        recipe: Recipe,
        devices: Devices,
        seed: int,
        channels_first: bool,
    ) -> None:
        super().__init__(len(dataset.train), len(dataset.validation), recipe, devices)
        self.dataset, self.recipe, self.seed = dataset, recipe, seed
        self.axes = (0, 3, 1, 2) if channels_first else (0, 1, 2, 3)
        self.size = dataset.image_shape[:2]
        self.class_names, self.classes = dataset.class_names, len(dataset.class_names)
        first = data.plain_batch(dataset.train, np.zeros(SMALLEST_BATCH, int), self.size)
        self.sample = first.transpose(self.axes)

    def describe(self) -> dict[str, Any]:
        return self.counts | {
            "image_shape": self.dataset.image_shape,
            "class_names": self.class_names,
            "checksum": self.dataset.train.fingerprint() + self.dataset.validation.fingerprint(),
        }

    def training(self, first_step: int) -> Any:
        def read(index: int) -> tuple[np.ndarray, ...]:
            images, labels = data.training_batch(
                self.dataset.train,
                self.size,
                self.recipe.augmentation,
                self.batch_size,
                self.seed,
                first_step + index,
                self.share,
            )
            return images.transpose(self.axes), labels

        return _batches(read, None)

    def validation(self) -> Any:
        split = self.dataset.validation

        def read(index: int) -> tuple[np.ndarray, ...]:
            wanted = (index * self.batch_size + np.arange(self.batch_size))[self.share]
            indices = wanted % len(split)
            images = data.plain_batch(split, indices, self.size, self.recipe.validation_crop)
            weights = np.float32(self.weight) * (wanted < len(split))
            return images.transpose(self.axes), split.labels[indices].astype("int32"), weights

        return _batches(read, self.validation_steps)


class TensorFlowFeed(Feed):
    """A user's pipeline of (image, label), batched or not. It keeps its order and augmentation."""

    def __init__(self, pipelines: Sequence[Any], recipe: Recipe, devices: Devices) -> None:
        self.pipelines = [_examples(pipeline) for pipeline in pipelines]
        tallies = [_tally(pipeline) for pipeline in self.pipelines]
        super().__init__(tallies[0].total(), sum(t.total() for t in tallies[1:]), recipe, devices)
        labels = set[int]().union(*tallies)
        if min(labels) < 0:
            raise ValueError(f"Expected labels from 0 up. Received: {min(labels)}")
        self.class_names, self.classes = None, max(labels) + 1
        self.sample = np.stack([next(self.pipelines[0].as_numpy_iterator())[0]] * SMALLEST_BATCH)
        self.label_counts = [sorted(tally.items()) for tally in tallies]

    def describe(self) -> dict[str, Any]:
        shape = self.sample.shape[1:]
        return self.counts | {"image_shape": shape, "label_counts": self.label_counts}

    def training(self, first_step: int) -> Any:
        batches = self.pipelines[0].batch(self.batch_size, drop_remainder=True).repeat()
        # Skipping replays a seeded shuffle, where a fresh start would repeat its first epoch.
        return batches.skip(first_step).map(self._own_share, num_parallel_calls=2)

    def validation(self) -> Any:
        if not self.validation_steps:
            return None
        real = self.pipelines[1].map(lambda x, y: (x, y, self.weight))
        filler = self.pipelines[1].take(1).map(lambda x, y: (x, y, 0.0)).cache().repeat()
        batches = real.concatenate(filler).batch(self.batch_size, drop_remainder=True)
        return batches.take(self.validation_steps).map(self._own_share, num_parallel_calls=2)

    def _own_share(self, *batch: Any) -> tuple[Any, ...]:
        return tuple(part[self.share] for part in batch)


def make_feed(
    dataset: Any, recipe: Recipe, devices: Devices, seed: int, channels_first: bool
) -> Feed:
    pipelines = dataset if isinstance(dataset, list | tuple) else [dataset]
    if len(pipelines) in (1, 2) and all(
        hasattr(pipeline, "element_spec") for pipeline in pipelines
    ):
        return TensorFlowFeed(pipelines, recipe, devices)
    loaded = dataset if isinstance(dataset, data.Dataset) else data.load(dataset)
    return DatasetFeed(loaded, recipe, devices, seed, channels_first)


def _batches(read: Callable[[int], tuple[np.ndarray, ...]], count: int | None) -> Any:
    """Return `read(0)`, `read(1)` and so on, in the form that the backend takes fastest."""
    if keras.backend.backend() != "tensorflow":
        return _ReadAhead(read, count)
    import tensorflow as tf

    # Keras would wrap a PyDataset in `from_generator`, which sets the allocator of the whole
    # process to return memory at once. Every step then spends a third of its time in page faults.
    example = read(0)

    def batch(index: Any) -> tuple[Any, ...]:
        parts = tf.numpy_function(lambda i: read(int(i)), [index], [x.dtype for x in example])
        return tuple(tf.ensure_shape(part, x.shape) for part, x in zip(parts, example, strict=True))

    indices = tf.data.Dataset.range(count) if count else tf.data.Dataset.counter()
    # A parallel map reads ahead, without the warnings that `prefetch` logs while it waits.
    return indices.map(batch, num_parallel_calls=_READERS + 1)


class _ReadAhead(keras.utils.PyDataset):
    """Reads the next few batches on other threads while the model works on this one."""

    def __init__(self, read: Callable[[int], tuple[np.ndarray, ...]], count: int | None) -> None:
        super().__init__()
        self._read, self._count = read, count
        self._pool = ThreadPoolExecutor(_READERS)
        self._pending: dict[int, Future[tuple[np.ndarray, ...]]] = {}
        self._lock = threading.Lock()

    @property
    def num_batches(self) -> int | None:
        return self._count

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        wanted = range(index, index + _READERS + 1)[: self._count and self._count - index]
        with self._lock:
            self._pending = {
                i: self._pending.get(i) or self._pool.submit(self._read, i) for i in wanted
            }
            batch = self._pending.pop(index)
        return batch.result()


def _examples(pipeline: Any) -> Any:
    """Return a pipeline of single float images and integer labels."""
    import tensorflow as tf

    spec = pipeline.element_spec
    is_pair = isinstance(spec, tuple) and len(spec) == 2 and all(hasattr(s, "shape") for s in spec)
    if not is_pair or spec[0].shape.rank not in (3, 4):
        raise ValueError(f"Expected a tf.data.Dataset of (image, label) pairs. Received: {spec}")
    if pipeline.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("Expected a tf.data.Dataset of one epoch. This one repeats without end.")
    examples = pipeline.unbatch() if spec[0].shape.rank == 4 else pipeline
    is_one_hot = (examples.element_spec[1].shape.num_elements() or 1) > 1

    def convert(image: Any, label: Any) -> tuple[Any, Any]:
        label = tf.argmax(label) if is_one_hot else tf.reshape(label, ())
        return tf.cast(image, "float32"), tf.cast(label, "int32")

    return examples.map(convert)


def _tally(examples: Any) -> collections.Counter[int]:
    batches = examples.map(lambda _, label: label).batch(4096).as_numpy_iterator()
    return collections.Counter(label for batch in batches for label in batch.tolist())
