"""Running a trained model on images, as it was trained to see them."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ctx import _checks, _display, applications, data, tasks
from keras_ctx._backend import SMALLEST_BATCH
from keras_ctx.data.batches import framed
from keras_ctx.data.dataset import Request
from keras_ctx.data.loading import as_loaded, is_dense_folder, read
from keras_ctx.data.reading import read_framed
from keras_ctx.recipes import _forward, _inputs
from keras_ctx.recipes._inputs import ModelLike, opened
from keras_ctx.recipes._read_ahead import ReadAhead
from keras_ctx.surgery import graph, subclasses
from keras_ctx.surgery.card import Card

_BATCH_PIXELS, _LARGEST_BATCH = 32 * 224 * 224, 128

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Reader = Callable[[np.ndarray], tuple[np.ndarray, list[tasks.Frame]]]
Batches = Iterator[tuple[np.ndarray, Any, list[tasks.Frame]]]
"""The indices of some images, the model's outputs for them, and their frames."""


class Runner:
    """A model, with all that its card and its graph say about using it."""

    def __init__(
        self,
        model: ModelLike,
        image_size: Any = None,
        input_range: Any = None,
        bit_depth: int | None = None,
        precision: str | None = None,
    ) -> None:
        self.is_exact = bool(_checks.choice("precision", precision, (None, "float32")))
        self.model = subclasses.with_preprocessor(opened(model))
        card = Card.of(self.model)
        self.card = dataclasses.replace(card, bit_depth=bit_depth or card.bit_depth)
        self.known_range = _inputs.known_range(self.model, input_range)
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

    def task(self, kind: str | None = None, outputs: str | None = None) -> tasks.Task:
        """Return the task as the model does it."""
        if self.size is None:
            _checks.reject("image_size", "given, because the model takes any size", None)
        sample = self.inputs(np.zeros((SMALLEST_BATCH, *self.size, self.channels), "float32"))
        shapes = _inputs.output_shapes(self.model, sample)
        build = tasks.named(kind or self.card.task or tasks.implied(self.model, sample, shapes))
        count = build.class_count(self.model, shapes)
        names = self.card.class_names or applications.default_names(count)
        return build(list(names)).for_model(self.model, sample, shapes, outputs)

    def answers(self, files: Sequence[str], task: tasks.Task, top: int) -> Iterator[Any]:
        """Yield what `predict` gives for each file."""
        for _, outputs, frames in self._run(len(files), self._file_reader(files, task), task):
            yield from task.decode(outputs, frames, top)

    def on_split(self, split: data.Split, task: tasks.Task) -> Batches:
        return self._run(len(split), self._split_reader(split, task), task)

    def read(
        self, source: Any, task: tasks.Task, choose: Callable[[int], np.ndarray]
    ) -> np.ndarray:
        """Return some images as the model's inputs. `choose` picks their rows from their count.

        `source` is image files, a folder of them, a `data.Dataset` or a source for one.
        """
        is_path = isinstance(source, str | os.PathLike)
        is_folder = is_path and Path(source).is_dir()
        # A data set's folder may hold masks, which are no photos.
        if isinstance(source, list) or (is_folder and not is_dense_folder(Path(source))):
            files = listed(source)
            return self.inputs(self._file_reader(files, task)(choose(len(files)))[0])
        request = Request(self.size, self.card.task, self.card.bit_depth)
        loaded = as_loaded(source) if isinstance(source, data.Dataset) else read(source, request)
        split = next(iter(loaded.splits.values()))
        return self.inputs(self._split_reader(split, task)(choose(len(split)))[0])

    def _file_reader(self, files: Sequence[str], task: tasks.Task) -> Reader:
        options = self.channels, self.card.crop, self.card.interpolation, self.card.bit_depth
        return lambda rows: read_framed([files[i] for i in rows], self.size, task, *options)

    def _split_reader(self, split: data.Split, task: tasks.Task) -> Reader:
        is_as_stored = (
            self.card.interpolation == "bilinear" and self.channels == split.image(0).shape[2]
        )
        if split.paths is not None and not is_as_stored:
            return self._file_reader([str(split.file(i)) for i in range(len(split))], task)
        return lambda rows: framed(map(split.image, rows), self.size, self.card.crop, task)

    def _run(self, count: int, read: Reader, task: tasks.Task) -> Batches:
        most = np.clip(_BATCH_PIXELS // np.prod(self.size), SMALLEST_BATCH, _LARGEST_BATCH)
        parts = np.array_split(np.arange(count), -(-count // most))
        batches = ReadAhead(lambda index: read(parts[index]), len(parts))
        forward = _forward.choose(self.model, task, count, math.prod(self.size), self.is_exact)
        with _display.progress("Predicting", count) as bar:
            for index, rows in enumerate(parts):
                images, frames = batches[index]
                # Every batch has one size, so that the model compiles once.
                images = np.resize(images, (max(len(parts[0]), SMALLEST_BATCH), *images.shape[1:]))
                outputs = forward(self.inputs(images))
                bar.update(len(rows))
                own = keras.tree.map_structure(functools.partial(_first, len(rows)), outputs)
                yield rows, own, frames


def listed(paths: Paths) -> list[str]:
    """Return the files, with each folder's images in its place."""
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    files = [
        f for p in given for f in (data.image_files(p) if Path(p).is_dir() else [os.fspath(p)])
    ]
    if not files:
        raise FileNotFoundError(f"There are no images in {list(map(str, given))}.")
    return files


def _first(count: int, output: np.ndarray) -> np.ndarray:
    output = output[:count]
    if output.dtype.kind in "iub":
        return output
    values = np.asarray(output, "float32")
    if np.isnan(values).any():
        raise FloatingPointError("The model gives NaN. Its weights may have diverged.")
    return values
