"""Making a model again: as a checked copy with its weights, or from its own layers."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import keras

from keras_ctx import _keras_config, _keras_private
from keras_ctx.layers import Gated
from keras_ctx.surgery import checking, graph, subclasses
from keras_ctx.surgery.card import Card

Adapt = Callable[[keras.Layer], tuple[type[keras.Layer] | None, dict[str, Any]]]
"""Gives a subclass to copy a layer as, or None for its own class, and changes to its config."""


def like(layer: keras.Layer, /, **changes: Any) -> Any:
    """Return a new, unbuilt layer with the settings of `layer`, registered or not.

    `changes` are other values for entries of its config.
    """
    new = _from_config(layer, None, changes)
    lost = checking.lost_attributes(layer, new, changes)
    # Most of a built layer's other attributes come from the shape that it was built for.
    kept = checking.lost_arguments(layer, lost) if layer.built else lost
    _restore(new, {name: lost[name] for name in kept})
    return new


def copy_model(
    model: keras.Model,
    after: Mapping[graph.Place, keras.Layer] | None = None,
    policy: str | None = None,
    adapt: Adapt = lambda _: (None, {}),
    savable: bool = False,
) -> keras.Model:
    """Return an uncompiled copy with the same outputs and card, that shares no weight with `model`.

    Args:
        after: New layers, each to run on the output of the operation at a place in `model`.
        policy: A dtype policy for every layer. The outputs stay in float32, and so does a custom
            layer that does not work in it.
        adapt: Picks each new layer's class and changes.
        savable: Whether each layer's config must describe it in full, as a saved file needs.

    Raises:
        ValueError: If a layer cannot be copied. The message names it.
    """
    graph.require_graph(model)
    copier = _Copier(model, after or {}, policy, adapt)
    with copier.building:
        result = copier.copy(model)
    for old, new, changes in copier.layers:
        _copy_weights(old, new, keeps_policies=policy is None)
        copier.check(old, new, changes, savable)
    for old, new in copier.models:
        # A frozen model that now holds a block stays open, or the block could not train.
        if not old.trainable and not new.trainable_weights:
            new.trainable = False
        Card.of(old).give(new)
    return result


def rewire(
    model: keras.Model,
    after: Mapping[graph.Place, keras.Layer] | None = None,
    source: keras.KerasTensor | None = None,
) -> keras.Model:
    """Move the layers of a flat Functional model into a new one. `model` must not be used again.

    Args:
        after: As in `copy_model`.
        source: A symbolic tensor to read, in place of the model's one input.
    """
    source = graph.inputs_of(model) if source is None else source
    outputs = _connect(model, source, _keras_private.detach, after or {})
    return keras.Model(graph.source_inputs(source), outputs, name=model.name)


def set_policy(layer: keras.Layer, policy: Any) -> None:
    """Sublayers do not inherit a policy, so give it to each."""
    for part in graph.all_layers(layer):
        part.dtype_policy = policy


def custom_objects(layer: Any) -> Any:
    """Return a scope in which Keras knows the classes and functions that `layer` is made of."""
    parts = graph.all_layers(layer) if isinstance(layer, keras.Layer) else []
    parts += [value for part in parts for value in vars(part).values() if callable(value)]
    custom = [part if hasattr(part, "__name__") else type(part) for part in parts]
    names = {c.__name__: c for c in custom if not (c.__module__ or "").startswith("keras.")}
    return keras.saving.custom_object_scope(names)


def _from_config(layer: Any, kind: Any, changes: Mapping[str, Any]) -> Any:
    if type(layer) is keras.Sequential:  # its config would fix the input's shape
        return keras.Sequential(list(map(like, layer.layers)), name=changes.get("name", layer.name))
    config = _keras_config.accepted(type(layer), layer.get_config() | dict(changes))
    if type(layer) is keras.layers.Lambda:  # its config holds bytecode without the globals
        shape = _keras_private.lambda_output_shape(layer)
        shared = {key: config[key] for key in ("name", "trainable", "dtype")}
        return keras.layers.Lambda(layer.function, shape, layer.mask, layer.arguments, **shared)
    if isinstance(layer, Gated) and "layer" not in changes:
        config["layer"] = like(layer.layer)
    if callable(getattr(layer, "activation", None)) and "activation" in config:
        is_layer = isinstance(layer.activation, keras.Layer)
        config["activation"] = like(layer.activation) if is_layer else layer.activation
    with custom_objects(layer):
        new = (kind or type(layer)).from_config(config)
    new.name = changes.get("name", layer.name)  # its constructor may not take one
    return new


def _restore(new: keras.Layer, lost: Mapping[str, Any]) -> None:
    """Give `new` the attributes that its original's config left out."""
    for name, value in lost.items():
        vars(new)[name] = copy.copy(value) if isinstance(value, list | dict) else value


