"""Class activation maps: CAM (Zhou et al., 2016) and Grad-CAM (Selvaraju et al., 2017)."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_ctx import _backend, _checks
from keras_ctx._backend import SMALLEST_BATCH
from keras_ctx._ops import resample
from keras_ctx._ops.tensors import Tensor
from keras_ctx.surgery import ends, graph, probe, subclasses

_LINEAR = (
    layers.GlobalAveragePooling2D,
    layers.Dense,
    layers.Conv2D,
    layers.Activation,
    layers.Dropout,
    layers.Flatten,
    layers.Reshape,
    layers.Identity,
    layers.BatchNormalization,
)


def class_activation_map(
    model: keras.Model,
    images: Any,
    classes: Any = None,
    *,
    method: str = "grad_cam",
    layer: str | None = None,
    batch_size: int | None = None,
) -> np.ndarray:
    """Return where each image supports a class: (batch, height, width) in 0-1, at the images' size.

    Args:
        model: A classifier with one output.
        images: A batch of inputs for it.
        classes: One class index, or one for each image. The default is each image's prediction.
            A head of one unit has two classes, and the unit stands for class 1.
        method: `"grad_cam"` keeps the positive evidence and works with any head. `"cam"` spreads
            the whole range over 0-1, and needs average pooling and a linear head.
        layer: The feature map to read. The default is the last one larger than 1x1.
        batch_size: How many images to run at once. The default is 16, or up to 128 small ones.

    Example:

    >>> model = applications.ResNet20(weights="cifar100")
    >>> images = data.read_images(["photos/cat/0.jpg"], 32)
    >>> analysis.class_activation_map(model, images).shape
    (1, 32, 32)
    """
    _checks.choice("method", method, ("grad_cam", "cam"))

    def combine(evidence: Tensor, _: Tensor) -> Tensor:
        return ops.sum(evidence, axis=3, keepdims=True)

    is_cam = method == "cam"
    maps = _maps(model, images, classes, layer, batch_size, combine, linear_head=is_cam)
    return _unit_range(maps[:, 0], floor=None if is_cam else 0.0)


def top_channels(
    model: keras.Model,
    images: Any,
    classes: Any = None,
    *,
    count: int = 4,
    layer: str | None = None,
    batch_size: int | None = None,
) -> np.ndarray:
    """Return the maps of the `count` channels that add most to a class, strongest first.

    The result is (batch, count, height, width) in 0-1. The rest is as in `class_activation_map`.
    """
    _checks.integer("count", count)

    def combine(evidence: Tensor, features: Tensor) -> Tensor:
        if count > features.shape[3]:
            _checks.reject("count", f"at most the layer's {features.shape[3]} channels", count)
        best = ops.top_k(ops.sum(evidence, axis=(1, 2)), count)[1]
        return ops.einsum("bhwc,bkc->bhwk", features, ops.one_hot(best, features.shape[3]))

    return _unit_range(_maps(model, images, classes, layer, batch_size, combine), floor=None)


def _maps(
    model: keras.Model,
    images: Any,
    classes: Any,
    layer: str | None,
    batch_size: int | None,
    combine: Callable[[Tensor, Tensor], Tensor],
    linear_head: bool = False,
) -> np.ndarray:
    """Return `combine(weighted features, features)` as (batch, maps, height, width)."""
    model = subclasses.with_preprocessor(model)
    inputs, layout = probe.as_batch(images), graph.data_format(model)
    first = next(x for x in keras.tree.flatten(inputs) if x.ndim == 4)
    calls = probe.shapes(model, probe.rows(inputs, slice(SMALLEST_BATCH)))
    if len(calls[-1][2]) != 2 or len(keras.tree.flatten(getattr(model, "outputs", None))) > 1:
        raise ValueError(
            f"Expected a model with one output of (batch, classes). Received: {calls[-1][2]}"
        )
    position = _position(model, calls, layer, layout)
    target, _, shape = calls[position]
    head = [op for op, *_ in calls[position + 1 :] if not isinstance(op, keras.Model)]
    scores = ends.scores(model, first.shape[1:])
    if linear_head:
        _require_linear(head, [operation for operation, *_ in scores.changes])

    def measure(batch: Any) -> Tensor:
        x, wanted = batch["inputs"], batch["classes"]

        def score(nudge: Tensor) -> tuple[Tensor, Tensor]:
            features = []

            def tap(operation: Any, call: Any, *args: Any, **kwargs: Any) -> Any:
                output = call(*args, **kwargs)
                if operation is target:
                    features.append(output)
                    return output + ops.cast(nudge, output.dtype)
                return output

            logits = ops.cast(keras.tree.flatten(probe.run(model, x, tap))[0], "float32")
            if logits.shape[1] == 1:  # evidence against the unit is evidence for the first class
                logits = ops.concatenate([-logits, logits], axis=1)
            chosen = ops.where(wanted < 0, ops.cast(ops.argmax(logits, axis=1), "int32"), wanted)
            return ops.sum(logits * ops.one_hot(chosen, logits.shape[1])), features[0]

        gradient, features = _backend.gradient(score, ops.zeros((wanted.shape[0], *shape[1:])))
        gradient, features = (probe.channels_last(t, layout) for t in (gradient, features))
        maps = combine(features * ops.mean(gradient, axis=(1, 2), keepdims=True), features)
        size = first.shape[1:3] if layout == "channels_last" else first.shape[2:]
        flat = ops.reshape(maps, (maps.shape[0], -1, maps.shape[3]))
        return ops.transpose(resample.from_grid(flat, maps.shape[1:3], size), (0, 3, 1, 2))

    batches = {"inputs": inputs, "classes": _classes(classes, len(first), max(2, calls[-1][2][1]))}
    with scores.as_logits():  # a saturated softmax or sigmoid has no gradient
        maps = np.asarray(probe.in_batches(model, measure, batches, batch_size))
    if scores.kind is None and not maps.any(axis=(1, 2, 3)).all():
        raise ValueError(
            f"The output of {model.name!r} has no gradient, and its graph does not show a softmax "
            "or sigmoid to take out. Pass a model that ends in its logits."
        )
    return maps


def _position(model: keras.Model, calls: list[Any], layer: str | None, layout: str) -> int:
    """Return the index in `calls` of the feature map to read."""
    sides = slice(1, 3) if layout == "channels_last" else slice(2, 4)
    maps = [i for i, (*_, shape) in enumerate(calls) if len(shape) == 4 and max(shape[sides]) > 1]
    if layer is not None:
        wanted = probe.find(model, layer)
        maps = [index for index in maps if calls[index][0] is wanted]
    if not maps:
        raise ValueError(f"Expected {layer or model.name!r} to have a feature map larger than 1x1.")
    operation = calls[maps[-1]][0]
    if sum(call[0] is operation for call in calls) > 1:
        raise ValueError(f"{operation.name!r} is called more than once. Name another with `layer`.")
    return maps[-1]


def _classes(classes: Any, count: int, limit: int) -> np.ndarray:
    """Return one class for each image, with -1 standing for the predicted one."""
    if classes is None:
        return np.full(count, -1, "int32")
    wanted = np.asarray(classes)
    is_indices = wanted.dtype.kind in "iu" and wanted.shape in ((), (count,))
    if not is_indices or wanted.min() < 0 or wanted.max() >= limit:
        _checks.reject("classes", f"one index under {limit}, or {count} of them", classes)
    return np.broadcast_to(wanted, count).astype("int32")


def _require_linear(head: list[keras.Operation], squashers: list[keras.Operation]) -> None:
    is_pooled = any(isinstance(operation, layers.GlobalAveragePooling2D) for operation in head)
    for operation in head:
        activation = getattr(operation, "activation", keras.activations.linear)
        is_linear = isinstance(operation, _LINEAR) and activation is keras.activations.linear
        if not (is_pooled and (is_linear or operation in squashers)):
            raise ValueError(
                "CAM needs global average pooling and a linear head after the feature map. "
                f"This model has {[op.name for op in head]}: use `method='grad_cam'`."
            )


def _unit_range(maps: np.ndarray, floor: float | None) -> np.ndarray:
    """Scale each map to 0-1, from `floor` or from its own minimum. A flat map becomes zeros."""
    low = maps.min(axis=(-2, -1), keepdims=True) if floor is None else floor
    maps = np.maximum(maps - low, 0)
    return np.asarray(maps / np.maximum(maps.max(axis=(-2, -1), keepdims=True), 1e-30))
