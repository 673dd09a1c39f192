"""The cross-channel communication block."""

import math
from typing import Any

import keras
from keras import ops

from keras_ctx import _backend, _checks
from keras_ctx._ops import messages, resample
from keras_ctx._ops.tensors import (
    Affine,
    Shape,
    Tensor,
    Weights,
    append_ones,
    dense,
    mix,
    scaled,
    swap,
)
from keras_ctx.layers._kernel_block import MIN_HIDDEN, KernelBlock

_LARGEST_SIDE = 28
_UNKNOWN_SIDE = 14
_STANDARD_DEVIATION = 2.0
_FLOAT16_HEADROOM = 16.0


@keras.saving.register_keras_serializable(package="keras_ctx")
class C3(KernelBlock):
    """Cross-channel communication (Yang et al., NeurIPS 2019).

    Each channel is pooled to a grid and encoded, receives a weighted mean of the channels whose
    mean response is near its own, and is decoded and added to the input. The weights do not
    depend on the number of channels. Inputs may have extra leading axes, such as a detector's
    (batch, regions, 7, 7, C).

    Args:
        reduction: The encoder and decoder narrow the grid's cells by this factor.
        grid: An int or (height, width). `None` takes the map's own size with each side capped at
            28, and 14 for a side unknown at build. The weights then serve any input size.
        encoder_decoder: `False` passes messages on the pooled maps themselves.
        message_passing: `False` decodes each channel's own code.
        standardize: Whether to scale the channel means to a standard deviation of 2 before
            comparing them, so that the attention cannot go uniform. Not in the paper.
        min_hidden: The fewest hidden units. 1 is the papers' form, whose narrowest layers die.
        **kwargs: `identity_start`, `data_format` and Keras's own arguments.
    """

    key = "c3"
    takes_leading_axes = True

    def __init__(
        self,
        reduction: int = 8,
        grid: int | tuple[int, int] | None = None,
        encoder_decoder: bool = True,
        message_passing: bool = True,
        *,
        standardize: bool = False,
        min_hidden: int = MIN_HIDDEN,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.reduction = _checks.integer("reduction", reduction)
        self.min_hidden = _checks.integer("min_hidden", min_hidden)
        self.grid: Any = None if grid is None else _checks.size("grid", grid)
        self.encoder_decoder = _checks.flag("encoder_decoder", encoder_decoder)
        self.message_passing = _checks.flag("message_passing", message_passing)
        self.standardize = _checks.flag("standardize", standardize)
        if standardize and not message_passing:
            _checks.reject("standardize", "False when `message_passing` is False", standardize)

    def build(self, input_shape: Shape) -> None:
        sides = input_shape[1:3]
        self.grid = self.grid or tuple(min(s or _UNKNOWN_SIDE, _LARGEST_SIDE) for s in sides)
        super().build(input_shape)

    def get_config(self) -> dict[str, Any]:
        config = {
            "reduction": self.reduction,
            "min_hidden": self.min_hidden,
            "grid": self.grid and tuple(self.grid),
            "encoder_decoder": self.encoder_decoder,
            "message_passing": self.message_passing,
            "standardize": self.standardize,
        }
        return {**super().get_config(), **config}

    def _kernel_shapes(self, channels: int) -> dict[str, Shape]:
        if not self.encoder_decoder:
            return {}
        cells = math.prod(self.grid)
        hidden = max(self.min_hidden, cells // self.reduction)
        return {
            "encoder_in": (cells, hidden),
            "encoder_out": (hidden, cells),
            "decoder_in": (cells, hidden),
            "decoder_out": (hidden, cells),
        }

    def _forward(self, x: Tensor, weights: Weights, gain: Tensor | None, training: bool) -> Tensor:
        # Messages are means, so they commute with the encoder's second layer. They are passed on
        # its narrow hidden state, and that layer merges with the decoder's first.
        # A sum over the cells can pass float16's range, so there the states are kept in a larger
        # unit. ReLUs and means commute with that.
        is_half = self.encoder_decoder and self.compute_dtype == "float16"
        unit = _FLOAT16_HEADROOM if is_half else 1.0
        states, size = self._encode(x, weights, unit), ops.shape(x)[1:3]
        if self.message_passing:
            states = messages.pass_messages(self._means(states, weights, unit), states)
        if not self.encoder_decoder:
            return x + scaled(resample.from_grid(states[:, :-1], self.grid, size), gain)
        # Biases ride in the products, on the row of ones. That saves a pass over the result.
        first = _stacked(weights["encoder_out"], 1 / unit)
        second, last = weights["decoder_in"], _stacked(weights["decoder_out"], 1 / unit)
        states = _hidden(states, Affine(second.kernel, second.bias / unit), first)
        maps = _per_channel(states, scaled(last * unit, gain))
        return x + resample.from_grid(maps, self.grid, size)

    def _encode(self, x: Tensor, weights: Weights, unit: float = 1.0) -> Tensor:
        """(batch, H, W, C) to each channel's state, (batch, features, C), above a row of ones."""
        maps = resample.to_grid(x, self.grid)
        if not self.encoder_decoder:
            return append_ones(maps)
        return _hidden(maps, Affine(*(part / unit for part in weights["encoder_in"])))

    def _means(self, states: Tensor, weights: Weights, unit: float = 1.0) -> Tensor:
        """Return each channel's mean code, up to a constant that cancels: (batch, 1, C)."""
        states = ops.cast(states, keras.backend.result_type(states.dtype, "float32"))
        if self.encoder_decoder:
            readout = ops.cast(weights["encoder_out"].kernel, states.dtype)
            readout = ops.pad(unit * ops.mean(readout, axis=1, keepdims=True), ((0, 1), (0, 0)))
            means = ops.sum(states * readout, axis=1, keepdims=True)
        else:
            means = ops.mean(states[:, :-1], axis=1, keepdims=True)
        if not self.standardize:
            return means
        centred = means - ops.mean(means, axis=2, keepdims=True)
        variance = ops.mean(ops.square(centred), axis=2, keepdims=True)
        return centred * (_STANDARD_DEVIATION * ops.rsqrt(variance + 1e-8))

    def _view(self, x: Tensor, weights: Weights) -> dict[str, Tensor]:
        means = self._means(self._encode(x, weights), weights)
        attention = messages.attention(means)
        if not self.message_passing:
            attention = ops.zeros_like(attention) + ops.eye(x.shape[-1])
        spread = ops.max(means, axis=(1, 2)) - ops.min(means, axis=(1, 2))
        return {"attention": attention, "means": means[:, 0], "spread": spread}

    def _uses(self, kernel: str, pixels: int, channels: int) -> int:
        return channels

    def _parameter_free_multiply_adds(self, channels: int) -> int:
        return int(channels**2 * math.prod(self.grid) * self.message_passing)


def _stacked(layer: Affine, bias_scale: float) -> Tensor:
    return ops.concatenate([layer.kernel, layer.bias[None] * bias_scale])


def _hidden(x: Tensor, layer: Affine, before: Tensor = None) -> Tensor:
    """Apply any kernel `before`, a layer and a ReLU to each channel. One more unit gives ones."""
    kernel, bias = (
        ops.pad(layer.kernel, ((0, 0), (0, 1))),
        ops.pad(layer.bias, ((0, 1),), constant_values=1),
    )
    kernel = kernel if before is None else ops.matmul(before, kernel)
    return ops.relu(_per_channel(x, kernel) + bias[:, None])


def _per_channel(x: Tensor, kernel: Tensor) -> Tensor:
    """Apply an (in, out) kernel to each channel of (batch, in, C)."""
    if (
        x.shape[2] < 2 * min(kernel.shape) and not _backend.on_accelerator()
    ):  # per-sample products would be too narrow
        return swap(dense(swap(x), kernel))
    return mix(ops.transpose(kernel), x)
