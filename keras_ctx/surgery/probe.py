"""Looking inside any Keras model while it runs: nested, reloaded or subclassed."""

import collections
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_ctx import _backend, _checks
from keras_ctx._ops.tensors import Tensor
from keras_ctx.surgery import graph, sites

Tap = Callable[..., Any]
"""Called as `tap(operation, call, *args, **kwargs)` in place of each `call(*args, **kwargs)`."""

_BATCH_VALUES, _BATCH_SIZES = 400_000, (16, 128)


def operations(model: keras.Model) -> dict[keras.Operation, str]:
    """Return each layer and operation inside `model` with its name, or its path if names repeat."""
    paths = _paths(model)
    counts = collections.Counter(operation.name for operation in paths)
    return {op: op.name if counts[op.name] == 1 else path for op, path in paths.items()}


def find(model: keras.Model, name: str) -> keras.Operation:
    """Return the operation by the name that `operations` gives it, or as a site is named."""
    paths = _paths(model)
    return sites.lookup(paths.items(), f"/{name}" if name in paths.values() else name)


def run(model: keras.Model, inputs: Any, tap: Tap) -> Any:
    """Call `model` in inference mode, with `tap` around every layer inside it."""
    with contextlib.ExitStack() as stack:
        for operation in _paths(model):
            call = functools.partial(tap, operation, operation.call)
            stack.enter_context(
                graph.replaced(operation, "call", functools.wraps(operation.call)(call))
            )
        return model(inputs, training=False)


def shapes(model: keras.Model, inputs: Any) -> list[tuple[keras.Operation, Any, Any]]:
    """Return each call as (operation, shape of its first input, shape of its output), in order."""
    calls: list[Any] = []

    def tap(operation: keras.Operation, call: Any, *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        pair = first_tensor((args, kwargs)), output
        calls.append((operation, *(tuple(getattr(tensor, "shape", ())) for tensor in pair)))
        return output

    _backend.run_for_shapes(lambda x: run(model, x, tap), inputs)
    return calls


def in_batches(
    model: keras.Model, measure: Callable[[Any], Any], inputs: Any, batch_size: int | None
) -> Any:
    """Apply a function of tensors to `inputs` a batch at a time, and join the results as arrays."""
    arrays = keras.tree.flatten(inputs)
    if batch_size is None:  # on few small images, calling the layers costs more than running them
        batch_size = np.clip(_BATCH_VALUES // sum(x[0].size for x in arrays), *_BATCH_SIZES)
    size = _checks.integer("batch_size", batch_size)

    class Probe(keras.Model):
        def call(self, batch: Any) -> Any:
            return measure(batch)

    probe = Probe(dtype="float32")
    probe.model, probe.built = model, True  # so that JAX takes the weights as arguments
    is_jax = keras.backend.backend() == "jax"  # elsewhere tracing costs more than it saves
    probe.run_eagerly, probe.jit_compile = not is_jax, is_jax
    results = [
        probe.predict_on_batch(rows(inputs, slice(start, start + size)))
        for start in range(0, len(arrays[0]), size)
    ]
    return keras.tree.map_structure(lambda *parts: np.concatenate(parts), *results)


def rows(inputs: Any, part: slice) -> Any:
    return keras.tree.map_structure(lambda x: x[part], inputs)


def as_batch(images: Any) -> Any:
    """Return the model's inputs as arrays, having checked that they hold a batch."""
    is_list_of_images = isinstance(images, list) and all(np.ndim(image) == 3 for image in images)
    arrays = (
        np.array(images)
        if is_list_of_images
        else keras.tree.map_structure(ops.convert_to_numpy, images)
    )
    found = [array.shape for array in keras.tree.flatten(arrays)]
    if not any(len(shape) >= 4 and shape[0] for shape in found):
        raise ValueError(
            f"Expected `images` to be a batch, (count, height, width, channels). Received: {found}"
        )
    return keras.tree.map_structure(lambda x: x.astype("float32") if x.ndim >= 4 else x, arrays)


def first_tensor(arguments: Any) -> Tensor:
    return next((x for x in keras.tree.flatten(arguments) if ops.is_tensor(x)), None)


def channels_last(x: Tensor, data_format: str) -> Tensor:
    """Return maps as float32 (..., H, W, C)."""
    return ops.cast(x if data_format == "channels_last" else ops.moveaxis(x, -3, -1), "float32")


def _paths(model: keras.Model) -> dict[keras.Operation, str]:
    paths: dict[keras.Operation, str] = {}

    def collect(holder: keras.Layer, prefix: str) -> None:
        for part in graph.parts_of(holder):
            if part not in paths and not isinstance(part, keras.layers.InputLayer):
                paths[part] = prefix + part.name
                if isinstance(part, keras.Layer):
                    collect(part, f"{paths[part]}/")

    collect(model, "")
    return paths