def _copy_weights(old: keras.Layer, new: keras.Layer, keeps_policies: bool) -> None:
    parts = graph.all_layers(old), graph.all_layers(new)
    shapes = [[tuple(variable.shape) for variable in layer.variables] for layer in (old, new)]
    if len(parts[0]) != len(parts[1]) or shapes[0] != shapes[1]:
        _refuse(old, "its copy has other weights or sublayers")
    for old_part, new_part in zip(*parts, strict=True):
        new_part.trainable = old_part.trainable  # outermost first, because this spreads inwards
        if new_part is not new:
            new_part.dtype_policy = (old_part if keeps_policies else new).dtype_policy
    for source, target in zip(old.variables, new.variables, strict=True):
        # JAX would share the buffer, and free it under one model when the other runs.
        target.assign(keras.ops.copy(keras.ops.convert_to_tensor(source)))
        target.trainable = source.trainable
    for old_part, new_part in zip(*parts, strict=True):
        if hasattr(old_part, "set_vocabulary"):
            new_part.set_vocabulary(old_part.get_vocabulary())
        elif isinstance(new_part, keras.layers.Normalization):
            new_part.finalize_state()


def _refuse(layer: keras.Operation, reason: str) -> NoReturn:
    raise ValueError(
        f"Cannot copy the layer {layer.name!r}: {reason}. Make the `get_config` of "
        f"{type(layer).__name__} return all that its constructor needs to rebuild it."
    )


def _connect(
    model: keras.Model,
    inputs: Any,
    replace: Callable[[keras.Operation], Any],
    after: Mapping[graph.Place, keras.Layer],
    tensors: dict[int, Any] | None = None,
) -> Any:
    """Run a Functional model's graph on `inputs`, through each operation's replacement."""

    def call(operation: keras.Operation, *args: Any, **kwargs: Any) -> Any:
        is_input = isinstance(operation, keras.layers.InputLayer)
        output = args[0] if is_input else replace(operation)(*args, **kwargs)
        block = after.get((id(model), id(operation)))
        return output if block is None else block(output)

    return graph.replay(model, inputs, call, tensors)


