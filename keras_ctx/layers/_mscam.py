"""The multi-scale channel attention module."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_ctx import _backend, _checks
from keras_ctx._ops import resample
from keras_ctx._ops.tensors import Shape, Size, Tensor, Weights, dense, is_static, scaled
from keras_ctx.layers._kernel_block import MIN_HIDDEN
from keras_ctx.layers._multi_scale import MultiScaleBlock
from keras_ctx.layers._squeeze_excite import excitation, excitation_shapes


@keras.saving.register_keras_serializable(package="keras_ctx")
class MSCAM(MultiScaleBlock):
    """Multi-scale channel attention (Bai and Chen, Context-Aware Residual Module).

    Squeeze-and-excitation runs on the map and on pooled copies of it. A 1x1 convolution fuses
    the results, which are added to the input.

    Args:
        reduction: Each excitation has `C // reduction` hidden units.
        grids: The side of each pooled copy.
        width: Below 1, the branch runs on that fraction of the channels, between 1x1 projections.
        min_hidden: The fewest hidden units. 1 is the papers' form, whose narrowest layers die.
        **kwargs: `identity_start`, `data_format` and Keras's own arguments.
    """

    key = "mscam"

    def __init__(
        self,
        reduction: int = 16,
        grids: Sequence[int] = (2, 4),
        width: float = 1.0,
        *,
        min_hidden: int = MIN_HIDDEN,
        **kwargs: Any,
    ) -> None:
        super().__init__(width, **kwargs)
        self.reduction = _checks.integer("reduction", reduction)
        self.min_hidden = _checks.integer("min_hidden", min_hidden)
        self.grids = _checks.integers("grids", grids)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "reduction": self.reduction,
            "min_hidden": self.min_hidden,
            "grids": tuple(self.grids),
        }

    def _branch_shapes(self, channels: int) -> dict[str, Shape]:
        return mscam_shapes(channels, self.reduction, self.min_hidden, self.grids)

    def _branch(self, u: Tensor, weights: Weights, gain: Tensor | None, training: bool) -> Tensor:
        if training or is_static(u.shape[0]) or _backend.CONVERTING.get():
            return mscam(u, weights, self.grids, gain)
        # LiteRT's converter makes an empty tensor of a closed gate times the scales of an unknown
        # batch. It handles the gate at the very end.
        return scaled(mscam(u, weights, self.grids, gain=None), gain)

    def _branch_view(self, u: Tensor, weights: Weights) -> dict[str, Tensor]:
        return {"channel_weights": channel_weights(u, weights, self.grids)}


def mscam_shapes(
    channels: int, reduction: int, min_hidden: int, grids: Sequence[int]
) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for level in range(1 + len(grids)):
        shapes |= excitation_shapes(channels, reduction, min_hidden, f"level{level}_")
    return {**shapes, "fuse": ((1 + len(grids)) * channels, channels)}


def channel_weights(x: Tensor, weights: Weights, grids: Sequence[int]) -> Tensor:
    """Return (batch, levels, C), the full-size level first."""
    return _excite(x, ops.shape(x)[1:3], weights, grids)[1]


def mscam(x: Tensor, weights: Weights, grids: Sequence[int], gain: Tensor | None) -> Tensor:
    """Return the branch times `gain`.

    The 1x1 convolution commutes with resizing, so each level meets its slice of the kernel at
    whichever size is smaller, and the levels are never concatenated.
    """
    batch, height, width, channels = shape = ops.shape(x)
    pixels = height * width if is_static(height) and is_static(width) else None
    if pixels and _backend.CONVERTING.get():
        return _in_plain_operations(x, weights, grids, gain)
    size, x = (height, width), ops.reshape(x, (batch, height * width, channels))
    pooled, scales = _excite(x, size, weights, grids)
    scales = ops.split(scaled(scales, gain), 1 + len(grids), axis=1)
    kernels = ops.split(weights["fuse"].kernel, len(scales), axis=0)

    if pixels is not None and pixels > channels:  # then the kernel is smaller than the map
        total = ops.matmul(x, ops.transpose(scales[0], (0, 2, 1)) * kernels[0])
    else:
        total = dense(x * scales[0], kernels[0])

    coarse_grids, coarse = [], []
    for grid, level, scale, kernel in zip(grids, pooled, scales[1:], kernels[1:], strict=True):
        if pixels is None or grid**2 < pixels:
            coarse_grids.append(grid)
            coarse.append(dense(level * scale, kernel))
        else:
            total += dense(resample.from_pyramid([level * scale], (grid,), size), kernel)
    bias = scaled(weights["fuse"].bias, gain)
    if coarse:
        coarse[0] += bias  # resizing keeps a constant
    total += resample.from_pyramid(coarse, tuple(coarse_grids), size) if coarse else bias
    return ops.reshape(total, shape)


def _in_plain_operations(
    x: Tensor, weights: Weights, grids: Sequence[int], gain: Tensor | None
) -> Tensor:
    """As `mscam`, in the pooling, convolution and resizing that every runtime has in int8."""
    _, height, width, channels = x.shape
    pooled = (ops.reshape(resample.to_grid(x, (n, n)), (-1, n, n, channels)) for n in grids)
    kernel, bias = weights["fuse"].times(gain)
    parts = []
    for index, level in enumerate((x, *pooled)):
        logits = excitation(ops.mean(level, axis=(1, 2)), weights, f"level{index}_")
        level = level * ops.reshape(ops.sigmoid(logits), (-1, 1, 1, channels))
        own = kernel[None, None, index * channels : (index + 1) * channels]
        y = ops.conv(level, own, data_format="channels_last")
        parts.append(
            ops.image.resize(y, (height, width), data_format="channels_last") if index else y + bias
        )
    return sum(parts[1:], parts[0])


def _excite(
    x: Tensor, size: Sequence[Size], weights: Weights, grids: Sequence[int]
) -> tuple[list[Tensor], Tensor]:
    """Return the pooled levels, and the (batch, levels, C) weights of the map and of each."""
    levels = resample.to_pyramid(x, size, (1, *grids))
    states = ops.stack([ops.mean(level, axis=1) for level in levels])
    for part, activation in (("squeeze", ops.relu), ("excite", ops.sigmoid)):
        kernels, biases = zip(
            *(weights[f"level{i}_{part}"] for i in range(len(levels))), strict=True
        )
        states = activation(ops.matmul(states, ops.stack(kernels)) + ops.stack(biases)[:, None])
    return levels[1:], ops.transpose(states, (1, 0, 2))
