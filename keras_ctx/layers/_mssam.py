"""The multi-scale spatial aware module."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_ctx import _backend, _checks
from keras_ctx._ops import convolution
from keras_ctx._ops.tensors import Affine, Shape, Tensor, Weights, is_static, scaled
from keras_ctx.layers._multi_scale import MultiScaleBlock


@keras.saving.register_keras_serializable(package="keras_ctx")
class MSSAM(MultiScaleBlock):
    """Multi-scale spatial awareness (Bai and Chen, Context-Aware Residual Module).

    Two stages of parallel dilated 3x3 convolutions give a mask. The masked input is added to the
    input. At full width the block has 41 C^2 weights.

    Args:
        dilation_rates: The rate of each parallel convolution.
        width: Below 1, the branch runs on that fraction of the channels, between 1x1 projections.
        **kwargs: `identity_start`, `data_format` and Keras's own arguments.
    """

    key = "mssam"

    def __init__(
        self, dilation_rates: Sequence[int] = (1, 2), width: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(width, **kwargs)
        self.dilation_rates = _checks.integers("dilation_rates", dilation_rates)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "dilation_rates": tuple(self.dilation_rates)}

    def _branch_shapes(self, channels: int) -> dict[str, Shape]:
        return mssam_shapes(channels, self.dilation_rates)

    def _branch(self, u: Tensor, weights: Weights, gain: Tensor | None, training: bool) -> Tensor:
        return u * scaled(mask(u, weights, self.dilation_rates, training), gain)

    def _branch_view(self, u: Tensor, weights: Weights) -> dict[str, Tensor]:
        return {"mask": mask(u, weights, self.dilation_rates)}


def mssam_shapes(channels: int, rates: Sequence[int]) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for stage in ("ccb1", "ccb2"):
        shapes |= {f"{stage}_path{i}": (3, 3, channels, channels) for i in range(len(rates))}
        shapes[f"{stage}_fuse"] = (len(rates) * channels, channels)
    return {**shapes, "mask": (channels, channels)}


def mask(u: Tensor, weights: Weights, rates: Sequence[int], training: bool = False) -> Tensor:
    """Return the mask for (batch, H, W, C), of the same shape and in 0-1."""
    batch, height, width, channels = ops.shape(u)

    def paths(x: Tensor, stage: str) -> Tensor:
        outputs = []
        for index, rate in enumerate(rates):
            kernel, bias = weights[f"{stage}_path{index}"]
            y = convolution.convolve(x, kernel, rate, training)
            outputs.append(ops.relu(y + bias))
        return ops.concatenate(outputs, axis=-1)

    features = paths(_pointwise(weights["ccb1_fuse"], paths(u, "ccb1")), "ccb2")
    sizes = (batch, height, width)
    known = all(map(is_static, sizes))
    many_pixels = math.prod(sizes) > len(rates) * channels if known else training
    fuse, last = weights["ccb2_fuse"], weights["mask"]
    # On few pixels, merging the two kernels costs more than applying both.
    for layer in [fuse.then(last)] if many_pixels else [fuse, last]:
        features = _pointwise(layer, features)
    return ops.sigmoid(features)


def _pointwise(layer: Affine, x: Tensor) -> Tensor:
    """Among a GPU's convolutions, one more keeps their layout and fuses its bias."""
    if not (_backend.on_accelerator() or _backend.CONVERTING.get()):
        return layer(x)
    return ops.conv(x, layer.kernel[None, None], data_format="channels_last") + layer.bias
