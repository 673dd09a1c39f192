"""Tensor functions that several blocks share."""

from typing import Any, NamedTuple, TypeGuard

import keras
import numpy as np
from keras import ops

from keras_ctx import _backend

type Tensor = Any
"""A tensor of whichever backend Keras runs on."""

type Size = Any
"""The length of an axis: an int where it is known, and a backend scalar where it is not."""

type Shape = tuple[Any, ...]


class Affine(NamedTuple):
    """A kernel and its bias. Calling it applies both to the last axis."""

    kernel: Tensor
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return dense(x, self.kernel) + self.bias

    def then(self, other: "Affine") -> "Affine":
        """Return the one map that does this one and then `other`."""
        return Affine(ops.matmul(self.kernel, other.kernel), other(self.bias[None])[0])

    def times(self, gain: Tensor | None) -> "Affine":
        return Affine(scaled(self.kernel, gain), scaled(self.bias, gain))


type Weights = dict[str, Affine]


def is_static(size: Size) -> TypeGuard[int]:
    return isinstance(size, int)


def constant(values: np.ndarray | Tensor, like: Tensor) -> Tensor:
    if isinstance(values, np.ndarray):
        values = ops.convert_to_tensor(values, "float32")
    return ops.cast(values, like.dtype)


def scaled(x: Tensor, gain: Tensor | None) -> Tensor:
    """Multiply in the gate's own precision: its gradient sums over all of x."""
    return x if gain is None else ops.cast(ops.cast(x, gain.dtype) * gain, x.dtype)


def swap(x: Tensor) -> Tensor:
    """(batch, a, b) to (batch, b, a)."""
    return ops.transpose(x, (0, 2, 1))


def append_ones(x: Tensor) -> Tensor:
    """(batch, rows, C) to (batch, rows + 1, C)."""
    return ops.pad(x, ((0, 0), (0, 1), (0, 0)), constant_values=1)


def dense(x: Tensor, kernel: Tensor) -> Tensor:
    """(..., in) times (in, out), as one flat matrix product."""
    if len(x.shape) == 2:
        return ops.matmul(x, kernel)
    flat = ops.matmul(ops.reshape(x, (-1, kernel.shape[0])), kernel)
    return ops.reshape(flat, (-1, *ops.shape(x)[1:-1], kernel.shape[1]))


@_backend.fused
def mix(matrix: Tensor, x: Tensor) -> Tensor:
    """(out, in) times (batch, in, C): a linear map over pixels that leaves x in its layout."""
    if keras.backend.backend() == "tensorflow":
        return ops.matmul(matrix[None], x)
    # Without the explicit batch axis, JAX and PyTorch transpose x and the result.
    return ops.matmul(ops.broadcast_to(matrix, (ops.shape(x)[0], *ops.shape(matrix))), x)
