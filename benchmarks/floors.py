"""The least time that a block could take on this device, by its memory traffic and its products."""

import functools
import math

import keras
from keras import ops

from benchmarks.timing import race
from keras_ctx import layers
from keras_ctx._backend import on_accelerator


def floors(block: layers.Block, shape: tuple[int, ...], backward: bool) -> tuple[float, float]:
    """Return the seconds to move the block's values once, and the seconds for its products."""
    values_per_second, products_per_second = _rates(block.compute_dtype)
    maps, weights = math.prod(shape), block.count_params()
    # Forward reads x and writes y. Backward reads x and y's gradient, and writes x's.
    values = 5 * maps + 3 * weights if backward else 2 * maps + weights
    products = _multiply_adds(block, shape) * (3 if backward else 1)
    return values / values_per_second, products / products_per_second


def _multiply_adds(block: layers.Block, shape: tuple[int, ...]) -> int:
    """Count the full-size products that remain in the fast form, with direct convolutions."""
    batch, height, width, channels = shape
    if isinstance(block, layers.C3):  # the encoder's first layer and the decoder's last
        return 2 * batch * channels * math.prod(block.weights[0].shape)
    if isinstance(block, layers.MSCAM):  # the full-size third of the fusing kernel
        return batch * height * width * channels**2
    return batch * block.multiply_adds(shape)


@functools.cache
def _rates(dtype: str) -> tuple[float, float]:
    """Time a large sum and a large matrix product."""
    side = 8192 if on_accelerator() else 1024
    matrix = keras.random.normal((side, side), dtype=dtype)
    vector = ops.ones((2**28 if on_accelerator() else 2**22,), dtype)
    results = race(
        {
            "sum": [functools.partial(ops.add, vector, vector)],
            "product": [functools.partial(ops.matmul, matrix, matrix)],
        },
        budget=0.2,
    )
    return 2 * vector.shape[0] / results["sum"][0], side**3 / results["product"][0]
