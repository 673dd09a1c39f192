"""What a model's graph says of its two ends: the pixels it takes, and the scores it gives."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import activations, layers, ops

from keras_ctx._backend import SMALLEST_BATCH
from keras_ctx.surgery import graph, probe
from keras_ctx.surgery.graph import Call

KINDS = ("logits", "softmax", "sigmoid", "log_softmax")

# Layers and operations, by the names of their classes.
_SQUASHING = {"Softmax": "softmax", "Sigmoid": "sigmoid", "LogSoftmax": "log_softmax"}
_KEEPING = [
    "Identity",
    "Metadata",
    "Reshape",
    "Flatten",
    "Squeeze",
    "ExpandDims",
    "Permute",
    "Transpose",
    "Cast",
    "Copy",
    "StopGradient",
    "Dropout",
    "ActivityRegularization",
    "Average",
    "Mean",
    "AveragePooling2D",
    "GlobalAveragePooling2D",
    "GlobalAveragePooling1D",
    "ResizeLike",
    "Resizing",
    "UpSampling2D",
]
_SELECTING = [
    "Concatenate",
    "GetItem",
    "Max",
    "Amax",
    "Maximum",
    "MaxPooling2D",
    "GlobalMaxPooling2D",
]
_UNBOUNDED = [
    "Add",
    "Subtract",
    "Multiply",
    "Divide",
    "TrueDivide",
    "Negative",
    "Sum",
    "Rescaling",
    "ReLU",
    "Relu",
    "LeakyReLU",
]
_PRODUCTS = ["Matmul", "Einsum", "Dot", "Tensordot", "Conv"]
_RECTIFIERS = ["relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu", "softplus"]
_LARGEST_PIXEL_SCALE = 1 / 16  # a model that shrinks its input this much takes 0-255


@dataclasses.dataclass
class Scores:
    """What a model gives, and the changes that would make it give logits."""

    kind: str | None = None
    """One of `KINDS`, or None where the graph cannot say."""
    changes: list[tuple[keras.Operation, str, Any]] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def as_logits(self) -> Iterator[None]:
        """Take the last softmax or sigmoid out of the model for a while."""
        with contextlib.ExitStack() as stack:
            for change in self.changes:
                stack.enter_context(graph.replaced(*change))
            yield

    def _read(self, call: Call, outer: Callable[[], str | None]) -> str | None:
        """`outer` gives the kind of the inputs of the graph that holds `call`."""
        operation, name = call.operation, _stock_name(call.operation)

        def before() -> str | None:
            return _common({self._read(parent, outer) for parent in call.parents})

        if isinstance(operation, layers.InputLayer):
            return outer()
        if graph.has_graph(operation) or name in _KEEPING:
            return before()
        if not graph.is_stock(operation):
            return self._read_inside(operation, call.arguments, before)
        if name in _SQUASHING:
            self.changes.append((operation, "call", _first_argument))
            return _SQUASHING[name]
        linear = (lambda: "logits") if graph.has_weights(call) or name in _PRODUCTS else before
        if callable(activation := getattr(operation, "activation", None)):
            kind = self._read_activation(activation, call.output, linear)
            if kind in _SQUASHING.values() and activation is not activations.linear:
                self.changes.append((operation, "activation", activations.linear))
            return kind
        if linear is not before:
            return linear()
        allowed = (
            ("logits", "sigmoid") if name in _SELECTING else ("logits",) * (name in _UNBOUNDED)
        )
        return kind if (kind := before()) in allowed else None

    def _read_activation(
        self, activation: Any, output: keras.KerasTensor, before: Callable[[], str | None]
    ) -> str | None:
        if activation is activations.linear:
            return before()
        if any(activation is getattr(activations, name) for name in _RECTIFIERS):
            return "logits" if before() == "logits" else None
        for kind in _SQUASHING.values():
            if activation is getattr(activations, kind):
                return kind
        return Scores()._read_inside(layers.Lambda(activation), ((output,), {}), before)

    def _read_inside(
        self, layer: keras.Layer, arguments: Any, before: Callable[[], str | None]
    ) -> str | None:
        args, kwargs = arguments
        inner = graph.expand(layer, *args, **kwargs)
        if inner is None:
            kind = _equal_function(layer, args)
            self.changes += [(layer, "call", _first_argument)] if kind else []
            return kind
        count = len(self.changes)
        kind = _common({self._read(call, before) for call in graph.trace(inner).outputs})
        if len(self.changes) > count:
            self.changes.append((layer, "call", functools.partial(_run_graph, inner)))
        return kind

    def _read_last_layer(self, model: keras.Model, input_shape: tuple[int, ...]) -> str | None:
        """Read a model whose `call` uses a backend's own functions, from the layer that ran last.

        It must return that layer's output itself, or exactly its softmax or sigmoid.
        """
        seen = []

        def tap(operation: keras.Operation, call: Any, *args: Any, **kwargs: Any) -> Any:
            seen.append((operation, call(*args, **kwargs)))
            return seen[-1][1]

        def logits(*args: Any, **kwargs: Any) -> Any:
            with graph.replaced(last, "call", functools.partial(tap, last, last.call)):
                type(model).call(model, *args, **kwargs)
            return seen.pop()[1]

        images = np.random.default_rng(0).uniform(0, 255, (SMALLEST_BATCH, *input_shape))
        with graph.untouched(model):
            result = probe.run(model, images.astype("float32"), tap)
        if not seen or not ops.is_tensor(seen[-1][1]) or not graph.is_stock(seen[-1][0]):
            return None
        last, output = seen[-1]
        call = Call(last, (0, 0), last.name, [], keras.KerasTensor(output.shape), ((), {}))
        kind = self._read(call, lambda: None)
        if result is output:
            return kind
        kind = _squash_between(output, result) if kind == "logits" else None
        self.changes = [(model, "call", logits)] if kind else []
        return kind


def scores(model: keras.Model, input_shape: tuple[int, ...] | None = None) -> Scores:
    """Read what `model` gives from its last operations. A subclassed one needs `input_shape`."""
    found = Scores()
    if graph.has_graph(model):
        outputs = graph.trace(model).outputs
        found.kind = _common({found._read(call, lambda: "logits") for call in outputs})
    elif input_shape is not None:
        arguments: Any = (keras.KerasTensor((None, *input_shape)),), {}
        found.kind = found._read_inside(model, arguments, lambda: "logits")
        if found.kind is None and model.built:
            found = Scores()
            found.kind = found._read_last_layer(model, input_shape)
    return found


def scales_pixels(model: keras.Model) -> bool:
    """Whether the model's first layers shrink pixels in 0-255 by themselves."""
    if not graph.has_graph(model):
        return False
    for call in graph.trace(model).calls:
        operation, name, args = call.operation, _stock_name(call.operation), call.arguments[0]
        factor: Any = 1.0
        if name == "Rescaling":
            factor = operation.scale
        elif name == "Normalization":
            factor = ops.convert_to_numpy(ops.rsqrt(ops.cast(operation.variance, "float32") + 1e-9))
        elif name in ("Divide", "TrueDivide", "Multiply") and isinstance(args[-1], int | float):
            factor = args[-1] if name == "Multiply" else 1 / args[-1]
        elif getattr(operation, "weights", None) and not graph.has_graph(operation):
            return False
        if np.max(np.abs(factor)) <= _LARGEST_PIXEL_SCALE:
            return True
    return False


