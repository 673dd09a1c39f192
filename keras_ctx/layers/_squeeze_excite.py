"""The squeeze-and-excitation block."""

from typing import Any

import keras
from keras import ops

from keras_ctx import _checks
from keras_ctx._ops.tensors import Shape, Tensor, Weights
from keras_ctx.layers._kernel_block import MIN_HIDDEN, KernelBlock


@keras.saving.register_keras_serializable(package="keras_ctx")
class SqueezeExcite(KernelBlock):
    """Squeeze-and-excitation (Hu et al., CVPR 2018): scales each channel by a learned weight.

    Args:
        reduction: The hidden layer has `C // reduction` units.
        min_hidden: The fewest hidden units. 1 is the papers' form, whose narrowest layers die.
        **kwargs: `identity_start`, `data_format` and Keras's own arguments.
    """

    key = "se"

    def __init__(self, reduction: int = 16, *, min_hidden: int = MIN_HIDDEN, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.reduction = _checks.integer("reduction", reduction)
        self.min_hidden = _checks.integer("min_hidden", min_hidden)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "reduction": self.reduction, "min_hidden": self.min_hidden}

    def _kernel_shapes(self, channels: int) -> dict[str, Shape]:
        return excitation_shapes(channels, self.reduction, self.min_hidden)

    def _forward(self, x: Tensor, weights: Weights, gain: Tensor | None, training: bool) -> Tensor:
        return x * towards_one(self._view(x, weights)["channel_weights"][:, None, None], gain)

    def _view(self, x: Tensor, weights: Weights) -> dict[str, Tensor]:
        return {"channel_weights": ops.sigmoid(excitation(ops.mean(x, axis=(1, 2)), weights))}


def excitation_shapes(
    channels: int, reduction: int, min_hidden: int, prefix: str = ""
) -> dict[str, Shape]:
    hidden = max(min_hidden, channels // reduction)
    return {f"{prefix}squeeze": (channels, hidden), f"{prefix}excite": (hidden, channels)}


def excitation(summary: Tensor, weights: Weights, prefix: str = "") -> Tensor:
    """(batch, C) channel summaries to (batch, C) logits."""
    return weights[f"{prefix}excite"](ops.relu(weights[f"{prefix}squeeze"](summary)))


def towards_one(factors: Tensor, gain: Tensor | None) -> Tensor:
    """Apply the identity gate to a block whose output is x times `factors`."""
    if gain is None:
        return factors
    return ops.cast((1 - gain) + gain * ops.cast(factors, gain.dtype), factors.dtype)
