"""The convolutional block attention module."""

from typing import Any

import keras
from keras import ops

from keras_ctx import _checks
from keras_ctx._ops.tensors import Shape, Tensor, Weights
from keras_ctx.layers._kernel_block import MIN_HIDDEN, KernelBlock
from keras_ctx.layers._squeeze_excite import excitation, excitation_shapes, towards_one


@keras.saving.register_keras_serializable(package="keras_ctx")
class CBAM(KernelBlock):
    """CBAM (Woo et al., ECCV 2018): weights each channel, then each pixel.

    Args:
        reduction: The channel network has `C // reduction` hidden units.
        kernel_size: The side of the spatial convolution. It must be odd.
        min_hidden: The fewest hidden units. 1 is the papers' form, whose narrowest layers die.
        **kwargs: `identity_start`, `data_format` and Keras's own arguments.
    """

    key = "cbam"

    def __init__(
        self,
        reduction: int = 16,
        kernel_size: int = 7,
        *,
        min_hidden: int = MIN_HIDDEN,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.reduction = _checks.integer("reduction", reduction)
        self.min_hidden = _checks.integer("min_hidden", min_hidden)
        self.kernel_size = _checks.integer("kernel_size", kernel_size)
        if self.kernel_size % 2 == 0:
            _checks.reject("kernel_size", "odd", kernel_size)

    def get_config(self) -> dict[str, Any]:
        config = {
            "reduction": self.reduction,
            "min_hidden": self.min_hidden,
            "kernel_size": self.kernel_size,
        }
        return {**super().get_config(), **config}

    def _kernel_shapes(self, channels: int) -> dict[str, Shape]:
        spatial = (self.kernel_size, self.kernel_size, 2, 1)
        return {**excitation_shapes(channels, self.reduction, self.min_hidden), "spatial": spatial}

    def _forward(self, x: Tensor, weights: Weights, gain: Tensor | None, training: bool) -> Tensor:
        view = self._view(x, weights)
        return x * towards_one(view["channel_weights"][:, None, None] * view["mask"], gain)

    def _view(self, x: Tensor, weights: Weights) -> dict[str, Tensor]:
        averages, peaks = ops.mean(x, axis=(1, 2)), ops.max(x, axis=(1, 2))
        channel_weights = ops.sigmoid(excitation(averages, weights) + excitation(peaks, weights))
        x = x * channel_weights[:, None, None]
        summary = ops.stack([ops.mean(x, axis=3), ops.max(x, axis=3)], axis=3)
        kernel, bias = weights["spatial"]
        # PyTorch's CPU convolution can fail in its gradient when there is one output channel.
        parts = ops.depthwise_conv(summary, kernel, padding="same", data_format="channels_last")
        logits = ops.sum(parts, axis=3, keepdims=True) + bias
        return {"channel_weights": channel_weights, "mask": ops.sigmoid(logits)}

    def _uses(self, kernel: str, pixels: int, channels: int) -> int:
        return pixels if kernel == "spatial" else 2
