"""The few facts about the running backend that `keras.ops` does not give."""

import functools
from typing import Any

import keras

SMALLEST_BATCH = 2
"""For the package's own trial calls: on one image, oneDNN can convolve 100 times more slowly."""


@functools.cache
def on_accelerator() -> bool:
    """Whether the backend computes on a GPU or TPU."""
    if keras.backend.backend() == "torch":
        import torch

        return bool(torch.cuda.is_available() or torch.backends.mps.is_available())
    return not all(name.startswith("cpu") for name in keras.distribution.list_devices())


def drops_untaken_branches() -> bool:
    """Whether a tracer is recording that keeps only the side of `ops.cond` that it runs."""
    if keras.backend.backend() != "torch":
        return False
    import torch

    return bool(torch.jit.is_tracing() or torch.compiler.is_exporting())


def predict_once(model: keras.Model, inputs: Any) -> list[Any]:
    """Return each output as an array. TensorFlow runs eagerly, which costs less than a trace."""
    is_eager = keras.backend.backend() == "tensorflow"
    outputs = model(inputs, training=False) if is_eager else model.predict_on_batch(inputs)
    return list(map(keras.ops.convert_to_numpy, keras.tree.flatten(outputs)))
