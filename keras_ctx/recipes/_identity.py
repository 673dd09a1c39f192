"""What makes a run the same run, so that a folder resumes only its own."""

import dataclasses
import json
import zlib
from typing import Any

import keras

from keras_ctx.layers import Block
from keras_ctx.recipes._feeds import Feed
from keras_ctx.recipes._recipe import Recipe
from keras_ctx.surgery import graph, origins
from keras_ctx.surgery.card import Card

# Widths are in the shapes of the weights.
_UNSTABLE = ("name", "seed", "shared_object_id", "min_hidden")


def of_run(
    model: keras.Model, feed: Feed, card: Card, recipe: Recipe, seed: int, weights: Any
) -> dict[str, Any]:
    """Return what a resumed run must have in common with the saved one."""
    return {
        "recipe": _of_recipe(recipe),
        "seed": seed,
        "task": card.task,
        "outputs": card.outputs,
        "input_range": card.input_range,
        "class_weight": weights,
        "data": feed.describe(),
        "model": _of_model(model),
        "trained_weights": origins.checksum(model),
    }


def _of_recipe(recipe: Recipe) -> dict[str, Any]:
    fields = dataclasses.asdict(recipe) | {"muon_learning_rate": recipe.kernel_rate}
    return {name: value for name, value in fields.items() if name != "muon_ratio"}


def _of_model(model: keras.Model) -> dict[str, Any]:
    """Return what identifies the architecture. Automatic layer names and seeds do not."""
    parts: list[Any] = [variable.trainable for variable in model.weights]
    calls = graph.trace(model).calls if graph.has_graph(model) else []
    numbers = {call: number for number, call in enumerate(calls)}
    for call in calls:
        operation = call.operation
        is_plain = not graph.has_graph(operation) and type(operation) is not keras.layers.Lambda
        config = _stable(operation.get_config() if is_plain else {})
        settings = {k: v for k, v in config.items() if not k.endswith("initializer")}
        parts.append((type(operation).__name__, settings, [numbers[p] for p in call.parents]))
    text = json.dumps(parts, default=lambda value: type(value).__name__)
    return {
        "parameters": model.count_params(),
        "blocks": [layer.key for layer in graph.all_layers(model) if isinstance(layer, Block)],
        "weight_shapes": _checksum(str([tuple(v.shape) for v in model.weights])),
        # Layer configs change between Keras releases, so only like is compared with like.
        "architecture": {keras.__version__: _checksum(text)},
    }


def _stable(value: Any) -> Any:
    if isinstance(value, dict):
        if value.get("class_name") == "__lambda__":  # its code names the file that it came from
            return None
        return {k: _stable(v) for k, v in value.items() if k not in _UNSTABLE}
    return list(map(_stable, value)) if isinstance(value, list | tuple) else value


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"
