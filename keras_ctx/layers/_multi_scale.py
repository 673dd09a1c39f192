"""The base of MSCAM, MSSAM and their combination: a shortcut and the light `width` form."""

from typing import Any

from keras_ctx import _checks
from keras_ctx._ops.tensors import Shape, Tensor, Weights
from keras_ctx.layers._kernel_block import KernelBlock


class MultiScaleBlock(KernelBlock):
    """A residual block whose branch can run on a fraction `width` of the channels."""

    def __init__(self, width: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width = _checks.number("width", width, "(0, 1]")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "width": self.width}

    def _branch_shapes(self, channels: int) -> dict[str, Shape]:
        raise NotImplementedError

    def _branch(self, u: Tensor, weights: Weights, gain: Tensor | None, training: bool) -> Tensor:
        raise NotImplementedError

    def _branch_view(self, u: Tensor, weights: Weights) -> dict[str, Tensor]:
        raise NotImplementedError

    def _kernel_shapes(self, channels: int) -> dict[str, Shape]:
        if self.width == 1:
            return self._branch_shapes(channels)
        inner = max(1, int(round(channels * self.width, 6)))
        return {
            "narrow": (channels, inner),
            **self._branch_shapes(inner),
            "widen": (inner, channels),
        }

    def _forward(self, x: Tensor, weights: Weights, gain: Tensor | None, training: bool) -> Tensor:
        if self.width == 1:
            return x + self._branch(x, weights, gain, training)
        return x + weights["widen"].times(gain)(
            self._branch(weights["narrow"](x), weights, None, training)
        )

    def _view(self, x: Tensor, weights: Weights) -> dict[str, Tensor]:
        return self._branch_view(x if self.width == 1 else weights["narrow"](x), weights)
