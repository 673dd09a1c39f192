"""The squeeze-and-excitation block."""

from typing import Any

import keras
from keras import ops

from keras_ctx import _checks
from keras_ctx.layers._block import Block
from keras_ctx.layers._tensors import Shape, Tensor, Weights


@keras.saving.register_keras_serializable(package="keras_ctx")
class SqueezeExcite(Block):
    """Squeeze-and-excitation (Hu et al., CVPR 2018): scales each channel by a learned weight.

    Args:
        reduction: The hidden layer has `max(1, C // reduction)` units.
        **kwargs: `identity_start`, `data_format` and Keras's own arguments.
    """

    key = "se"
    _has_shortcut = False

    def __init__(self, reduction: int = 16, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.reduction = _checks.integer("reduction", reduction)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "reduction": self.reduction}

    def _kernel_shapes(self, height: Any, width: Any, channels: int) -> dict[str, Shape]:
        return excitation_shapes(channels, self.reduction)

    def _forward(self, x: Tensor, weights: Weights, gain: Tensor | None, training: bool) -> Tensor:
        return x * towards_one(self._view(x, weights)["channel_weights"][:, None, None], gain)

    def _view(self, x: Tensor, weights: Weights) -> dict[str, Tensor]:
        return {"channel_weights": ops.sigmoid(excitation(ops.mean(x, axis=(1, 2)), weights))}


def excitation_shapes(channels: int, reduction: int, prefix: str = "") -> dict[str, Shape]:
    hidden = max(1, channels // reduction)
    return {f"{prefix}squeeze": (channels, hidden), f"{prefix}excite": (hidden, channels)}


def excitation(summary: Tensor, weights: Weights, prefix: str = "") -> Tensor:
    """(batch, C) channel summaries to (batch, C) logits."""
    return weights[f"{prefix}excite"](ops.relu(weights[f"{prefix}squeeze"](summary)))


def towards_one(factors: Tensor, gain: Tensor | None) -> Tensor:
    """Apply the identity gate to a block whose output is x times `factors`."""
    if gain is None:
        return factors
    return ops.cast((1 - gain) + gain * ops.cast(factors, gain.dtype), factors.dtype)
