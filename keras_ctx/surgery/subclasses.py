"""Functional models with a class of their own, such as KerasHub's tasks and backbones.

Their constructors build a fixed graph, so they cannot make or reload one with blocks. A copy gets
a subclass that keeps their methods and attributes, and saves the graph itself.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from keras_ctx import _backend, _keras_private
from keras_ctx.surgery import checking, graph
from keras_ctx.surgery.card import Card

_CONSTRUCTION = {"get_config", "from_config"}


def has_own_class(model: keras.Model) -> bool:
    """Whether a Functional model has methods or tensors that a plain copy would lose."""
    kinds = [kind for kind in type(model).__mro__ if issubclass(kind, keras.Model)]
    own = [
        name for kind in kinds if not kind.__module__.startswith("keras.") for name in vars(kind)
    ]
    has_methods = any(not name.startswith("_") and name not in _CONSTRUCTION for name in own)
    values = keras.tree.flatten(list(_attributes(model).values()))
    return has_methods or any(isinstance(value, keras.KerasTensor) for value in values)


def of_same_class(
    old: keras.Model, plain: keras.Model, counterparts: Mapping[int, Any]
) -> keras.Model:
    """Return a model like `old` on `plain`'s graph. `counterparts` has its parts by `id`."""
    attributes = _mapped(_attributes(old), lambda value: counterparts.get(id(value), value))
    return _made(getattr(old, "original_class", type(old)), plain, attributes)


def with_preprocessor(model: keras.Model) -> keras.Model:
    """Return `model` behind the preprocessor that a KerasHub task runs outside its graph."""
    preprocessor = getattr(model, "preprocessor", None)
    if preprocessor is None or not hasattr(model, "preprocess_samples"):
        return model
    converter = getattr(preprocessor, "image_converter", preprocessor)
    is_last = graph.data_format(model) == "channels_last"
    channels = model.input_shape[-1 if is_last else 1]
    shape = (None, None, channels) if is_last else (channels, None, None)
    x = images = keras.Input(shape, name="images")
    size = getattr(converter, "image_size", None)
    if size:
        config = converter.resizing.get_config() | {"dtype": "float32", "name": "resizing"}
        x = keras.layers.Resizing.from_config(config)(x)
    if hasattr(converter, "scale"):
        along = (-1,) if is_last else (-1, 1, 1)
        scale, offset = (
            np.reshape(default if value is None else value, along).tolist()
            for value, default in ((converter.scale, 1.0), (converter.offset, 0.0))
        )
        x = keras.layers.Rescaling(scale, offset, dtype="float32", name="scaling")(x)
    elif converter is not None:
        x = converter(x)
    trial = (
        np.random.default_rng(0).uniform(0, 255, (2, *(n or 40 for n in shape))).astype("float32")
    )
    expected = keras.ops.convert_to_numpy(
        keras.ops.cast(model.preprocess_samples(trial), "float32")
    )
    (found,) = _backend.predict_once(keras.Model(images, x), trial) if x is not images else [trial]
    if (
        found.shape != expected.shape
        or np.abs(found - expected).mean() > 0.01 * np.abs(expected).mean()
    ):
        raise ValueError(
            f"Cannot put the preprocessor of {model.name!r} in a graph. Set `model.preprocessor = "
            "None`, and put the model behind layers that do the same."
        )
    whole = keras.Model(images, model(x), name=f"{model.name}_with_preprocessor")
    card = Card.of(model)
    (card if card.task else Card(image_size=size and tuple(size))).give(whole)
    return whole


@keras.saving.register_keras_serializable(package="keras_ctx")
class Rewired:
    """Saves a model as its graph, its attributes and the name of its original class."""

    original_class: type[keras.Model]

    def get_config(self) -> dict[str, Any]:
        model: Any = self

        def described(value: Any) -> Any:
            if isinstance(value, keras.KerasTensor):
                return {"output_of": graph.source_of(value).name}
            if any(value is operation for operation in model.operations):
                return {"operation": value.name}
            return keras.saving.serialize_keras_object(value)

        plain = keras.Model(graph.inputs_of(model), graph.outputs_of(model), name=model.name)
        return {
            "class": keras.saving.get_registered_name(self.original_class),
            "name": model.name,
            "graph": plain.get_config(),
            "attributes": _mapped(_attributes(model), lambda value: {"leaf": described(value)}),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> keras.Model:
        kind = keras.saving.get_registered_object(config["class"])
        if kind is None:
            raise ValueError(f"Import the package that defines {config['class']} before loading.")
        plain = keras.Model.from_config(config["graph"] | {"name": config["name"]})
        operations = {operation.name: operation for operation in plain.operations}

        def restored(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return list(map(restored, value))
            if "leaf" not in value:
                return {key: restored(entry) for key, entry in value.items()}
            leaf = value["leaf"]
            if isinstance(leaf, dict) and "output_of" in leaf:
                return operations[leaf["output_of"]].output
            if isinstance(leaf, dict) and "operation" in leaf:
                return operations[leaf["operation"]]
            return keras.saving.deserialize_keras_object(leaf)

        return _made(kind, plain, restored(config["attributes"]))


@functools.cache
def _rewired(kind: type, functional: type) -> Any:
    members = {"original_class": kind, "__module__": __name__}
    subclass = type(kind.__name__, (Rewired, kind, functional), members)
    return keras.saving.register_keras_serializable("keras_ctx", "Rewired")(subclass)


def _made(kind: Any, plain: keras.Model, attributes: Mapping[str, Any]) -> keras.Model:
    """Return a model of the class `kind` on the graph of `plain`, skipping its constructor."""
    functional: Any = type(plain)
    model = functional.__new__(_rewired(kind, functional))
    functional.__init__(model, graph.inputs_of(plain), graph.outputs_of(plain), plain.name)
    vars(model).update(attributes)
    return model


def _attributes(model: keras.Model) -> dict[str, Any]:
    """Return what the model's class added to Keras's own attributes."""
    own = vars(model) | vars(model).get("_modules", {})  # PyTorch keeps layers apart
    skipped = checking.bookkeeping() | _keras_private.TRAINING_STATE
    return {
        name: value
        for name, value in own.items()
        if name not in skipped and not isinstance(value, set)
    }


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(entry, change) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        entries = [_mapped(entry, change) for entry in value]
        return tuple(entries) if isinstance(value, tuple) else entries
    return change(value)
