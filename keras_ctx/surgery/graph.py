"""Reading the graph of a Functional or Sequential model, nested models included."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import keras

from keras_ctx._keras_private import (
    all_layers,
    function_of,
    inputs_of,
    nodes_of,
    outputs_of,
    source_of,
)

Place = tuple[int, int]
"""An operation within one model, as the `id` of each. Both can be shared elsewhere."""


@dataclasses.dataclass(eq=False)
class Call:
    """One call of a layer or operation, seen from the outermost model."""

    operation: keras.Operation
    place: Place
    path: str  # the names of the nested models around it, then its own, joined by "/"
    parents: list["Call"] = dataclasses.field(repr=False)
    output: Any
    arguments: tuple[tuple[Any, ...], dict[str, Any]] = dataclasses.field(repr=False)

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape of the output, or () if there are several."""
        return tuple(getattr(self.output, "shape", ()))


class Trace(NamedTuple):
    calls: list[Call]
    """Every call in the order it runs, nested ones included."""
    outputs: list[Call]


def has_graph(layer: keras.Operation) -> bool:
    """Whether `layer` is a built model that does nothing but run its layers' graph."""
    if not isinstance(layer, keras.Model) or not isinstance(function_of(layer), keras.Function):
        return False
    methods = type(layer).call, type(layer).train_step
    return all(str(method.__module__).startswith("keras.") for method in methods)


def is_stock(operation: keras.Operation) -> bool:
    """Whether Keras or this package wrote what `operation` computes, so that its kind is known."""
    if "call" in vars(operation) or isinstance(operation, keras.layers.Lambda):
        return False
    names = ("call", "transform", "gated_transform", "convolution_op")
    methods = filter(None, (getattr(type(operation), name, None) for name in names))
    return all(str(method.__module__).startswith(("keras.", "keras_ctx.")) for method in methods)


def require_graph(model: Any) -> None:
    if isinstance(model, keras.Sequential) and not model.built:
        raise ValueError(
            f"Expected a built model. Received the Sequential model {model.name!r} with no input "
            "shape: start it with `keras.Input(shape)`."
        )
    if not has_graph(model):
        kind = "the subclassed model" if isinstance(model, keras.Model) else "an object of type"
        raise ValueError(
            "Expected a Functional or Sequential model, whose graph can be read. "
            f"Received {kind} {type(model).__name__}."
        )


def source_inputs(tensor: keras.KerasTensor) -> Any:
    """Return the `keras.Input`, or the list of them, that `tensor` is computed from."""
    inputs = keras.utils.get_source_inputs(tensor)
    return inputs[0] if len(inputs) == 1 else inputs


def parts_of(layer: keras.Layer) -> list[keras.Operation]:
    """Return the layers and operations directly inside `layer`."""
    if has_graph(layer):
        return list(function_of(layer).operations)
    return all_layers(layer, recursive=False)[1:]


def data_format(*layers: keras.Operation) -> str:
    """Return the layout of the first layer to have one, at any depth, or else Keras's setting."""
    parts = (part for x in layers if isinstance(x, keras.Layer) for part in all_layers(x))
    formats = (getattr(part, "data_format", None) for part in parts)
    return str(next(filter(None, formats), keras.config.image_data_format()))


def times_called(model: keras.Model) -> collections.Counter[Place]:
    """Count the calls of each operation within the graph of the model that holds it."""
    holders = filter(has_graph, all_layers(model))
    return collections.Counter((id(m), id(node.operation)) for m in holders for node in nodes_of(m))


def replay(
    model: keras.Model, inputs: Any, call: Callable[..., Any], values: dict[int, Any] | None = None
) -> Any:
    """Run one level of the graph, through `call(operation, *args, **kwargs)`.

    Input layers are called too, with the value that they stand for. `values` receives what takes
    the place of each symbolic tensor, by its `id`.
    """
    values = {} if values is None else values
    values |= {
        id(symbol): call(source_of(symbol), value)
        for symbol, value in zip(
            keras.tree.flatten(inputs_of(model)), keras.tree.flatten(inputs), strict=True
        )
    }
    for node in nodes_of(model):
        args, kwargs = node.arguments.fill_in(values)
        outputs = keras.tree.flatten(call(node.operation, *args, **kwargs))
        values.update(zip(map(id, node.outputs), outputs, strict=True))
    return keras.tree.map_structure(lambda symbol: values[id(symbol)], outputs_of(model))


