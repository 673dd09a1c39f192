"""Opening a run of format 1, which keras_ctx 0.3.0 and earlier wrote."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_ctx import data
from keras_ctx.data.splits import hold_out
from keras_ctx.layers import Block
from keras_ctx.recipes._recipe import Recipe
from keras_ctx.surgery import graph
from keras_ctx.surgery.card import Card


def recipe(now: Recipe, before: dict[str, Any]) -> Recipe:
    """In format 1, Muon's rate did not follow `learning_rate`."""
    if now.muon_learning_rate is not None:
        return now
    return dataclasses.replace(now, muon_learning_rate=before["recipe"]["muon_learning_rate"])


def dataset(now: Any) -> Any:
    """In format 1, a hold-out took no notice of identical images."""
    if not isinstance(now, data.Dataset) or now.hold_out is None:
        return now
    whole = now.train.joined(now.validation)
    whole = whole.subset(np.argsort(whole.rows))
    train, validation = hold_out(whole, *now.hold_out, now.task, contents=whole.rows)
    return dataclasses.replace(now, train=train, validation=validation)


def settings(before: dict[str, Any], model: keras.Model, saved: Sequence[Any]) -> dict[str, Any]:
    """Return the settings that can still be compared with those of `model`."""
    in_blocks = {id(w) for x in graph.all_layers(model) if isinstance(x, Block) for w in x.weights}
    is_same_or_wider = len(saved) == len(model.variables) and all(
        tuple(new.shape) == old.shape or (id(new) in in_blocks and _holds(new, old))
        for new, old in zip(model.variables, saved, strict=True)
    )
    dropped: tuple[str, ...] = ("parameters", "weight_shapes") if is_same_or_wider else ()
    if Card.of(model).class_names:  # they were a layer of its graph then
        dropped += ("architecture",)
    kept = {key: value for key, value in before["model"].items() if key not in dropped}
    return before | {"model": kept}


def widened(array: np.ndarray, variable: keras.Variable) -> np.ndarray:
    """A bottleneck may be wider now. Units of zeros change nothing, so they fill the difference."""
    margins = [(0, new - old) for new, old in zip(variable.shape, array.shape, strict=True)]
    return np.pad(array, margins) if any(extra for _, extra in margins) else array


def _holds(new: keras.Variable, old: np.ndarray) -> bool:
    sizes = zip(new.shape, old.shape, strict=False)
    return len(new.shape) == old.ndim and all(a == b or b < a <= 8 for a, b in sizes)
