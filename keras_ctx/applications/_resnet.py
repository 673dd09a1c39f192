"""ResNets (He et al., 2016): torchvision's four-stage ones, and three-stage ones for CIFAR."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

from keras_ctx import _checks
from keras_ctx._ops.tensors import Tensor
from keras_ctx.applications._architecture import Architecture
from keras_ctx.applications._assembly import assemble, constructor
from keras_ctx.applications._imagenet import load_timm_resnet
from keras_ctx.applications._parts import TORCH_NORM, channel_axis, he_conv, norm
from keras_ctx.surgery.card import Card

STAGE_DEPTHS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}


def _stem(x: Tensor, filters: int, small: bool) -> Tensor:
    x = he_conv(x, filters, 3 if small else 7, "stem_conv", stride=1 if small else 2)
    x = layers.ReLU(name="stem_out" if small else "stem_relu")(norm(x, "stem_bn", TORCH_NORM))
    if small:
        return x
    return layers.MaxPooling2D(3, 2, name="stem_out")(layers.ZeroPadding2D(1, name="stem_pad")(x))


def _block(
    x: Tensor,
    filters: int,
    bottleneck: bool,
    stride: int,
    rates: tuple[int, int],
    name: str,
    output_name: str,
) -> Tensor:
    """`rates` are the dilations of the convolution that takes the stride, and of any after it."""
    if bottleneck:
        plan = [(filters, 1, 1, 1), (filters, 3, stride, rates[0]), (4 * filters, 1, 1, 1)]
    else:
        plan = [(filters, 3, stride, rates[0]), (filters, 3, 1, rates[1])]
    branch = x
    for index, (channels, size, step, rate) in enumerate(plan, start=1):
        branch = he_conv(branch, channels, size, f"{name}_conv{index}", step, rate)
        if index < len(plan):
            branch = norm(branch, f"{name}_bn{index}", TORCH_NORM)
            branch = layers.ReLU(name=f"{name}_relu{index}")(branch)
    branch = norm(branch, f"{name}_branch", TORCH_NORM)
    if stride > 1 or x.shape[channel_axis()] != channels:
        x = he_conv(x, channels, 1, f"{name}_shortcut_conv", stride)
        x = norm(x, f"{name}_shortcut_bn", TORCH_NORM)
    return layers.ReLU(name=output_name)(layers.Add(name=f"{name}_add")([x, branch]))


def _body(
    x: Tensor,
    small_stem: bool,
    *,
    stem_filters: int,
    filters: int,
    depths: Sequence[int],
    bottleneck: bool = False,
    dilated_stages: Sequence[int] = (),
) -> Tensor:
    x, rate = _stem(x, stem_filters, small_stem), 1
    for stage, depth in enumerate(depths, start=1):
        for block in range(1, depth + 1):
            stride = 2 if stage > 1 and block == 1 else 1
            rates = (rate, rate)
            if stage in dilated_stages:
                rates, rate, stride = (rate, rate * stride), rate * stride, 1
            name = f"stage{stage}_block{block}"
            output_name = f"stage{stage}_out" if block == depth else f"{name}_out"
            x = _block(x, filters * 2 ** (stage - 1), bottleneck, stride, rates, name, output_name)
    return x


def four_stage(depth: int, dilated_stages: Sequence[int] = ()) -> Architecture:
    depths = STAGE_DEPTHS[depth]
    return Architecture(
        name=f"resnet{depth}",
        body=functools.partial(
            _body,
            stem_filters=64,
            filters=64,
            depths=depths,
            bottleneck=depth >= 50,
            dilated_stages=dilated_stages,
        ),
        imagenet_card=Card(crop=0.95, interpolation="bicubic"),
        load_imagenet=functools.partial(load_timm_resnet, depth),
    )


def _three_stage(name: str, depth: int, width: int, stem_filters: int) -> Architecture:
    depths = [(depth - 2) // 6] * 3
    return Architecture(
        name=name,
        body=functools.partial(_body, stem_filters=stem_filters, filters=16 * width, depths=depths),
        size=32,
    )


def CifarResNet(depth: int = 20, width: int = 1, *args: Any, **kwargs: Any) -> keras.Model:
    """A three-stage ResNet of `depth` 6n + 2, with 16, 32 and 64 channels times `width`.

    The other arguments are those of `ResNet20`.
    """
    width = _checks.integer("width", width)
    if _checks.integer("depth", depth, least=8) % 6 != 2:
        _checks.reject("depth", "6n + 2, such as 8, 14 or 20", depth)
    name = f"resnet{depth}" if width == 1 else f"resnet{depth}x{width}"
    return assemble(_three_stage(name, depth, width, 16 * width), *args, **kwargs)


ResNet18 = constructor("ResNet18", "ResNet-18, with timm's `a1_in1k` weights.", four_stage(18))
ResNet34 = constructor("ResNet34", "ResNet-34, with timm's `a1_in1k` weights.", four_stage(34))
ResNet50 = constructor("ResNet50", "ResNet-50, with timm's `a1_in1k` weights.", four_stage(50))
ResNet101 = constructor("ResNet101", "ResNet-101, with timm's `a1_in1k` weights.", four_stage(101))
ResNet20 = constructor("ResNet20", "ResNet-20 for CIFAR.", _three_stage("resnet20", 20, 1, 16))
ResNet56 = constructor("ResNet56", "ResNet-56 for CIFAR.", _three_stage("resnet56", 56, 1, 16))
ResNet110 = constructor("ResNet110", "ResNet-110 for CIFAR.", _three_stage("resnet110", 110, 1, 16))
WideResNet = constructor(
    "WideResNet", "ResNet-20 at ten times the width.", _three_stage("wide_resnet", 20, 10, 16)
)
