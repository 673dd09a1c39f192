"""Running a trained model on images, as it was trained to see them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_ctx import _checks, applications, data, tasks
from keras_ctx._backend import SMALLEST_BATCH
from keras_ctx._fast_layers import CALLS
from keras_ctx.data.batches import framed
from keras_ctx.data.reading import read_framed
from keras_ctx.recipes import _inputs
from keras_ctx.recipes._read_ahead import ReadAhead
from keras_ctx.surgery import graph, subclasses
from keras_ctx.surgery.card import Card

_BATCH_PIXELS, _LARGEST_BATCH = 32 * 224 * 224, 128

Batches = Iterator[tuple[np.ndarray, Any, list[tasks.Frame]]]
"""The indices of some images, the model's outputs for them, and their frames."""


class Runner:
    """A model, with all that its card and its graph say about using it."""

    def __init__(
        self, model: _inputs.ModelLike, image_size: Any, input_range: Any, bit_depth: int | None
    ) -> None:
        self.model = subclasses.with_preprocessor(_inputs.opened(model))
        card = Card.of(self.model)
        self.card = dataclasses.replace(card, bit_depth=bit_depth or card.bit_depth)
        self.inputs = _inputs.Inputs.of(self.model, input_range)
        shapes = [x.shape for x in self.model.inputs] if graph.has_graph(self.model) else []
        if len(shapes) > 1 or any(len(shape) != 4 for shape in shapes):
            raise ValueError(f"Expected a model that takes one batch of images. Received: {shapes}")
        *sides, channels = (
            self.inputs.image_shape(shapes[0]) if shapes else (None, None, card.channels)
        )
        self.channels = channels or 3
        self.size: Any = card.image_size if None in sides else tuple(sides)
        if image_size is not None:
            self.size = _checks.size("image_size", image_size)

    def task(self, kind: str | None, outputs: str | None) -> tasks.Task:
        """Return the task as the model does it."""
        if self.size is None:
            _checks.reject("image_size", "given, because the model takes any size", None)
        sample = self.inputs(np.zeros((SMALLEST_BATCH, *self.size, self.channels), "float32"))
        shapes = _inputs.output_shapes(self.model, sample)
        build = tasks.named(kind or self.card.task or tasks.implied(self.model, sample, shapes))
        count = build.class_count(self.model, shapes)
        names = self.card.class_names or applications.default_names(count)
        return build(list(names)).for_model(self.model, sample, shapes, outputs)

    def on_files(self, files: Sequence[str], task: tasks.Task) -> Batches:
        options = self.channels, self.card.crop, self.card.interpolation, self.card.bit_depth
        return self._run(
            len(files),
            lambda rows: read_framed([files[i] for i in rows], self.size, task, *options),
        )

    def on_split(self, split: data.Split, task: tasks.Task) -> Batches:
        is_as_stored = (
            self.card.interpolation == "bilinear" and self.channels == split.image(0).shape[2]
        )
        if split.paths is not None and not is_as_stored:
            return self.on_files([str(split.file(i)) for i in range(len(split))], task)
        return self._run(
            len(split), lambda rows: framed(map(split.image, rows), self.size, self.card.crop, task)
        )

    def _run(self, count: int, read: Callable[[np.ndarray], tuple[Any, ...]]) -> Batches:
        most = np.clip(_BATCH_PIXELS // np.prod(self.size), SMALLEST_BATCH, _LARGEST_BATCH)
        parts = np.array_split(np.arange(count), -(-count // most))
        batches = ReadAhead(lambda index: read(parts[index]), len(parts))
        for index, rows in enumerate(parts):
            images, frames = batches[index]
            # Every batch has one size, so that the model compiles once.
            images = np.resize(images, (max(len(parts[0]), SMALLEST_BATCH), *images.shape[1:]))
            with fast_layers(self.model):
                outputs = self.model.predict_on_batch(self.inputs(images))
            yield (
                rows,
                keras.tree.map_structure(functools.partial(_first, len(rows)), outputs),
                frames,
            )


@contextlib.contextmanager
def fast_layers(model: keras.Model) -> Iterator[None]:
    """Let a model's stock layers take the faster forms for a while, with no copy of the model."""
    with contextlib.ExitStack() as stack:
        for layer in graph.all_layers(model):
            if type(layer) in CALLS and graph.is_stock(layer):
                call = functools.partial(CALLS[type(layer)], layer)
                stack.enter_context(graph.replaced(layer, "call", call))
        yield


def _first(count: int, output: np.ndarray) -> np.ndarray:
    output = output[:count]
    if output.dtype.kind in "iub":
        return output
    values = np.asarray(output, "float32")
    if np.isnan(values).any():
        raise FloatingPointError("The model gives NaN. Its weights may have diverged.")
    return values
