"""C3's message passing: each channel receives a Gaussian-weighted mean of all channels.

exp(-(p - q)^2) is proportional to the integral over t of exp(-2 (p - t)^2) exp(-2 (q - t)^2). A
sum over a few evenly spaced nodes t gives that integral to 1e-6, which factors the C x C
attention into two thin matrices. It holds while the nodes cover the means. When they do not, the
call takes four times the nodes, and past those it sums over all pairs, a chunk at a time.

Means are (batch, 1, C) and values are (batch, features, C). The last feature is all ones, which
carries the softmax's denominator through the same products.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_ctx import _backend
from keras_ctx._ops.tensors import Tensor, constant, swap

_NODES = (32, 128)  # which cover spreads of 9.4 and 47.8
_NODE_SPACING = 0.4
_MARGIN = 1.5  # between the outermost mean and the outermost node
_CHUNK = 128

Sum = Callable[[Tensor, bool], Tensor]
"""Multiplies values by the kernel or, if asked, by its derivative in the receiver's mean."""


def attention(means: Tensor) -> Tensor:
    """Return the (batch, C, C) matrix itself. Row i holds what channel i takes from each."""
    return ops.softmax(-ops.square(swap(means) - means), axis=-1)


@_backend.fused
def pass_messages(means: Tensor, values: Tensor) -> Tensor:
    """Return sum_j attention[i, j] * values[..., j] for each channel i, in the type of `values`."""
    (_, features, channels), dtype = values.shape, keras.backend.standardize_dtype(values.dtype)
    # A GPU sums bfloat16 in float32. A CPU may not, and float16 would overflow.
    if dtype != "bfloat16" or not _backend.on_accelerator():
        values = ops.cast(values, means.dtype)
    # A branch makes a GPU wait for its host, so there the whole matrix may be a little larger.
    most = max(2 * _NODES[0], 2 * features * _backend.on_accelerator())
    if channels <= most or _backend.drops_untaken_branches():
        sums = _over_pairs(means, means)(values, False)
    else:
        sums = ops.custom_gradient(lambda m, v: _sum_at_any_spread(m, v))(means, values)
    return ops.cast(sums / sums[:, -1:], dtype)


def _sum_at_any_spread(means: Tensor, values: Tensor) -> tuple[Tensor, Any]:
    """Return values @ exp(-(m_i - m_j)^2), up to a factor, and its gradient function.

    The gradient is written out because an automatic one keeps what every branch would need. The
    kernel is symmetric, so it is the same sum again.
    """
    low, high = ops.min(means, axis=2, keepdims=True), ops.max(means, axis=2, keepdims=True)

    def in_cheapest_form(work: Callable[[Sum], Any], tiers: tuple[int, ...] = _NODES) -> Any:
        if not tiers:
            return work(_over_chunks(means))
        if values.shape[2] <= 2 * tiers[0]:
            return work(_over_pairs(means, means))
        return ops.cond(
            ops.any(high - low > _NODE_SPACING * (tiers[0] - 1) - 2 * _MARGIN),
            lambda: in_cheapest_form(work, tiers[1:]),
            lambda: work(_over_nodes(means - (low + high) / 2, tiers[0])),
        )

    def gradient(*args: Tensor, upstream: Tensor = None) -> tuple[Tensor, ...]:
        upstream = args[0] if upstream is None else upstream  # PyTorch passes it by name

        def work(total: Sum) -> tuple[Tensor, Tensor]:
            slopes = total(values, True) * upstream + total(upstream, True) * values
            slopes = ops.sum(ops.cast(slopes, means.dtype), axis=1, keepdims=True)
            return slopes, total(upstream, False)

        return tuple(in_cheapest_form(work))

    return in_cheapest_form(lambda total: total(values, False)), gradient


def _over_nodes(means: Tensor, nodes: int) -> Sum:
    offsets = _NODE_SPACING * (np.arange(nodes)[:, None] - (nodes - 1) / 2)
    gaps = constant(offsets, means) - means
    factors = ops.exp(-2 * ops.square(gaps))

    def total(values: Tensor, slope: bool) -> Tensor:
        own = ops.cast(factors, values.dtype)
        at_nodes = ops.matmul(values, swap(own))
        return ops.matmul(at_nodes, ops.cast(4 * gaps * factors, values.dtype) if slope else own)

    return total


def _over_pairs(receivers: Tensor, senders: Tensor) -> Sum:
    gaps = swap(senders) - receivers
    kernel = ops.exp(-ops.square(gaps))
    return lambda values, slope: ops.matmul(
        values, ops.cast(2 * gaps * kernel if slope else kernel, values.dtype)
    )


def _over_chunks(means: Tensor) -> Sum:
    """As `_over_pairs`, in linear memory."""
    chunks = -(-means.shape[2] // _CHUNK)
    padding = ((0, 0), (0, 0), (0, chunks * _CHUNK - means.shape[2]))

    def total(values: Tensor, slope: bool) -> Tensor:
        parts = [
            ops.reshape(ops.pad(x, padding), (-1, x.shape[1], chunks, _CHUNK))
            for x in (values, means)
        ]

        def add_chunk(index: Tensor, total: Tensor) -> Tensor:
            chunk, senders = (ops.take(x, index, axis=2) for x in parts)
            return total + _over_pairs(means, senders)(chunk, slope)

        return ops.fori_loop(0, chunks, add_chunk, ops.zeros_like(values))

    return total
