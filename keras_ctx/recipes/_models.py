"""What `fit` needs to know of a user's model, and the copies of it that it trains and saves."""

import json
import zlib
from typing import Any

import keras
import numpy as np

from keras_ctx import _graph
from keras_ctx._copy import copy_model, from_config
from keras_ctx.layers import Block, Metadata, _fused_norm, _runtime, _winograd_conv
from keras_ctx.recipes._devices import Devices
from keras_ctx.recipes._feeds import Feed


def is_channels_first(model: keras.Model) -> bool:
    return _graph.data_format(model) == "channels_first"


def checked_scores(model: keras.Model, feed: Feed) -> np.ndarray:
    """Return the model's scores for the feed's sample, having checked that it fits the data."""
    shape = feed.sample.shape
    declared = [x.shape for x in model.inputs] if _graph.has_graph(model) else [shape]
    fits = len(declared) == 1 and len(declared[0]) == len(shape)
    if not fits or any(a not in (None, b) for a, b in zip(declared[0][1:], shape[1:], strict=True)):
        raise ValueError(
            f"Expected the model to take the data's images, of shape {shape[1:]}: build it with "
            "`input_shape=dataset.image_shape`, or load the data with `image_size`. "
            f"Received a model that takes {declared}."
        )
    scores = _runtime.predict_once(model, feed.sample)
    shapes = [output.shape[1:] for output in scores]
    classes = feed.classes
    is_scores = len(shapes) == 1 and len(shapes[0]) == 1
    if not is_scores or shapes[0][0] < classes or (feed.class_names and shapes[0][0] > classes):
        raise ValueError(
            f"Expected the model to give one score for each of the data's {classes} classes: build "
            f"it with `classes={classes}`. Received outputs of shape {shapes}."
        )
    values = np.asarray(scores[0], "float32")
    if not np.isfinite(values).all():
        raise FloatingPointError("The model's output is not finite, before any training.")
    return values


def is_probabilities(scores: np.ndarray) -> bool:
    return bool(scores.min() >= 0 and np.allclose(scores.sum(axis=-1), 1, atol=0.02))


def describe(model: keras.Model) -> dict[str, Any]:
    """Return what identifies the architecture. Automatic layer names and seeds do not."""

    def stable(value: Any) -> Any:
        if isinstance(value, dict):
            return {
                k: stable(v)
                for k, v in value.items()
                if k not in ("name", "seed", "shared_object_id")
            }
        return list(map(stable, value)) if isinstance(value, list | tuple) else value

    layers = _graph.all_layers(model)
    parts: list[Any] = [variable.trainable for variable in model.weights]
    if _graph.has_graph(model):
        calls = _graph.trace(model).calls
        numbers = {call: number for number, call in enumerate(calls)}
        for call in calls:
            is_plain = (
                not _graph.has_graph(call.operation)
                and type(call.operation) is not keras.layers.Lambda
            )
            config = call.operation.get_config() if is_plain else {}
            settings = {k: v for k, v in stable(config).items() if not k.endswith("initializer")}
            parts.append(
                (type(call.operation).__name__, settings, [numbers[p] for p in call.parents])
            )
    text = json.dumps(parts, default=lambda value: type(value).__name__)
    return {
        "parameters": model.count_params(),
        "blocks": [layer.key for layer in layers if isinstance(layer, Block)],
        "weight_shapes": f"{zlib.crc32(str([tuple(v.shape) for v in model.weights]).encode()):08x}",
        # Layer configs change between Keras releases, so only like is compared with like.
        "architecture": {keras.__version__: f"{zlib.crc32(text.encode()):08x}"},
    }


def training_copy(model: keras.Model, precision: str, devices: Devices) -> keras.Model:
    """Return the model to train. Call it within `devices.scope()`."""
    if not _graph.has_graph(model):
        if devices.replicas > 1 or precision not in {
            x.dtype_policy.name for x in _graph.all_layers(model)
        }:
            _graph.require_graph(model)
        return model

    if devices.processes > 1:  # JAX insists that every process draws the same first weights
        keras.utils.set_random_seed(0)

    def rebuild(layer: keras.Layer, config: dict[str, Any]) -> keras.Layer:
        if config.get("seed", 0) is None:
            # Unseeded dropout draws from PyTorch's global state, which no checkpoint holds. The
            # value is unused, because the layer's own state is copied over it.
            config["seed"] = 0
        if isinstance(layer, keras.layers.BatchNormalization):
            # TensorFlow must be told to pool the statistics. JAX always does, and refuses the flag.
            config["synchronized"] = devices.is_strategy and devices.replicas > 1
        if type(layer) is keras.layers.BatchNormalization:
            return from_config(layer, config, _fused_norm.BatchNormalization)
        if type(layer) is keras.layers.Conv2D:
            return from_config(layer, config, _winograd_conv.Conv2D)
        return from_config(layer, config)

    return copy_model(model, policy=precision, rebuild=rebuild)


def with_metadata(model: keras.Model, feed: Feed, metadata: Metadata | None) -> keras.Model:
    """Return an uncompiled model of the same layers that ends in `metadata`."""
    if _graph.has_graph(model):
        inputs, scores = _graph.inputs_of(model), keras.tree.flatten(_graph.outputs_of(model))[0]
        if metadata and isinstance(_graph.source_of(scores), Metadata):
            scores = _graph.source_of(scores).input
    else:
        inputs = keras.Input(feed.sample.shape[1:])
        scores = model(inputs)
    return keras.Model(inputs, metadata(scores) if metadata else scores, name=model.name)
