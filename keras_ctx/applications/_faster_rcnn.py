"""Faster R-CNN (Ren et al., 2015), for object detection."""

import dataclasses
import functools
import os
from typing import Any

import keras
from keras import layers

from keras_ctx import _checks
from keras_ctx._ops.tensors import Shape, Tensor
from keras_ctx.applications._assembly import assemble
from keras_ctx.applications._parts import HEAD, output_dtype
from keras_ctx.applications._resnet import STAGE_DEPTHS, four_stage
from keras_ctx.applications._weight_files import WeightFile
from keras_ctx.layers import Detections, Proposals, ResizeLike, RoIAlign
from keras_ctx.surgery.insertion import BlockLike, Sites

_STRIDE, _SIZES, _RATIOS = 8, (16, 32, 64, 128, 256), (0.5, 1.0, 2.0)
_VOC_CLASSES = 20


def FasterRCNN(
    depth: int = 50,
    input_shape: Shape = (512, 512, 3),
    classes: int | None = None,
    context: BlockLike | None = None,
    *,
    weights: str | os.PathLike[str] | None = "imagenet",
    context_after: Sites | None = None,
    proposals: int = 200,
    detections: int = 100,
    name: str | None = None,
) -> keras.Model:
    """A detector on a ResNet, whose last three stages are merged into one map at stride 8.

    It takes RGB in 0-255, and gives a dict of `boxes` (left, top, right and bottom, in the input's
    pixels), `classes` and `scores`. ImageNet weights fill the ResNet only: train the rest with
    `recipes.fit`.

    Args:
        depth: The ResNet's: 18, 34, 50 or 101.
        input_shape: (height, width, channels), all known.
        classes: How many there are, without the background. The default is a file's, or 20.
        context: A block for the pooled regions, at the site `"regions"`.
        weights, context_after, name: As in `ResNet50`.
        proposals: How many regions of each image the box head judges.
        detections: The most objects that it finds in an image.

    Example:

    >>> model = applications.FasterRCNN(18, (96, 128, 3), classes=3, context="c3", weights=None)
    >>> model.output["boxes"].shape
    (None, 100, 4)
    """
    resnet = four_stage(_checks.choice("depth", depth, STAGE_DEPTHS))
    if keras.config.image_data_format() != "channels_last":
        raise ValueError("FasterRCNN needs Keras's image data format to be 'channels_last'.")
    _checks.integers("input_shape", input_shape)
    if classes is None and weights not in (None, "imagenet"):
        classes = (
            WeightFile(weights).shapes.get(f"{HEAD}_classes", [(_VOC_CLASSES + 1,)])[0][-1] - 1
        )
    counts = _checks.integer("proposals", proposals), _checks.integer("detections", detections)
    architecture = dataclasses.replace(
        resnet,
        name=f"faster_rcnn_resnet{depth}",
        head=functools.partial(_head, 128 if depth < 50 else 256, *counts),
        classes=_VOC_CLASSES,
        has_imagenet_head=False,
    )
    options: dict[str, Any] = {"context": context, "context_after": context_after, "name": name}
    return assemble(
        architecture, True, weights, None, input_shape, classes=classes, stem="imagenet", **options
    )


def _head(
    width: int, proposals: int, detections: int, x: Tensor, images: Tensor, classes: int, _: Any
) -> Tensor:
    def last(kind: Any, *args: Any, name: str, deviation: float = 0.01) -> keras.Layer:
        initializer = keras.initializers.RandomNormal(stddev=deviation)
        return kind(
            *args, kernel_initializer=initializer, name=f"{HEAD}_{name}", dtype=output_dtype()
        )

    backbone, size = keras.Model(images, x), images.shape[1:3]
    x = layers.Conv2D(width, 1, name=f"{HEAD}_stage4")(x)
    for stage in (3, 2):
        finer = backbone.get_layer(f"stage{stage}_out").output
        finer = layers.Conv2D(width, 1, name=f"{HEAD}_stage{stage}")(finer)
        coarse = ResizeLike(name=f"{HEAD}_resize{stage}")(x, finer)
        x = layers.Add(name=f"{HEAD}_merge{stage}")([finer, coarse])
    features = layers.Conv2D(width, 3, padding="same", activation="relu", name=f"{HEAD}_features")(
        x
    )

    x = layers.Conv2D(width, 3, padding="same", activation="relu", name=f"{HEAD}_proposing")(
        features
    )
    x = last(layers.Conv2D, 5 * len(_SIZES) * len(_RATIOS), 1, name="anchors")(x)
    regions = Proposals(size, _STRIDE, _SIZES, _RATIOS, proposals, name="proposals")(x)

    x = layers.Flatten(name="flatten")(RoIAlign(_STRIDE, name="regions")(features, regions))
    for number in (1, 2):
        x = layers.Dense(4 * width, "relu", name=f"{HEAD}_dense{number}")(x)
    logits = last(layers.Dense, classes + 1, name="classes")(x)
    deltas = last(layers.Dense, 4 * classes, name="deltas", deviation=0.001)(x)
    return Detections(size, classes, detections, name="detections")(regions, logits, deltas)
