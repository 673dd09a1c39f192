"""Which of a model's layers are trained, and which are still a random draw.

Biases, gates and batch norm start at constants, so any other value shows training. So does a
kernel whose size its initializer could not have given.
"""

import math
import zlib
from collections.abc import Iterator

import keras
import numpy as np
from keras import initializers

from keras_ctx.layers import Block
from keras_ctx.surgery import graph

_CONSTANT = (initializers.Zeros, initializers.Ones, initializers.Constant)
_FEWEST_TO_JUDGE = 64
_DEVIATIONS = 8


def is_pretrained(model: keras.Model) -> bool:
    """Whether any layer before the model's last is trained."""
    return any(_is_trained(layer) for layer in list(_units(model))[:-1])


def checksum(model: keras.Model) -> str | None:
    """Return a checksum of the trained layers, which another draw of the others leaves the same.

    It is None if no layer is trained.
    """
    total, norm_is_trained = None, False
    for layer in reversed(list(_units(model))):
        # A kernel with no bias leaves no mark of its own. The batch norm after it does.
        has_no_mark = getattr(layer, "use_bias", None) is False
        is_trained = (has_no_mark and norm_is_trained) or _is_trained(layer)
        if not has_no_mark:
            norm_is_trained = is_trained and hasattr(layer, "gamma")
        for weight in layer.weights if is_trained else ():
            total = zlib.crc32(_array(weight).tobytes(), total or 0)
    return None if total is None else f"{total:08x}"


def _units(layer: keras.Layer) -> Iterator[keras.Layer]:
    """Yield the blocks and the innermost layers that have weights, in the order they were added."""
    parts = [] if isinstance(layer, Block) else graph.all_layers(layer, recursive=False)[1:]
    if layer.weights and not any(part.weights for part in parts):
        yield layer
    for part in parts:
        yield from _units(part)


def _is_trained(layer: keras.Layer) -> bool:
    if isinstance(layer, Block):
        marks = [w for w in layer.weights if w.name.endswith(("gate", "bias", "beta"))]
        return any(
            _array(w).any() for w in ([layer.identity_gate] if layer.identity_start else marks)
        )
    return any(_has_moved(layer, weight) for weight in reversed(layer.weights))


def _has_moved(layer: keras.Layer, weight: keras.Variable) -> bool:
    initializer = getattr(layer, f"{weight.name}_initializer", None)
    if isinstance(initializer, _CONSTANT):
        start = getattr(initializer, "value", isinstance(initializer, initializers.Ones))
        return not np.allclose(_array(weight), start, rtol=1e-6, atol=0)
    is_plain = isinstance(layer, keras.layers.Dense | keras.layers.Conv2D)
    expected = _deviation(initializer, tuple(weight.shape)) if is_plain else None
    count = math.prod(weight.shape)
    if expected is None or count < _FEWEST_TO_JUDGE:
        return False
    size = math.sqrt(np.mean(np.square(_array(weight)), dtype="float64"))
    # Backends draw a little differently, so the margin never falls under a twentieth.
    return abs(size / expected - 1) > max(0.05, _DEVIATIONS / math.sqrt(2 * count))


def _deviation(initializer: object, shape: tuple[int, ...]) -> float | None:
    """Return the standard deviation of a Glorot, He or LeCun draw."""
    if not isinstance(initializer, initializers.VarianceScaling) or len(shape) < 2:
        return None
    fan_in, fan_out = (math.prod(shape[:-2]) * size for size in shape[-2:])
    fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
    return math.sqrt(initializer.scale / fans[initializer.mode])


def _array(weight: keras.Variable) -> np.ndarray:
    return np.asarray(keras.ops.convert_to_numpy(weight), "float32")