class _Copier:
    def __init__(
        self,
        model: keras.Model,
        after: Mapping[graph.Place, keras.Layer],
        policy: str | None,
        adapt: Adapt,
    ) -> None:
        self.after, self.policy, self.adapt = after, policy, adapt
        self.outputs = _output_layers(model) if policy else set()
        self.trials = checking.Trials(model)
        self.building = contextlib.ExitStack()
        self.copies: dict[int, Any] = {}
        self.layers: list[tuple[keras.Layer, keras.Layer, dict[str, Any]]] = []
        self.models: list[tuple[keras.Model, keras.Model]] = []

    def copy(self, old: keras.Operation) -> Any:
        if id(old) not in self.copies:
            self.copies[id(old)] = self._model(old) if graph.has_graph(old) else self._layer(old)
        return self.copies[id(old)]

    def check(
        self, old: keras.Layer, new: keras.Layer, changes: Mapping[str, Any], savable: bool
    ) -> None:
        """Complete a built copy's attributes, and compare its outputs with the original's."""
        is_custom = checking.is_custom(old)
        parts = list(zip(graph.all_layers(old), graph.all_layers(new), strict=True))
        if savable and is_custom:
            lost = [
                n
                for o, c in parts
                for n in checking.lost_arguments(o, checking.lost_attributes(o, c, changes))
            ]
            if lost or not self.trials.agree(old, new):
                missing = f"lose {', '.join(map(repr, lost))}" if lost else "give other outputs"
                _refuse(old, f"a saved file would {missing}")
        for old_part, new_part in parts:
            skipped = changes if old_part is old else {}
            _restore(new_part, checking.lost_attributes(old_part, new_part, skipped))
        if is_custom and not savable and not self.trials.agree(old, new):
            _refuse(old, "its copy gives other outputs")

    def _model(self, old: keras.Model) -> keras.Model:
        inputs = keras.tree.map_structure(self._input, graph.inputs_of(old))
        if isinstance(old, keras.Sequential):
            chain: list[Any] = []
            for layer in (graph.source_of(graph.inputs_of(old)), *old.layers):
                chain.append(self.copy(layer) if chain else inputs)
                if (id(old), id(layer)) in self.after:
                    chain.append(self.after[id(old), id(layer)])
            new = keras.Sequential(chain, name=old.name)
        else:
            tensors: dict[int, Any] = {}
            outputs = _connect(old, inputs, self.copy, self.after, tensors)
            new = keras.Model(inputs, outputs, name=old.name)
            if subclasses.has_own_class(old):
                new = subclasses.of_same_class(old, new, self.copies | tensors)
        self.models.append((old, new))
        return new

    def _input(self, tensor: keras.KerasTensor) -> keras.KerasTensor:
        config = graph.source_of(tensor).get_config()
        if self.policy and "float" in tensor.dtype:
            config["dtype"] = "float32"
        return keras.layers.InputLayer.from_config(config).output

    def _layer(self, old: keras.Operation) -> keras.Operation:
        if not isinstance(old, keras.Layer):
            return self._rebuilt(old, None, {})
        kind, changes = self.adapt(old)
        if self.policy:
            keeps_float32 = id(old) in self.outputs or not self._works_in(old, self.policy)
            changes = changes | {"dtype": "float32" if keeps_float32 else self.policy}
        new = self._rebuilt(old, kind, changes)
        if isinstance(new, keras.layers.Conv2D | keras.layers.Dense):
            # Drawing numbers that are about to be replaced would take a quarter of the time.
            self.building.callback(setattr, new, "kernel_initializer", new.kernel_initializer)
            new.kernel_initializer = keras.initializers.Zeros()
        self.layers.append((old, new, changes))
        return new

    def _rebuilt(self, old: keras.Operation, kind: Any, changes: dict[str, Any]) -> Any:
        try:
            new = _from_config(old, kind, {k: v for k, v in changes.items() if k != "dtype"})
        except (NotImplementedError, TypeError, ValueError) as error:
            _refuse(old, str(error).strip().rstrip("."))
        if "dtype" in changes:
            set_policy(new, changes["dtype"])
        return new

    def _works_in(self, old: keras.Layer, policy: str) -> bool:
        if "16" not in policy or not checking.is_custom(old):
            return True
        trial = self._rebuilt(old, None, {"dtype": policy})
        args, kwargs = self.trials.calls[id(old)].arguments
        try:
            trial(*args, **kwargs)
            _copy_weights(old, trial, keeps_policies=False)
            self.check(old, trial, {}, savable=False)
        except Exception:  # the copy in float32 is checked too, and reports any real fault
            return False
        return True


def _output_layers(model: keras.Model) -> set[int]:
    """Return the `id` of each layer from the last one with weights to the outputs."""
    calls = graph.walk_back(graph.trace(model).outputs, lambda call: not graph.has_weights(call))
    return {id(call.operation) for call in calls}
