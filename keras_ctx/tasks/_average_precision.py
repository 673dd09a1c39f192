"""Judging boxes. AP and AP50 are COCO's, from pycocotools."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_ctx.tasks._evaluation import Evaluation, Mistake, by_class, ratio

_SURE, _OVERLAP = 0.5, 0.5  # the score and the IoU at which the confusion matrix is counted


def judge_boxes(pairs: Sequence[tuple[Any, Any]], names: list[str]) -> Evaluation:
    """`pairs` has each image's true `Objects` and those `Found`."""
    confusion, mistakes = np.zeros((len(names) + 1,) * 2, "int64"), []
    for row, (true, found) in enumerate(pairs):
        actual, predicted = _paired(true, found, background=len(names))
        np.add.at(confusion, (actual, predicted), 1)
        if len(wrong := np.flatnonzero(actual != predicted)):
            score = len(wrong) / len(actual)
            mistakes.append(Mistake(row, _listed(actual, names), _listed(predicted, names), score))
    if not confusion[:-1].any():
        raise ValueError("These images have no objects to judge a detector on.")
    precisions = _precisions(pairs, len(names))
    ap, ap50 = precisions.mean(axis=0), precisions[0]
    hits, count = np.diag(confusion)[:-1], confusion.sum(axis=1)[:-1]
    return Evaluation(
        {"ap": float(np.nanmean(ap)), "ap50": float(np.nanmean(ap50))},
        by_class(
            names,
            ap50=ap50,
            ap=ap,
            recall=ratio(hits, count),
            precision=ratio(hits, confusion.sum(axis=0)[:-1]),
            count=count,
        ),
        confusion,
        sorted(mistakes, key=lambda mistake: -mistake.score),
        len(pairs),
    )


def _precisions(pairs: Sequence[tuple[Any, Any]], classes: int) -> np.ndarray:
    """Return the average precision at each of COCO's ten overlaps, for each class."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def indexed(side: int, extras: Any) -> Any:
        entries = [
            {
                "image_id": row,
                "category_id": int(label),
                "bbox": box.tolist(),
                **extras(pair[side], i),
            }
            for row, pair in enumerate(pairs)
            for i, (box, label) in enumerate(
                zip(_sized(pair[side].boxes), pair[side].classes, strict=True)
            )
        ]
        coco = COCO()
        coco.dataset = {
            "images": [{"id": row} for row in range(len(pairs))],
            "categories": [{"id": number} for number in range(classes)],
            "annotations": [entry | {"id": number} for number, entry in enumerate(entries, 1)],
        }
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        # A box whose area is out of range counts neither way, which is what "difficult" asks for.
        true = indexed(
            0, lambda x, i: {"iscrowd": int(x.is_crowd[i]), "area": 2 * x.is_difficult[i]}
        )
        judge = COCOeval(
            true, indexed(1, lambda x, i: {"score": float(x.scores[i]), "area": 0}), "bbox"
        )
        most = max(100, *(len(found.boxes) for _, found in pairs))
        judge.params.areaRng, judge.params.areaRngLbl, judge.params.maxDets = (
            [[0, 1]],
            ["all"],
            [most],
        )
        judge.evaluate()
        judge.accumulate()
    curves = judge.eval["precision"][..., 0, 0]
    return np.asarray(np.where(curves < 0, np.nan, curves).mean(axis=1))


def _paired(true: Any, found: Any, background: int) -> tuple[np.ndarray, np.ndarray]:
    """Match sure boxes to objects of any class, best first. Return each pair's two classes."""
    from pycocotools import mask

    is_free, is_ignored = np.ones(len(true.boxes), bool), true.is_crowd | true.is_difficult
    sure, pairs = np.flatnonzero(found.scores >= _SURE), []
    overlaps = mask.iou(
        _sized(found.boxes[sure]), _sized(true.boxes), true.is_crowd.astype("uint8")
    )
    for index, row in zip(sure, np.reshape(overlaps, (len(sure), len(is_free))), strict=True):
        is_same = true.classes == found.classes[index]
        fits = (row + is_same) * (row >= _OVERLAP) * is_free * ~is_ignored
        if fits.any():
            is_free[fits.argmax()] = False
            pairs.append((true.classes[fits.argmax()], found.classes[index]))
        elif not (is_ignored & (row >= _OVERLAP)).any():
            pairs.append((background, found.classes[index]))
    pairs += [(label, background) for label in true.classes[is_free & ~is_ignored]]
    actual, predicted = np.array(pairs, int).reshape(-1, 2).T
    return actual, predicted


def _listed(classes: np.ndarray, names: list[str]) -> str:
    counts = np.bincount(classes, minlength=len(names))
    return (
        ", ".join(f"{n} {name}" for n, name in zip(counts, names, strict=False) if n) or "nothing"
    )


def _sized(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).astype("float64")
