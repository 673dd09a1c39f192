"""Comparing a file's outputs with the model's."""

from typing import Any

import numpy as np

from keras_ctx import tasks

Outputs = list[np.ndarray]

_LEAST_AGREEMENT, _LARGEST_INT8_ERROR = 0.8, 0.2


class ExportMismatch(RuntimeError):
    """The exported file does not give the model's outputs."""


def require_match(actual: Outputs, expected: Outputs, tolerance: float) -> None:
    error = _error(actual, expected)
    if not error <= tolerance:
        raise ExportMismatch(
            f"The exported file differs from the model by {error:.2g} of an output's norm, on "
            f"a batch of {len(expected[0])}. The tolerance is {tolerance:g}. No file was kept."
        )


def require_same_objects(actual: Outputs, expected: Outputs, tolerance: float) -> None:
    """Rounding can swap two scores or flip a suppression, so nine objects in ten must agree."""

    def objects(outputs: Outputs) -> np.ndarray:
        classes, scores, boxes = sorted(outputs, key=lambda x: (x.ndim, x.dtype.kind == "f"))
        return np.dstack([classes, scores, boxes / 100]).astype("float64")

    for ours, theirs in zip(objects(expected), objects(actual), strict=True):
        is_same = np.abs(ours[:, None] - theirs).max(axis=2) <= 10 * tolerance
        shares = (is_same.any(axis=1)[ours[:, 0] >= 0], is_same.any(axis=0)[theirs[:, 0] >= 0])
        if any(len(found) and found.mean() < 0.9 for found in shares):
            raise ExportMismatch(
                "The exported file finds other objects than the model. No file was kept."
            )


def summary(pairs: list[tuple[Outputs, Outputs]], task: tasks.Task | None) -> dict[str, Any]:
    """Return how near the file is to the model, over each batch's (actual, expected)."""
    counts = [len(expected[0]) for _, expected in pairs]
    same = [task.agreement(a[0], e[0]) for a, e in pairs] if task else None
    return {
        "images": sum(counts),
        "agreement": same and float(np.average(same, weights=counts)),
        "error": float(np.average([_error(*pair) for pair in pairs], weights=counts)),
    }


def require_near(check: dict[str, Any]) -> None:
    """Refuse an int8 file that has lost the model. Near ties may flip in one that has not."""
    agreement = check["agreement"]
    if not (check["error"] <= _LARGEST_INT8_ERROR or (agreement or 0) >= _LEAST_AGREEMENT):
        share = "" if agreement is None else f", and agrees on {agreement:.0%} of its predictions"
        raise ExportMismatch(
            f"The int8 file differs from the model by {check['error']:.2g} of an output's norm"
            f"{share}. No file was kept. Check that `images` are like those that the model was "
            "trained on, or export it in float32."
        )


def _error(actual: Outputs, expected: Outputs) -> float:
    """Runtimes order outputs in their own ways, so each takes the nearest that is unclaimed."""
    unclaimed, worst = list(actual), []
    for wanted in (np.asarray(output, "float64") for output in expected):
        scale = max(float(np.linalg.norm(wanted)), 1e-30)
        errors = [
            np.linalg.norm(x - wanted) / scale if x.shape == wanted.shape else np.inf
            for x in unclaimed
        ]
        if not errors:
            return np.inf
        worst.append(np.min(errors))
        del unclaimed[np.argmin(errors)]
    return float(np.max(worst))