def trace(model: keras.Model, input_shapes: Callable[[Any], Any] = tuple) -> Trace:
    """Return the model's calls.

    Only shapes are computed, and the model is left untouched. `input_shapes` maps each declared
    input shape to the one to trace with.
    """
    require_graph(model)
    calls: list[Call] = []
    makers: dict[int, Call] = {}

    def makers_of(tensors: Any) -> list[Call]:
        return [makers[id(t)] for t in keras.tree.flatten(tensors) if id(t) in makers]

    def call(holder: keras.Model, prefix: str, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        path, sources = prefix + operation.name, (args, kwargs)
        if isinstance(operation, keras.layers.InputLayer):
            output = args[0]
        elif has_graph(operation):
            inner = functools.partial(call, operation, f"{path}/")
            sources = output = replay(operation, args[0] if args else kwargs["inputs"], inner)
            output = output[0] if isinstance(output, list) and len(output) == 1 else output
        elif is_stock(operation) or not isinstance(operation, keras.Layer):
            output = operation.compute_output_spec(*args, **kwargs)
        else:  # this may run its `call`
            with untouched(operation):
                output = operation.compute_output_spec(*args, **kwargs)
        # Fresh symbols, because an operation may hand back its own input.
        output = keras.tree.map_structure(
            lambda t: t if t is None else keras.KerasTensor(t.shape, t.dtype), output
        )
        place = id(holder), id(operation)
        calls.append(Call(operation, place, path, makers_of(sources), output, (args, kwargs)))
        makers.update({id(t): calls[-1] for t in keras.tree.flatten(output) if t is not None})
        return output

    inputs = keras.tree.map_structure(
        lambda x: keras.KerasTensor(input_shapes(x.shape), x.dtype), inputs_of(model)
    )
    outputs = replay(model, inputs, functools.partial(call, model, ""))
    return Trace(calls, makers_of(outputs))


def walk_back(calls: Iterable[Call], passes: Callable[[Call], bool] = lambda _: True) -> list[Call]:
    """Walk back from `calls`, on through each call that `passes`, and return those reached."""
    found: dict[Call, None] = {}
    pending = list(calls)
    while pending:
        call = pending.pop()
        if call not in found:
            found[call] = None
            if has_graph(call.operation) or passes(call):
                pending += call.parents
    return list(found)


def has_weights(call: Call) -> bool:
    return bool(getattr(call.operation, "weights", None))


def trace_at(model: keras.Model, side: int) -> Trace:
    """Return the model's calls, with `side` for each unknown size but the batch's."""
    return trace(model, lambda shape: (shape[0], *(size or side for size in shape[1:])))


def expand(layer: keras.Layer, *args: Any, **kwargs: Any) -> keras.Model | None:
    """Return the graph of a built layer's `call` on symbolic arguments, over the same sublayers.

    It is None if `call` uses more than layers and `keras.ops`.
    """
    inputs = []

    def fresh(value: Any) -> Any:
        if not isinstance(value, keras.KerasTensor):
            return value
        inputs.append(keras.Input(batch_shape=value.shape, dtype=value.dtype))
        return inputs[-1]

    args, kwargs = keras.tree.map_structure(fresh, (args, kwargs))
    try:
        with untouched(layer):
            outputs = layer.call(*args, **kwargs)
        return keras.Model(inputs, keras.layers.Identity(autocast=False)(outputs))
    except Exception:  # each backend refuses a symbolic tensor in its own way
        return None


@contextlib.contextmanager
def untouched(layer: keras.Layer) -> Iterator[None]:
    """Discard what calls of a built layer do to its variables, seeds and attributes."""
    saved = [(vars(part), dict(vars(part))) for part in all_layers(layer)]
    try:
        with keras.StatelessScope():
            yield
    finally:
        for attributes, before in saved:
            attributes.clear()
            attributes.update(before)


@contextlib.contextmanager
def replaced(operation: keras.Operation, name: str, value: Any) -> Iterator[None]:
    """Give one operation another attribute or method for a while."""
    attributes = vars(operation)
    own = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(own)
