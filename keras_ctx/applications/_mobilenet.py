"""MobileNet V1 (Howard et al., 2017)."""

import functools
from typing import Any

import keras
from keras import layers

from keras_ctx import _checks
from keras_ctx._ops.tensors import Tensor
from keras_ctx.applications._architecture import Architecture
from keras_ctx.applications._assembly import assemble
from keras_ctx.applications._imagenet import load_keras_twin
from keras_ctx.applications._parts import TENSORFLOW_NORM, channel_axis, classifier, norm

_STAGES = ((64, 1), (128, 2), (256, 2), (512, 6), (1024, 2))  # channels and blocks
_PUBLISHED_ALPHAS = (0.25, 0.5, 0.75, 1.0)
_PUBLISHED_SIDES = (128, 160, 192, 224)


def MobileNet(
    *args: Any, alpha: float = 1.0, depth_multiplier: int = 1, dropout: float = 1e-3, **kwargs: Any
) -> keras.Model:
    """MobileNet V1, with the weights of `keras.applications.MobileNet`.

    Args:
        alpha: Scales every channel count. ImageNet weights exist for 0.25, 0.5, 0.75 and 1.
        depth_multiplier: Depthwise filters per channel. ImageNet weights need 1.
        dropout: The rate before the classifier.
        *args, **kwargs: Those of `ResNet50`.
    """
    alpha = _checks.number("alpha", alpha, "[0.03125, inf)")
    depth_multiplier = _checks.integer("depth_multiplier", depth_multiplier)
    dropout = _checks.number("dropout", dropout, "[0, 1)")
    published = alpha in _PUBLISHED_ALPHAS and depth_multiplier == 1
    architecture = Architecture(
        name="mobilenet",
        body=functools.partial(_body, alpha=alpha, depth_multiplier=depth_multiplier),
        stem_is_in_weights=False,
        head=lambda x, _, classes, activation: classifier(x, classes, activation, dropout),
        standardizes=False,
        load_imagenet=functools.partial(_load, alpha) if published else None,
    )
    return assemble(architecture, *args, **kwargs)


def _body(x: Tensor, small_stem: bool, *, alpha: float, depth_multiplier: int) -> Tensor:
    def activate(x: Tensor, name: str, output_name: str | None = None) -> Tensor:
        x = norm(x, f"{name}_bn", TENSORFLOW_NORM)
        return layers.ReLU(6.0, name=output_name or f"{name}_relu")(x)

    stride = 1 if small_stem else 2
    x = layers.Conv2D(int(32 * alpha), 3, stride, "same", use_bias=False, name="stem_conv")(x)
    x = activate(x, "stem", "stem_out")
    for stage, (channels, depth) in enumerate(_STAGES):
        for block in range(1, depth + 1):
            name = f"stage{stage}_block{block}"
            stride, padding = (2, "valid") if stage and block == 1 else (1, "same")
            if stride == 2:
                x = layers.ZeroPadding2D(((0, 1), (0, 1)), name=f"{name}_pad")(x)
            x = layers.DepthwiseConv2D(
                3, stride, padding, depth_multiplier, use_bias=False, name=f"{name}_depthwise"
            )(x)
            x = activate(x, f"{name}_depthwise")
            x = layers.Conv2D(int(channels * alpha), 1, use_bias=False, name=f"{name}_conv")(x)
            x = activate(x, name, f"stage{stage}_out" if block == depth else f"{name}_out")
    return x


def _load(alpha: float, model: keras.Model, with_head: bool) -> None:
    sides = model.input_shape[1:3] if channel_axis() == -1 else model.input_shape[2:]
    side = sides[0] if sides[0] == sides[1] and sides[0] in _PUBLISHED_SIDES else 224
    shape = (side, side, 3) if channel_axis() == -1 else (3, side, side)
    load_keras_twin("MobileNet", model, with_head, alpha=alpha, input_shape=shape)
