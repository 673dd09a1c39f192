"""From a model's scores to probabilities and names."""

from collections.abc import Sequence

import numpy as np


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def ranked(chances: np.ndarray, names: Sequence[str], top: int) -> list[list[tuple[str, float]]]:
    """Return each row's `top` classes as (name, probability), best first."""
    best = np.argsort(-chances, axis=1, kind="stable")[:, :top]
    return [
        [(names[i], float(row[i])) for i in order] for row, order in zip(chances, best, strict=True)
    ]


def require_one_each(shapes: object, classes: int) -> None:
    if shapes != (classes,):
        raise ValueError(
            f"Expected the model to give one score for each of the data's {classes} classes: "
            f"build it with `classes={classes}`. Received outputs of shape {shapes}."
        )
