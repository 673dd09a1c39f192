"""The inputs that an export is calibrated and checked on."""

import os
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_ctx import _checks, tasks
from keras_ctx.recipes.inference import Runner
from keras_ctx.surgery import graph

Arrays = list[np.ndarray]
"""One for each of the model's inputs, in the order of `keras.tree.flatten`."""

_MOST_IMAGES, _MOST_PIXELS = 512, 512 * 224 * 224
_FEWEST_TO_SPLIT, _BATCH, _UNKNOWN_SIDE = 64, 8, 64


def signature(model: keras.Model, images: Any) -> Any:
    """Return the `InputSpec` of each input, in the model's own structure."""
    if graph.has_graph(model):
        return keras.tree.map_structure(
            lambda x: keras.InputSpec(x.dtype, x.shape, name=x.name), graph.inputs_of(model)
        )
    if not _are_arrays(images):
        _checks.reject("images", "arrays for a subclassed or unbuilt model", images)
    specs = [
        keras.InputSpec("float32", (None, *x.shape[1:]), name=f"input_{index}")
        for index, x in enumerate(keras.tree.flatten(images))
    ]
    return keras.tree.pack_sequence_as(images, specs)


def gather(
    images: Any, specs: Sequence[Any], runner: Runner | None, task: tasks.Task | None
) -> Arrays:
    """Return a seeded sample of `images`, or random inputs if there are none."""
    if images is None:
        random = np.random.default_rng(0)
        shapes = [(x.shape[0] or 3, *(n or _UNKNOWN_SIDE for n in x.shape[1:])) for x in specs]
        arrays = [random.uniform(0, 255 if len(shape) > 3 else 1, shape) for shape in shapes]
    elif _are_arrays(images):
        arrays = [keras.ops.convert_to_numpy(x) for x in keras.tree.flatten(images)]
        _require_fit(arrays, specs)
        arrays = [x[_sample(len(arrays[0]), arrays[0].shape[1:-1])] for x in arrays]
    elif runner and runner.size:
        size = runner.size
        arrays = [
            runner.read(
                images, task or tasks.Classification([]), lambda count: _sample(count, size)
            )
        ]
    else:
        _checks.reject("images", "arrays, as the model does not take images of one size", images)
    return [array.astype(x.dtype) for array, x in zip(arrays, specs, strict=True)]


def halves(arrays: Arrays) -> tuple[Arrays, Arrays]:
    """Return the inputs to calibrate on, and those to judge on. A few serve for both."""
    half = len(arrays[0]) // 2
    if len(arrays[0]) < _FEWEST_TO_SPLIT:
        return arrays, arrays
    return [x[:half] for x in arrays], [x[half:] for x in arrays]


def batches(arrays: Arrays, fixed_size: int | None) -> list[Arrays]:
    """Cut the inputs into batches. If the model fixes their size, the last is filled up."""
    count, size = len(arrays[0]), fixed_size or _BATCH
    rows = np.resize(np.arange(count), -(-count // size) * size)
    parts = np.split(rows if fixed_size else rows[:count], range(size, count, size))
    return [[x[part] for x in arrays] for part in parts]


def _are_arrays(images: Any) -> bool:
    leaves = [] if isinstance(images, str | os.PathLike) else keras.tree.flatten(images)
    return bool(leaves) and all(len(getattr(x, "shape", ())) for x in leaves)


def _require_fit(arrays: Arrays, specs: Sequence[Any]) -> None:
    fits = len(arrays) == len(specs) and all(
        len(x)
        and x.ndim == len(spec.shape)
        and all(n in (None, own) for n, own in zip(spec.shape[1:], x.shape[1:], strict=True))
        for x, spec in zip(arrays, specs, strict=True)
    )
    if not fits:
        raise ValueError(
            f"Expected `images` to be a batch of the model's inputs, {[x.shape for x in specs]}. "
            f"Received shapes {[x.shape for x in arrays]}."
        )


def _sample(count: int, size: Sequence[int]) -> np.ndarray:
    most = np.clip(_MOST_PIXELS // int(np.prod(size)), _FEWEST_TO_SPLIT, _MOST_IMAGES)
    return np.random.default_rng(0).permutation(count)[:most]
