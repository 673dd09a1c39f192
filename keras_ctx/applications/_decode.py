"""From class scores to class names."""

import importlib.resources
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_ctx import _checks
from keras_ctx.surgery.card import Card


def class_names(model: keras.Model) -> list[str] | None:
    """Return the class names of a CIFAR-100 model or one that `recipes.fit` trained, or `None`."""
    names = Card.of(model).class_names
    return None if names is None else list(names)


def default_names(classes: int, identifiers: bool = False) -> list[str]:
    """Return the names of a model that carries none: ImageNet's for 1000 classes, or numbers."""
    if classes != 1000:
        return list(map(str, range(classes)))
    return [label[0 if identifiers else 1] for label in _imagenet_labels()]


def decode_predictions(
    preds: Any, top: int = 5, class_names: Sequence[str] | None = None
) -> list[list[tuple[str, str, float]]]:
    """Return each image's `top` classes as (identifier, name, score), best first.

    Args:
        preds: Scores of shape (batch, classes).
        top: How many classes to list.
        class_names: The model's classes. The default is ImageNet's, identified by WordNet offset.
            Other classes are identified by their index.
    """
    top = _checks.integer("top", top)
    if class_names is None:
        labels = _imagenet_labels()
    else:
        labels = [[str(index), name] for index, name in enumerate(class_names)]
    scores = keras.ops.convert_to_numpy(preds)
    if scores.ndim != 2 or scores.shape[1] != len(labels):
        raise ValueError(
            f"Expected scores of shape (batch, {len(labels)}); for other classes pass "
            f"`class_names`. Received: preds.shape={scores.shape}"
        )
    return [
        [(labels[i][0], labels[i][1], float(row[i])) for i in np.argsort(-row, kind="stable")[:top]]
        for row in scores
    ]


def _imagenet_labels() -> list[list[str]]:
    text = importlib.resources.files(__package__).joinpath("imagenet.txt").read_text("utf-8")
    return [line.split() for line in text.splitlines() if not line.startswith("#")]
