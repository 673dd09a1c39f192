"""MSCAM and MSSAM under one shortcut."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_ctx import _checks
from keras_ctx._ops.tensors import Shape, Tensor, Weights, scaled
from keras_ctx.layers._kernel_block import MIN_HIDDEN
from keras_ctx.layers._mscam import channel_weights, mscam, mscam_shapes
from keras_ctx.layers._mssam import mask, mssam_shapes
from keras_ctx.layers._multi_scale import MultiScaleBlock


@keras.saving.register_keras_serializable(package="keras_ctx")
class ContextAwareResidual(MultiScaleBlock):
    """MSC&SAM (Bai and Chen, Context-Aware Residual Module): `x + mssam(mscam(x))`.

    Args:
        reduction: As in `MSCAM`.
        grids: As in `MSCAM`.
        dilation_rates: As in `MSSAM`.
        width: Below 1, the branch runs on that fraction of the channels, between 1x1 projections.
            0.25 takes the block from 44 C^2 weights to 3.3 C^2.
        min_hidden: As in `MSCAM`.
        **kwargs: `identity_start`, `data_format` and Keras's own arguments.
    """

    key = "context_aware"

    def __init__(
        self,
        reduction: int = 16,
        grids: Sequence[int] = (2, 4),
        dilation_rates: Sequence[int] = (1, 2),
        width: float = 1.0,
        *,
        min_hidden: int = MIN_HIDDEN,
        **kwargs: Any,
    ) -> None:
        super().__init__(width, **kwargs)
        self.reduction = _checks.integer("reduction", reduction)
        self.min_hidden = _checks.integer("min_hidden", min_hidden)
        self.grids = _checks.integers("grids", grids)
        self.dilation_rates = _checks.integers("dilation_rates", dilation_rates)

    def get_config(self) -> dict[str, Any]:
        config = {
            "reduction": self.reduction,
            "min_hidden": self.min_hidden,
            "grids": tuple(self.grids),
            "dilation_rates": tuple(self.dilation_rates),
        }
        return {**super().get_config(), **config}

    def _branch_shapes(self, channels: int) -> dict[str, Shape]:
        return {
            **mscam_shapes(channels, self.reduction, self.min_hidden, self.grids),
            **mssam_shapes(channels, self.dilation_rates),
        }

    def _branch(self, u: Tensor, weights: Weights, gain: Tensor | None, training: bool) -> Tensor:
        u = mscam(u, weights, self.grids, gain=None)
        return u * scaled(mask(u, weights, self.dilation_rates, training), gain)

    def _branch_view(self, u: Tensor, weights: Weights) -> dict[str, Tensor]:
        return {
            "channel_weights": channel_weights(u, weights, self.grids),
            "mask": mask(mscam(u, weights, self.grids, gain=None), weights, self.dilation_rates),
        }
