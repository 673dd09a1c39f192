"""Xception (Chollet, 2017)."""

import functools
from collections.abc import Sequence

from keras import layers

from keras_ctx._ops.tensors import Tensor
from keras_ctx.applications._architecture import Architecture
from keras_ctx.applications._assembly import constructor
from keras_ctx.applications._imagenet import load_keras_twin
from keras_ctx.applications._parts import TENSORFLOW_NORM, norm


def _separable(x: Tensor, filters: Sequence[int], name: str, first_relu: bool = True) -> Tensor:
    for index, channels in enumerate(filters, start=1):
        if first_relu or index > 1:
            x = layers.ReLU(name=f"{name}_relu{index}")(x)
        x = layers.SeparableConv2D(
            channels, 3, padding="same", use_bias=False, name=f"{name}_conv{index}"
        )(x)
        x = norm(x, f"{name}_bn{index}", TENSORFLOW_NORM)
    return x


def _reducing_block(
    x: Tensor, filters: Sequence[int], name: str, stride: int = 2, output_name: str | None = None
) -> Tensor:
    shortcut = layers.Conv2D(filters[-1], 1, stride, use_bias=False, name=f"{name}_shortcut_conv")(
        x
    )
    shortcut = norm(shortcut, f"{name}_shortcut_bn", TENSORFLOW_NORM)
    x = _separable(x, filters, name, first_relu=name != "stage1_block1")  # the stem ends in one
    x = layers.MaxPooling2D(3, stride, "same", name=f"{name}_pool")(x)
    return layers.Add(name=output_name or f"{name}_out")([x, shortcut])


def _body(x: Tensor, small_stem: bool) -> Tensor:
    stride, padding = (1, "same") if small_stem else (2, "valid")
    x = layers.Conv2D(32, 3, stride, padding, use_bias=False, name="stem_conv1")(x)
    x = layers.ReLU(name="stem_relu")(norm(x, "stem_bn1", TENSORFLOW_NORM))
    x = layers.Conv2D(64, 3, 1, padding, use_bias=False, name="stem_conv2")(x)
    x = layers.ReLU(name="stem_out")(norm(x, "stem_bn2", TENSORFLOW_NORM))

    # The stages are the paper's entry, middle and exit flows.
    x = _reducing_block(x, (128, 128), "stage1_block1")
    x = _reducing_block(x, (256, 256), "stage1_block2")
    x = _reducing_block(x, (728, 728), "stage1_block3", stride, "stage1_out")
    for block in range(1, 9):
        name = f"stage2_block{block}"
        add = layers.Add(name="stage2_out" if block == 8 else f"{name}_out")
        x = add([_separable(x, (728, 728, 728), name), x])
    x = _reducing_block(x, (728, 1024), "stage3_block1")
    x = _separable(x, (1536, 2048), "stage3_block2", first_relu=False)
    return layers.ReLU(name="stage3_out")(x)


Xception = constructor(
    "Xception",
    "Xception, with the weights of `keras.applications.Xception`.",
    Architecture(
        name="xception",
        body=_body,
        stem_is_in_weights=False,
        size=299,
        standardizes=False,
        load_imagenet=functools.partial(load_keras_twin, "Xception"),
    ),
)
