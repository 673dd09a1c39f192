"""C3's message passing: each channel receives a Gaussian-weighted mean of all channels.

exp(-(p - q)^2) is proportional to the integral over t of exp(-2 (p - t)^2) exp(-2 (q - t)^2). A
sum over a few evenly spaced nodes t gives that integral to 1e-6, which factors the C x C
attention into two thin matrices. It holds while the nodes cover the means. When they do not, the
call takes four times the nodes, and past those it sums over all pairs, a chunk at a time.

Means are (batch, 1, C) and values are (batch, features, C).
"""

from typing import Any

import numpy as np
from keras import ops

from keras_ctx import _backend
from keras_ctx._ops.tensors import Tensor, append_ones, constant, swap

_NODE_SPACING = 0.4
_MARGIN = 1.5  # between the outermost mean and the outermost node
_CHUNK = 128


def attention(means: Tensor) -> Tensor:
    """Return the (batch, C, C) matrix itself. Row i holds what channel i takes from each."""
    return ops.softmax(-ops.square(swap(means) - means), axis=-1)


def pass_messages(means: Tensor, values: Tensor, nodes: int) -> Tensor:
    """Return sum_j attention[i, j] * values[..., j] for each channel i."""
    if values.shape[-1] <= 3 * nodes or _backend.drops_untaken_branches():
        kernel = ops.exp(-ops.square(swap(means) - means))
        return ops.matmul(values, kernel) / ops.sum(kernel, axis=1, keepdims=True)

    # A row of ones carries the softmax's denominator through the same products.
    values = append_ones(values)
    # The usual case stays outside the branch, where compilers can fuse it and its gradient.
    usual = _sum_over_nodes(means, values, nodes)
    wide = ops.custom_gradient(lambda m, v: _sum_at_any_spread(m, v, 4 * nodes))
    sums = ops.cond(_too_wide(means, nodes), lambda: wide(means, values), lambda: usual)
    totals, denominators = ops.split(sums, [values.shape[1] - 1], axis=1)
    return totals / denominators


def _extremes(means: Tensor) -> tuple[Tensor, Tensor]:
    means = ops.stop_gradient(means)
    return ops.min(means, axis=2, keepdims=True), ops.max(means, axis=2, keepdims=True)


def _too_wide(means: Tensor, nodes: int) -> Tensor:
    low, high = _extremes(means)
    return ops.any(high - low > _NODE_SPACING * (nodes - 1) - 2 * _MARGIN)


def _sum_at_any_spread(means: Tensor, values: Tensor, nodes: int) -> tuple[Tensor, Any]:
    """Return values @ exp(-(m_i - m_j)^2), up to a factor, and its gradient function.

    The gradient is written out because an automatic one keeps every chunk, and XLA reserves that
    memory even when the branch is not taken. The kernel is symmetric, so it is the same sum again.
    """

    def total(values: Tensor, slope: bool = False) -> Tensor:
        return ops.cond(
            _too_wide(means, nodes),
            lambda: _sum_over_pairs(means, values, slope),
            lambda: _sum_over_nodes(means, values, nodes, slope),
        )

    def gradient(*args: Tensor, upstream: Tensor = None) -> tuple[Tensor, Tensor]:
        upstream = args[0] if upstream is None else upstream  # PyTorch passes it by name
        slopes = total(ops.concatenate([values, upstream], axis=1), slope=True)
        partners = ops.concatenate([upstream, values], axis=1)
        return ops.sum(slopes * partners, axis=1, keepdims=True), total(upstream)

    return total(values), gradient


def _sum_over_nodes(means: Tensor, values: Tensor, nodes: int, slope: bool = False) -> Tensor:
    """Multiply by the kernel or, with `slope`, by its derivative in the receiver's mean."""
    low, high = _extremes(means)
    offsets = constant(_NODE_SPACING * (np.arange(nodes)[:, None] - (nodes - 1) / 2), means)
    gaps = offsets - (means - (low + high) / 2)
    factors = ops.exp(-2 * ops.square(gaps))
    return ops.matmul(ops.matmul(values, swap(factors)), 4 * gaps * factors if slope else factors)


def _sum_over_pairs(means: Tensor, values: Tensor, slope: bool) -> Tensor:
    """As `_sum_over_nodes`, in quadratic time and linear memory."""
    chunks = -(-values.shape[2] // _CHUNK)
    padding = ((0, 0), (0, 0), (0, chunks * _CHUNK - values.shape[2]))
    senders = ops.pad(ops.concatenate([means, values], axis=1), padding)
    senders = ops.reshape(senders, (-1, senders.shape[1], chunks, _CHUNK))

    def add_chunk(index: Tensor, total: Tensor) -> Tensor:
        chunk = ops.take(senders, index, axis=2)
        gaps = swap(chunk[:, :1]) - means
        kernel = ops.exp(-ops.square(gaps))
        return total + ops.matmul(chunk[:, 1:], 2 * gaps * kernel if slope else kernel)

    return ops.fori_loop(0, chunks, add_chunk, ops.zeros_like(values))
