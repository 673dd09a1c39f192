"""DeepLabV2 (Chen et al., 2017), for semantic segmentation."""

import dataclasses
from typing import Any

import keras
from keras import layers

from keras_ctx import _checks
from keras_ctx._fast_layers import Conv2D, Resizing
from keras_ctx._ops.tensors import Tensor
from keras_ctx.applications._assembly import assemble
from keras_ctx.applications._parts import channel_axis, output_dtype
from keras_ctx.applications._resnet import STAGE_DEPTHS, four_stage
from keras_ctx.layers import ResizeLike


def DeepLabV2(*args: Any, depth: int = 101, **kwargs: Any) -> keras.Model:
    """A ResNet at output stride 8 under an atrous pyramid. It gives class scores for each pixel.

    ImageNet weights fill the ResNet only. `classes` defaults to Pascal VOC's 21.

    Args:
        depth: The ResNet's: 18, 34, 50 or 101.
        *args, **kwargs: Those of `ResNet50`.
    """
    resnet = four_stage(_checks.choice("depth", depth, STAGE_DEPTHS), dilated_stages=(3, 4))
    architecture = dataclasses.replace(
        resnet,
        name=f"deeplabv2_resnet{depth}",
        head=_head,
        classes=21,
        has_imagenet_head=False,
    )
    return assemble(architecture, *args, **kwargs)


def _head(x: Tensor, images: Tensor, classes: int, activation: Any) -> Tensor:
    scores = [
        Conv2D(
            classes,
            3,
            padding="same",
            dilation_rate=rate,
            kernel_initializer=keras.initializers.RandomNormal(stddev=0.01),
            name=f"predictions_rate{rate}",
        )(x)
        for rate in (6, 12, 18, 24)
    ]
    x = layers.Add(name="predictions_sum", dtype=output_dtype())(scores)
    size = images.shape[1:3]
    options: dict[str, Any] = {"name": "predictions_resize", "dtype": output_dtype()}
    if None in size or channel_axis() != -1:
        x = ResizeLike(**options)(x, images)
    else:  # it saves as a stock layer, so that the plain network's file opens anywhere
        x = Resizing(*size, **options)(x)
    if activation == "softmax":
        return layers.Softmax(channel_axis(), name="predictions", dtype=output_dtype())(x)
    return layers.Activation(activation, name="predictions", dtype=output_dtype())(x)
