"""What `model.fit` reads: even batches, from a `data.Dataset` or from a user's `tf.data.Dataset`.

Every batch has the same size, so that it splits over devices and compiles once. The last
validation batch is filled with images of zero weight.
"""

import collections
from typing import Any

import numpy as np

from keras_ctx import _checks, data, tasks
from keras_ctx._backend import SMALLEST_BATCH
from keras_ctx.data.batches import framed
from keras_ctx.data.pipelines import Pipelines
from keras_ctx.recipes._devices import Devices
from keras_ctx.recipes._inputs import Inputs
from keras_ctx.recipes._read_ahead import batches
from keras_ctx.recipes._recipe import Recipe
from keras_ctx.surgery.card import Card


class Feed:
    """The sizes that both kinds of feed share."""

    task: tasks.Task
    labels: Any
    """Those of the training images."""
    sample: np.ndarray
    """A small batch, to try the model on."""
    card: Card
    """What a model trained on these batches must carry."""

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

    def is_random(self) -> bool:
        """Whether the same data has another description each time."""
        return False

    def training(self, first_step: int) -> Any:
        """Return endless batches, from `first_step` of the run on."""
        raise NotImplementedError

    def first_batches(self, count: int) -> Any:
        """Return some training batches, which are the same each time that they are read."""
        raise NotImplementedError

    def validation(self) -> Any:
        raise NotImplementedError


class DatasetFeed(Feed):
    def __init__(
        self, dataset: data.Dataset, recipe: Recipe, devices: Devices, seed: int, inputs: Inputs
    ) -> None:
        super().__init__(len(dataset.train), len(dataset.validation), recipe, devices)
        self.dataset, self.recipe, self.seed, self.inputs = dataset, recipe, seed, inputs
        self.task, self.labels = dataset.task, dataset.train.labels
        self.size = dataset.image_shape[:2]
        self.sample = inputs(
            data.plain_batch(dataset.train, np.zeros(SMALLEST_BATCH, int), self.size)
        )
        self.card = Card(
            self.task.name,
            dataset.class_names,
            image_size=self.size,
            channels=dataset.image_shape[2],
            input_range=inputs.range,
            crop=recipe.validation_crop,
            bit_depth=dataset.bit_depth,
        )

    def describe(self) -> dict[str, Any]:
        return self.counts | {
            "image_shape": self.dataset.image_shape,
            "class_names": self.dataset.class_names,
            "checksum": self.dataset.train.fingerprint() + self.dataset.validation.fingerprint(),
        }

    def training(self, first_step: int) -> Any:
        return batches(lambda index: self._training_batch(first_step + index), None)

    def first_batches(self, count: int) -> Any:
        return batches(self._training_batch, count)

    def validation(self) -> Any:
        split, crop = self.dataset.validation, self.recipe.validation_crop

        def read(index: int) -> tuple[np.ndarray, ...]:
            wanted = (index * self.batch_size + np.arange(self.batch_size))[self.share]
            indices = wanted % len(split)
            images, frames = framed(map(split.image, indices), self.size, crop, self.task)
            targets = self.task.targets(split.labels[indices], frames, self.size)
            return self.inputs(images), targets, np.float32(self.weight) * (wanted < len(split))

        return batches(read, self.validation_steps)

    def _training_batch(self, step: int) -> tuple[np.ndarray, ...]:
        split, augmentation = self.dataset.train, self.recipe.augmentation
        images, targets = data.training_batch(
            split, self.size, augmentation, self.batch_size, self.seed, step, self.share, self.task
        )
        return self.inputs(images), targets


class PipelineFeed(Feed):
    """A user's pipeline of (image, label), batched or not. It keeps its order and augmentation."""

    def __init__(
        self, pipelines: Pipelines, recipe: Recipe, devices: Devices, inputs: Inputs
    ) -> None:
        train, *validation = map(len, pipelines.labels)
        super().__init__(train, sum(validation), recipe, devices)
        self.pipelines, self.task, self.labels = pipelines, pipelines.task, pipelines.labels[0]
        self.sample = np.stack([pipelines.first] * SMALLEST_BATCH)
        self.card = Card(
            self.task.name,
            self.task.class_names,
            image_size=inputs.image_shape(self.sample.shape)[:2],
            channels=inputs.image_shape(self.sample.shape)[2],
            input_range=pipelines.input_range,
            crop=recipe.validation_crop,
        )

    def describe(self) -> dict[str, Any]:
        counts = (self.task.counts(labels).tolist() for labels in self.pipelines.labels)
        return self.counts | {
            "image_shape": self.sample.shape[1:],
            "class_names": self.card.class_names,
            "label_counts": [[pair for pair in enumerate(own) if pair[1]] for own in counts],
            "checksum": self.pipelines.checksum,
        }

    def is_random(self) -> bool:
        return self.pipelines.is_random()

    def training(self, first_step: int) -> Any:
        # Skipping replays a seeded shuffle, where a fresh start would repeat its first epoch.
        return self._shared(self._epoch().repeat().skip(first_step))

    def first_batches(self, count: int) -> Any:
        kept = self._epoch().take(count).cache()
        collections.deque(kept, maxlen=0)  # fill the cache now, at the same point of every run
        return self._shared(kept)

    def validation(self) -> Any:
        if not self.validation_steps:
            return None
        examples = self.pipelines.examples[1]
        real = examples.map(lambda x, y: (x, y, self.weight))
        filler = examples.take(1).map(lambda x, y: (x, y, 0.0)).cache().repeat()
        even = real.concatenate(filler).batch(self.batch_size, drop_remainder=True)
        return self._shared(even.take(self.validation_steps))

    def _epoch(self) -> Any:
        return self.pipelines.examples[0].batch(self.batch_size, drop_remainder=True)

    def _shared(self, even: Any) -> Any:
        return even.map(lambda *batch: tuple(x[self.share] for x in batch), num_parallel_calls=2)


def make_feed(
    source: data.Dataset | Pipelines, recipe: Recipe, devices: Devices, seed: int, inputs: Inputs
) -> Feed:
    if isinstance(source, Pipelines):
        return PipelineFeed(source, recipe, devices, inputs)
    return DatasetFeed(source, recipe, devices, seed, inputs)