def _stock_name(operation: keras.Operation) -> str | None:
    """Return the name of the class that defines a stock operation."""
    if not graph.is_stock(operation):
        return None
    kinds = type(operation).__mro__
    return next(k.__name__ for k in kinds if k.__module__.startswith(("keras.", "keras_ctx.")))


def _common(kinds: set[str | None]) -> str | None:
    return kinds.pop() if len(kinds) == 1 else None


def _first_argument(*args: Any, **kwargs: Any) -> Any:
    return next(iter((*args, *kwargs.values())))


def _run_graph(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    tensors = [x for x in keras.tree.flatten((args, kwargs)) if ops.is_tensor(x)]
    return model(tensors if len(tensors) > 1 else tensors[0], training=False)


def _equal_function(layer: keras.Layer, args: Any) -> str | None:
    """Name a layer with no weights that is the softmax or sigmoid function in a backend's words."""
    shape: Any = getattr(args[0], "shape", ()) if len(args) == 1 else ()
    if layer.weights or len(shape) != 2 or not shape[1]:
        return None
    z = ops.convert_to_tensor(np.random.default_rng(0).normal(0, 3, (8, shape[1])), "float32")
    with graph.untouched(layer):
        return _squash_between(z, layer.call(z))


def _squash_between(z: Any, result: Any) -> str | None:
    y = ops.convert_to_numpy(result) if ops.is_tensor(result) else np.zeros(0)
    for kind in _SQUASHING.values():
        expected = ops.convert_to_numpy(getattr(ops, kind)(z))
        if y.shape == expected.shape and np.allclose(y, expected, atol=1e-5):
            return kind
    return None
