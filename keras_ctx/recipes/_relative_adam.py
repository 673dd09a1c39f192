"""The optimizer that fine-tunes."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_ctx import _keras_private
from keras_ctx._ops import native
from keras_ctx._ops.tensors import Tensor

_BLOCK_BOOST, _NEW_KERNEL_BOOST = 4, 30  # with the body, and with the head alone
_OPEN, _OPENING_SPEED = 0.3, 2.0


@keras.saving.register_keras_serializable(package="keras_ctx")
class RelativeAdam(keras.optimizers.Adam):
    """Adam for a trained network, whose rate is a fraction of each kernel's root mean square.

    Behind frozen batch norm only the relative step matters, and published kernels differ widely
    in scale. Blocks are new, so they learn faster than the rest.

    Behind a shut gate a block's kernels get no gradient, and the gate of a random block gets only
    noise. So while the head trains, each gate is opened part of the way, whatever its gradient.

    Args:
        head_only: Whether only the head and the blocks train. The head's rate is then absolute.
        in_blocks: The places of the blocks' variables among those that are trained.
        gates: Those of the gates to open.
        head: Those of variables whose rate is absolute, at `head_ratio` times the rate.
        block_share: A factor on the blocks' higher rates.
    """

    def __init__(
        self,
        *args: Any,
        head_only: bool = False,
        in_blocks: Sequence[int] = (),
        gates: Sequence[int] = (),
        head: Sequence[int] = (),
        head_ratio: float = 1.0,
        block_share: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.block_share = block_share
        self.head, self.head_ratio = frozenset(head), head_ratio
        self.head_only, self.in_blocks, self.gates = (
            head_only,
            frozenset(in_blocks),
            frozenset(gates),
        )

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        rate, index = ops.cast(learning_rate, variable.dtype), self._get_variable_index(variable)
        is_in_block = index in self.in_blocks
        if index in self.gates:
            is_opening = ops.logical_and(ops.greater_equal(variable, 0), ops.less(variable, _OPEN))
            self.assign_add(variable, ops.where(is_opening, _OPENING_SPEED * rate, 0.0))
            rate = ops.where(is_opening, 0.0, rate)
        elif index in self.head:
            rate = rate * self.head_ratio
        elif not self.head_only:
            rate = rate * _size(variable) * (_BLOCK_BOOST * self.block_share if is_in_block else 1)
        elif is_in_block and len(variable.shape) > 1:
            rate = rate * _size(variable) * _NEW_KERNEL_BOOST * self.block_share
        state = [variable, *_keras_private.adam_moments(self, index)]
        step, constants = (
            ops.cast(self.iterations + 1, variable.dtype),
            (self.beta_1, self.beta_2, self.epsilon),
        )
        if self.amsgrad or not native.fused_adam(state, gradient, step, rate, *constants):
            super().update_step(gradient, variable, rate)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "head_only": self.head_only,
            "in_blocks": sorted(self.in_blocks),
            "gates": sorted(self.gates),
            "head": sorted(self.head),
            "head_ratio": self.head_ratio,
            "block_share": self.block_share,
        }


def _size(variable: Any) -> Tensor:
    """The kernels of timm's ResNet-18 are near 0.2. Biases and gates count as that size."""
    if len(variable.shape) < 2:
        return 0.2
    row = ops.reshape(variable, (1, -1))  # a product reads it once, and writes no squares
    return ops.maximum(ops.sqrt(ops.matmul(row, ops.transpose(row))[0, 0] / row.shape[1]), 0.01)
