"""From labels as users hold them, to a task and its own form of them."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_ctx import tasks
from keras_ctx.data.dataset import ClassNames
from keras_ctx.data.names import composed, natural

MISSING = {"", "nan", "na", "n/a", "#n/a", "<na>", "null"}
_MAX_CLASSES = 1_000_000


def parse(
    splits: Sequence[Any], task: str | None, class_names: ClassNames = None
) -> tuple[list[np.ndarray], tasks.Task]:
    """Return the labels of each split, training first, and their task.

    A label is a number from 0, a name, a row of 0 and 1, or a collection of names or numbers.
    """
    given = None if class_names is None or isinstance(class_names, Mapping) else class_names
    names = None if given is None else list(map(str, given))
    bounds = np.cumsum([len(values) for values in splits])[:-1]
    if any(map(_has_collections, splits)):
        rows = [row if _is_collection(row) else [row] for values in splits for row in values]
        flat, names = _numbered(_checked([label for row in rows for label in row], task), names)
        labels = np.zeros((len(rows), len(names)), "uint8")
        labels[np.repeat(np.arange(len(rows)), list(map(len, rows))), flat] = 1
    else:
        columns = [_checked(values, task) for values in splits]
        if len({(column.dtype.kind == "U", column.shape[1:]) for column in columns}) > 1:
            raise ValueError("Expected the labels of every split to have one form.")
        labels = np.concatenate(columns)
        labels, names = (_numbered if labels.ndim == 1 else _columns)(labels, names)
    labels, kind = _for_task(labels, task, len(names))
    return np.split(labels, bounds), kind(names)


def _for_task(labels: np.ndarray, task: str | None, classes: int) -> tuple[np.ndarray, Any]:
    kind = tasks.named(task) if task else None
    if kind not in (None, tasks.Classification, tasks.MultiLabel):
        raise ValueError(
            f"These labels are classes of whole images, which do not fit task={task!r}."
        )
    if labels.ndim == 1:
        if kind is tasks.MultiLabel:
            return (labels[:, None] == np.arange(classes)).astype("uint8"), kind
        return labels, tasks.Classification
    counts = labels.sum(axis=1)
    if kind is tasks.MultiLabel or (kind is None and counts.max() > 1):
        return labels, tasks.MultiLabel
    if len(odd := np.flatnonzero(counts != 1)):
        raise ValueError(
            f"Expected one class for each image, but image {odd[0]} has {counts[odd[0]]}. Mend its "
            "label or, if that is meant, pass `task='multilabel'`."
        )
    return labels.argmax(axis=1), tasks.Classification


def _is_collection(row: Any) -> bool:
    return isinstance(row, list | tuple | set | frozenset) or np.ndim(row) > 0


def _has_collections(values: Any) -> bool:
    """Whether the rows list their classes, as against having a number for every class."""
    if getattr(values, "dtype", np.dtype(object)).kind != "O":
        return np.ndim(values) == 2 and np.shape(values)[1] > 1 and values.dtype.kind in "SU"
    rows = [row for row in getattr(values, "values", values) if _is_collection(row)]
    is_table = len(rows) == len(values) and len(set(map(len, rows))) == 1
    has_names = any(isinstance(label, str | bytes) for row in rows for label in row)
    has_sets = any(isinstance(row, set | frozenset) for row in rows)
    return bool(rows) and (has_names or has_sets or not is_table)


def _checked(values: Any, task: str | None) -> np.ndarray:
    """Return names as strings, or whole numbers."""
    labels = np.asarray(values)
    if labels.ndim == 2 and labels.shape[1] == 1 and task != "multilabel":
        labels = labels[:, 0]
    if labels.dtype.kind == "O":
        cells = [np.nan if label is None else label for label in labels.tolist()]
        is_numeric = all(isinstance(cell, numbers.Real) or _is_collection(cell) for cell in cells)
        labels = np.array(cells, "float64") if is_numeric else np.array(list(map(_text, cells)))
    if labels.ndim not in (1, 2):
        raise ValueError(
            f"Expected a label or a row for each image. Received shape {labels.shape}."
        )
    is_text = labels.dtype.kind in "SU"
    if is_text:
        distinct, inverse = np.unique(labels.ravel(), return_inverse=True)
        names = [composed(_text(name)) for name in distinct.tolist()]
        labels = np.array(names)[inverse]
        missing = np.array([name.strip().lower() in MISSING for name in names])[inverse]
    else:
        missing = np.isnan(labels).reshape(len(labels), -1).any(axis=1) if labels.size else labels
    if missing.any():
        raise ValueError(
            f"{missing.sum()} labels are missing, the first at position {missing.argmax()}. "
            "Label those images, or leave them out."
        )
    if is_text:
        return labels
    limit = _MAX_CLASSES if labels.ndim == 1 else 2
    if len(odd := labels[(labels < 0) | (labels >= limit) | (labels != np.round(labels + 0))]):
        raise ValueError(
            f"Expected labels to be names, whole numbers from 0 and under {_MAX_CLASSES:,}, or "
            f"rows of 0 and 1. Received: {odd[0]}, in values from {labels.min()} to {labels.max()}."
        )
    return labels.astype("int64" if labels.ndim == 1 else "uint8")


def _text(label: Any) -> str:
    return label.decode() if isinstance(label, bytes) else str(label)


def _numbered(labels: np.ndarray, names: list[str] | None) -> tuple[np.ndarray, list[str]]:
    if labels.dtype.kind != "U":
        names = names or list(map(str, range(labels.max(initial=-1) + 1)))
        if labels.max(initial=-1) >= len(names):
            raise ValueError(
                f"Expected labels under {len(names)}, the class count. Received: {labels.max()}"
            )
        return labels, names
    distinct, inverse = np.unique(labels, return_inverse=True)
    found = distinct.tolist()
    if names is None or (all(map(str.isdigit, found)) and not set(found) <= set(names)):
        return inverse, found  # any names are for the numbers, in their order
    places = {composed(name): number for number, name in enumerate(names)}
    if unknown := sorted(set(found) - set(places), key=natural):
        raise ValueError(f"These labels are not among the `class_names`: {unknown[:20]}")
    return np.array([places[name] for name in found])[inverse], names


def _columns(labels: np.ndarray, names: list[str] | None) -> tuple[np.ndarray, list[str]]:
    if names is not None and len(names) != labels.shape[1]:
        raise ValueError(
            f"Expected a name for each of {labels.shape[1]} classes. Received: {names}"
        )
    return labels, names or list(map(str, range(labels.shape[1])))
