"""Faster R-CNN's losses, which need the true boxes in the middle of the network.

Targets are (batch, M, 5): a box and its class, or `EMPTY` or `CROWD` in place of the class.
"""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_ctx import layers
from keras_ctx._ops import boxes
from keras_ctx._ops.tensors import Tensor
from keras_ctx.surgery import graph

EMPTY, CROWD = -1, -2
_ANCHORS, _REGIONS = 256, 64  # for each image, of which up to half are objects
_IN_A_CROWD = 0.5  # a candidate with this share of its area in a crowd teaches nothing


class Trainer(keras.Model):
    """Runs a detector on regions picked to teach it. It has the detector's variables alone."""

    def __init__(self, detector: keras.Model) -> None:
        super().__init__(name="trainer", dtype="float32")
        self.detector, self.built = detector, True

    def call(self, images: Tensor) -> Tensor:
        return images  # `compute_loss` has the targets, so it does the work

    def compute_loss(
        self, x: Tensor, y: Tensor, y_pred: Tensor, sample_weight: Any = None, training: bool = True
    ) -> Tensor:
        losses, lesson = [], {}

        def call(operation: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(operation, keras.layers.InputLayer) or "is_over" in lesson:
                return args[0]
            if isinstance(operation, layers.Proposals):
                losses.append(_anchor_loss(*operation.unpack(*args), y, operation.coding))
                lesson.update(_pick_regions(operation(*args), y))
                return lesson["regions"]
            if isinstance(operation, layers.Detections):
                losses.append(
                    _region_loss(
                        args[1], args[2], lesson, operation.coding, self.loss.class_weights
                    )
                )
                lesson["is_over"] = True
                return dict.fromkeys(("boxes", "classes", "scores"), losses[-1])
            if isinstance(operation, keras.Layer):
                kwargs["training"] = training
            return operation(*args, **kwargs)

        graph.replay(self.detector, x, call)
        return super().compute_loss(x, y, sum(losses), sample_weight, training)

    def save(self, *args: Any, **kwargs: Any) -> None:
        self.detector.save(*args, **kwargs)

    def save_weights(self, *args: Any, **kwargs: Any) -> None:
        self.detector.save_weights(*args, **kwargs)


class Computed(keras.losses.Loss):
    """Takes each image's loss as the trainer computed it, for Keras to weigh and average."""

    def __init__(self, class_weights: list[float] | None) -> None:
        super().__init__(name="detection", dtype="float32")
        self.class_weights = class_weights

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return y_pred


def _assign(candidates: Tensor, targets: Tensor, low: float, high: float, keeps_best: bool) -> Any:
    """Return each candidate's target, and 1 or 0 for whether it is an object, and is background."""
    true, kinds = targets[..., :4], targets[..., 4:]
    shared = boxes.intersection(true, candidates)
    overlaps = boxes.iou(true, candidates, shared) * ops.cast(kinds >= 0, "float32")
    index = boxes.match(overlaps, low, high, keeps_best)
    crowded = ops.max(shared * ops.cast(ops.equal(kinds, CROWD), "float32"), axis=1)
    is_clear = crowded < _IN_A_CROWD * boxes.area(candidates)  # which an empty box is not
    is_background = ops.logical_and(ops.equal(index, boxes.BACKGROUND), is_clear)
    flags = (ops.cast(flag, "float32") for flag in (index >= 0, is_background))
    return boxes.take(targets, ops.maximum(index, 0)), *flags


def _anchor_loss(
    anchors: Tensor, scores: Tensor, deltas: Tensor, targets: Tensor, coding: Any
) -> Tensor:
    """The paper samples anchors. Weighing them all gives the mean over such samples."""
    true, is_object, is_background = _assign(anchors, targets, 0.3, 0.7, keeps_best=True)
    objects, others = (
        ops.sum(flags, axis=1, keepdims=True) for flags in (is_object, is_background)
    )
    share = ops.minimum(objects / _ANCHORS, 0.5)
    positive = is_object * (share / ops.maximum(objects, 1.0))
    negative = is_background * ((1 - share) / ops.maximum(others, 1.0))
    errors = _smooth_l1(deltas - boxes.encode(true[..., :4], anchors, coding))
    return ops.sum(positive * (ops.softplus(-scores) + errors) + negative * ops.softplus(scores), 1)


def _pick_regions(proposals: Tensor, targets: Tensor) -> dict[str, Tensor]:
    true = targets[..., :4] * ops.cast(targets[..., 4:] >= 0, "float32")
    candidates = ops.concatenate([proposals, true], axis=1)
    matched, is_object, is_background = _assign(candidates, targets, 0.5, 0.5, keeps_best=False)
    # A fixed shuffle serves as the draw, since the candidates differ at every step.
    count = candidates.shape[1]
    draw = ops.convert_to_tensor(np.random.default_rng(0).permutation(count) / count, "float32")
    cutoff = ops.top_k(is_object * (1 + draw), min(_REGIONS // 2, count))[0][:, -1:]
    is_first = is_object * ops.cast(1 + draw >= cutoff, "float32")
    priority = draw + 2 * is_first + is_object + 2 * is_background
    picked = ops.cast(ops.top_k(priority, min(_REGIONS, count))[1], "int32")
    parts = {
        "regions": candidates,
        "true": matched,
        "is_object": is_object,
        "is_background": is_background,
    }
    return {name: boxes.take(values, picked) for name, values in parts.items()}


def _region_loss(
    logits: Tensor, deltas: Tensor, lesson: dict[str, Tensor], coding: Any, class_weights: Any
) -> Tensor:
    true, is_object, is_background = lesson["true"], lesson["is_object"], lesson["is_background"]
    regions, classes = true.shape[1], logits.shape[1] - 1
    logs = ops.reshape(ops.log_softmax(ops.cast(logits, "float32")), (-1, regions, classes + 1))
    own = (
        ops.one_hot(ops.cast(ops.maximum(true[..., 4], 0), "int32"), classes) * is_object[..., None]
    )
    deltas = ops.reshape(ops.cast(deltas, "float32"), (-1, regions, classes, 4))
    errors = _smooth_l1(deltas - boxes.encode(true[..., :4], lesson["regions"], coding)[:, :, None])
    if class_weights:
        own = ops.multiply(own, np.float32(class_weights))
    each = ops.sum(own * (errors - logs[..., :-1]), axis=2) - is_background * logs[..., -1]
    return ops.sum(each, axis=1) / ops.maximum(ops.sum(is_object + is_background, axis=1), 1.0)


def _smooth_l1(errors: Tensor, bend: float = 1 / 9) -> Tensor:
    sizes = ops.abs(errors)
    small = ops.minimum(sizes, bend)
    return ops.sum(small * small / (2 * bend) + sizes - small, axis=-1)
