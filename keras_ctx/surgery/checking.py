"""Making sure that a layer's copy is the layer: in its attributes, and in what it computes."""

import functools
import inspect
import numbers
import types
from collections.abc import Collection, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_ctx._backend import SMALLEST_BATCH
from keras_ctx.layers import Block
from keras_ctx.surgery import graph

_UNKNOWN_SIDE = 64
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-4, 4e-2


def lost_attributes(
    old: keras.Layer, new: keras.Layer, skip: Collection[str] = ()
) -> dict[str, Any]:
    """Return the plain attributes of `old`, such as numbers and arrays, that differ in `new`."""
    hides_private, theirs = type(old).__module__.startswith("keras."), vars(new)
    names = vars(old).keys() - bookkeeping() - set(skip)
    own = {name: vars(old)[name] for name in names if not (hides_private and name.startswith("_"))}
    return {
        name: value
        for name, value in own.items()
        if name not in theirs or value is not theirs[name]
        if _is_plain(value) and not (name in theirs and _is_equal(value, theirs[name]))
    }


def lost_arguments(old: keras.Layer, lost: Mapping[str, Any]) -> list[str]:
    """Return those of the lost attributes that the layer's constructor takes."""
    return [n for n in lost if n.lstrip("_") in inspect.signature(type(old).__init__).parameters]


def is_custom(layer: keras.Operation) -> bool:
    """Whether a layer runs any code that Keras's tests and ours do not cover."""
    parts = graph.all_layers(layer) if isinstance(layer, keras.Layer) else []
    return not graph.has_graph(layer) and not all(map(graph.is_stock, parts))


class Trials:
    """Runs a model's custom layers, and their copies, on random inputs of the right shapes.

    Each layer is run by itself, so the cost is a small part of one call of the model. That also
    sees what a closed gate or a saturated softmax would hide. No state changes.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._expected: dict[int, Any] = {}

    @functools.cached_property
    def calls(self) -> dict[int, graph.Call]:
        return {id(c.operation): c for c in graph.trace_at(self._model, _UNKNOWN_SIDE).calls}

    def agree(self, old: keras.Layer, new: keras.Layer) -> bool:
        """Whether both give the same outputs. A layer that is random in inference passes."""
        if id(old) not in self._expected:
            try:
                first, second = self._run(old, old), self._run(old, old)
                self._expected[id(old)] = first if _are_close(first, second, _TOLERANCE) else None
            except Exception:  # it needs particular values, so only its attributes can be checked
                self._expected[id(old)] = None
        expected, is_half = self._expected[id(old)], "16" in old.compute_dtype + new.compute_dtype
        tolerance = _TOLERANCE_IN_16_BITS if is_half else _TOLERANCE
        return expected is None or _are_close(expected, self._run(old, new), tolerance)

    def _run(self, old: keras.Layer, layer: keras.Layer) -> list[np.ndarray]:
        random = np.random.default_rng(0)

        def draw(symbol: Any) -> Any:
            if not isinstance(symbol, keras.KerasTensor):
                return symbol
            shape = [size or SMALLEST_BATCH for size in symbol.shape]
            values: Any = random.standard_normal(shape, "float32")
            if "float" not in symbol.dtype:
                values = values > 0
            elif shape:  # one sample looks like features, and one like pixels
                values[-1:] = np.minimum(100 * np.abs(values[-1:]), 255).round()
            return ops.cast(ops.convert_to_tensor(values), symbol.dtype)

        args, kwargs = keras.tree.map_structure(draw, self.calls[id(old)].arguments)
        with graph.untouched(layer):
            if isinstance(layer, Block):
                layer.identity_start = False  # which opens the gate, until this block ends
            outputs = layer(*args, **kwargs | {"training": False})
        tensors = filter(ops.is_tensor, keras.tree.flatten(outputs))
        return [np.atleast_1d(ops.convert_to_numpy(ops.cast(y, "float32"))) for y in tensors]


def _are_close(expected: list[np.ndarray], actual: list[np.ndarray], tolerance: float) -> bool:
    if [y.shape for y in expected] != [y.shape for y in actual]:
        return False
    for outputs in zip(expected, actual, strict=True):
        for wanted, found in zip(*outputs, strict=True):
            finite = np.isfinite(wanted)
            error = np.linalg.norm(np.float64(wanted[finite]) - found[finite])
            if not error <= tolerance * np.linalg.norm(np.float64(wanted[finite])):
                return False
    return True


@functools.cache
def bookkeeping() -> frozenset[str]:
    """Return the names of the attributes that Keras itself keeps on layers and models."""
    x = keras.Input((1,), name="x")
    model = keras.Model(x, keras.layers.Identity(name="y")(x), name="z")
    return frozenset({"call", "get_config"}.union(*map(vars, (model, model.layers[1]))))


def _is_plain(value: Any) -> bool:
    if value is None or isinstance(value, str | numbers.Number):
        return True
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, types.FunctionType):
        return value.__closure__ is None  # a closure may hold the old layer
    if not hasattr(value, "shape"):
        return False
    is_array = isinstance(value, np.ndarray | np.generic) or ops.is_tensor(value)
    is_weight = isinstance(value, keras.Variable) or hasattr(value, "assign")
    is_learned = is_weight or getattr(value, "requires_grad", False)
    return is_array and not is_learned


def _is_equal(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return (
            isinstance(b, dict) and a.keys() == b.keys() and all(_is_equal(a[k], b[k]) for k in a)
        )
    if isinstance(a, list | tuple):
        return isinstance(b, list | tuple) and len(a) == len(b) and all(map(_is_equal, a, b))
    if hasattr(a, "shape") and not isinstance(a, np.generic):
        is_array = isinstance(b, np.ndarray | list) or ops.is_tensor(b)
        return is_array and np.array_equal(ops.convert_to_numpy(a), ops.convert_to_numpy(b))
    return not getattr(b, "shape", ()) and bool(a == b)
