"""Making a model again: as a copy with its weights and frozen layers, or from its own layers."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import keras

from keras_ctx import _graph

Rebuild = Callable[[keras.Layer, dict[str, Any]], keras.Layer]


def from_config(layer: keras.Operation, config: dict[str, Any], kind: Any = None) -> Any:
    """Make a new layer like `layer` from `config`, whether or not its parts are registered.

    `kind` is a subclass to make in place of the layer's own class.
    """
    if type(layer) is keras.layers.Lambda:  # its config holds bytecode without the globals
        shared = {key: config[key] for key in ("name", "trainable", "dtype")}
        return keras.layers.Lambda(
            layer.function, layer._output_shape, layer.mask, layer.arguments, **shared
        )
    if callable(getattr(layer, "activation", None)) and "activation" in config:
        config = {**config, "activation": layer.activation}
    parts = _graph.all_layers(layer) if isinstance(layer, keras.Layer) else []
    parts += [value for part in parts for value in vars(part).values() if callable(value)]
    custom = [part if hasattr(part, "__name__") else type(part) for part in parts]
    names = {c.__name__: c for c in custom if not (c.__module__ or "").startswith("keras.")}
    with keras.saving.custom_object_scope(names):
        return (kind or type(layer)).from_config(config)


def copy_model(
    model: keras.Model,
    after: Mapping[_graph.Place, keras.Layer] | None = None,
    policy: str | None = None,
    rebuild: Rebuild = from_config,
) -> keras.Model:
    """Return an uncompiled copy that shares nothing with `model`.

    Args:
        after: New layers, each to run on the output of the operation at a place in `model`.
        policy: A dtype policy for every layer. The outputs stay in float32.
        rebuild: Makes each new layer from the old one and its config.
    """
    _graph.require_graph(model)
    copier = _Copier(after or {}, policy, rebuild, _output_layers(model) if policy else set())
    with copier.building:
        copy = copier.copy(model)
    for old, new in copier.pairs:
        copier.copy_state(old, new)
    return copy


def rewire(
    model: keras.Model,
    after: Mapping[_graph.Place, keras.Layer] | None = None,
    source: keras.KerasTensor | None = None,
) -> keras.Model:
    """Move the layers of a flat Functional model into a new one. `model` must not be used again.

    Args:
        after: As in `copy_model`.
        source: A symbolic tensor to read, in place of the model's one input.
    """
    source = _graph.inputs_of(model) if source is None else source
    outputs = _connect(model, source, _graph.detach, after or {})
    return keras.Model(_graph.source_inputs(source), outputs, name=model.name)


def _connect(
    model: keras.Model,
    inputs: Any,
    replace: Callable[[keras.Operation], Any],
    after: Mapping[_graph.Place, keras.Layer],
) -> Any:
    """Run a Functional model's graph on `inputs`, through each operation's replacement."""

    def call(operation: keras.Operation, *args: Any, **kwargs: Any) -> Any:
        is_input = isinstance(operation, keras.layers.InputLayer)
        output = args[0] if is_input else replace(operation)(*args, **kwargs)
        block = after.get((id(model), id(operation)))
        return output if block is None else block(output)

    return _graph.replay(model, inputs, call)


class _Copier:
    def __init__(
        self,
        after: Mapping[_graph.Place, keras.Layer],
        policy: str | None,
        rebuild: Rebuild,
        outputs: set[int],
    ) -> None:
        self.after, self.policy, self.rebuild, self.outputs = after, policy, rebuild, outputs
        self.building = contextlib.ExitStack()
        self.copies: dict[int, Any] = {}
        self.pairs: list[tuple[keras.Layer, keras.Layer]] = []

    def copy(self, old: keras.Operation) -> Any:
        if id(old) not in self.copies:
            self.copies[id(old)] = self._model(old) if _graph.has_graph(old) else self._layer(old)
            if isinstance(old, keras.Layer):
                self.pairs.append((old, self.copies[id(old)]))
        return self.copies[id(old)]

    def copy_state(self, old: keras.Layer, new: keras.Layer) -> None:
        if _graph.has_graph(old):
            # A frozen model that now holds a block stays open, or the block could not train.
            if not old.trainable and not new.trainable_weights:
                new.trainable = False
            return
        parts = list(zip(_graph.all_layers(old), _graph.all_layers(new), strict=True))
        for old_part, new_part in parts:  # outermost first, because `trainable` spreads inwards
            new_part.trainable = old_part.trainable
            if new_part is not new:
                new_part.dtype_policy = new.dtype_policy if self.policy else old_part.dtype_policy
        for source, target in zip(old.variables, new.variables, strict=True):
            # JAX would share the buffer, and free it under one model when the other runs.
            target.assign(keras.ops.copy(keras.ops.convert_to_tensor(source)))
            target.trainable = source.trainable
        for old_part, new_part in parts:
            if hasattr(old_part, "set_vocabulary"):
                new_part.set_vocabulary(old_part.get_vocabulary())
            elif isinstance(new_part, keras.layers.Normalization):
                new_part.finalize_state()

    def _model(self, old: keras.Model) -> keras.Model:
        inputs = keras.tree.map_structure(self._input, _graph.inputs_of(old))
        if isinstance(old, keras.Sequential):
            chain: list[Any] = []
            for layer in (_graph.source_of(_graph.inputs_of(old)), *old.layers):
                chain.append(self.copy(layer) if chain else inputs)
                if (id(old), id(layer)) in self.after:
                    chain.append(self.after[id(old), id(layer)])
            return keras.Sequential(chain, name=old.name)
        return keras.Model(inputs, _connect(old, inputs, self.copy, self.after), name=old.name)

    def _input(self, tensor: keras.KerasTensor) -> keras.KerasTensor:
        config = _graph.source_of(tensor).get_config()
        if self.policy and "float" in tensor.dtype:
            config["dtype"] = "float32"
        return keras.layers.InputLayer.from_config(config).output

    def _layer(self, old: keras.Operation) -> keras.Operation:
        try:
            config = old.get_config()
            if not isinstance(old, keras.Layer):
                return from_config(old, config)
            if self.policy:
                config["dtype"] = "float32" if id(old) in self.outputs else self.policy
            new = self.rebuild(old, config)
        except (NotImplementedError, TypeError, ValueError) as error:
            raise ValueError(
                f"Cannot copy the layer {old.name!r}: a {type(old).__name__} is not rebuilt by its "
                f"own `get_config` and `from_config`. {error}"
            ) from error
        if isinstance(new, keras.layers.Conv2D | keras.layers.Dense):
            # Drawing numbers that are about to be replaced would take a quarter of the time.
            self.building.callback(setattr, new, "kernel_initializer", new.kernel_initializer)
            new.kernel_initializer = keras.initializers.Zeros()
        return new


def _output_layers(model: keras.Model) -> set[int]:
    """Return the `id` of each layer from the last one with weights to the outputs."""
    calls = _graph.walk_back(_graph.trace(model).outputs, lambda call: not _graph.has_weights(call))
    return {id(call.operation) for call in calls}
