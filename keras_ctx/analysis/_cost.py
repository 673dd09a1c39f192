"""Parameters and multiply-adds."""

import collections
import math
import re
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_ctx import _checks, _graph
from keras_ctx.analysis import _probe
from keras_ctx.layers import Block
from keras_ctx.layers._runtime import SMALLEST_BATCH
from keras_ctx.layers._tensors import Shape


class Cost(NamedTuple):
    parameters: int
    multiply_adds: int
    blocks: dict[str, "Cost"]


def cost(model: keras.Model, input_shape: Shape | None = None) -> Cost:
    """Return the parameters and the multiply-adds for one image, in all and for each block.

    Parameters are the learned ones, frozen or not: batch norm's statistics are left out.
    Multiply-adds are those of convolutions, dense layers and blocks, the blocks in the papers'
    formulation. Biases, normalisation, activations, pooling and resizing are left out.

    Args:
        model: Any Keras model.
        input_shape: Without the batch axis. Needed if the model does not fix it.
    """
    if input_shape is not None:
        inputs: Any = np.zeros((SMALLEST_BATCH, *input_shape), "float32")
    elif _graph.has_graph(model) and all(None not in x.shape[1:] for x in model.inputs):
        inputs = keras.tree.map_structure(
            lambda x: np.zeros((SMALLEST_BATCH, *x.shape[1:]), x.dtype), _graph.inputs_of(model)
        )
    else:
        _checks.reject("input_shape", "given, because the model does not fix it", input_shape)
    counts: collections.Counter[keras.Operation] = collections.Counter()
    for operation, *shapes in _probe.shapes(model, inputs):
        counts[operation] += _multiply_adds(operation, *shapes) // SMALLEST_BATCH
    blocks = {
        name: Cost(_parameters(operation), counts[operation], {})
        for operation, name in _probe.operations(model).items()
        if isinstance(operation, Block)
    }
    return Cost(_parameters(model), counts.total(), blocks)


def _parameters(layer: keras.Layer) -> int:
    statistics = ("moving_mean", "moving_variance", "mean", "variance", "count")
    return sum(math.prod(w.shape) for w in layer.weights if w.name not in statistics)


def _multiply_adds(operation: Any, input_shape: Shape, output_shape: Shape) -> int:
    if isinstance(operation, Block):
        return int(input_shape[0] * operation.multiply_adds(input_shape))
    if isinstance(operation, keras.layers.Dense):
        return math.prod(output_shape) * int(operation.kernel.shape[0])
    if isinstance(operation, keras.layers.EinsumDense):
        _, kernel_axes, output_axes = re.split(",|->", operation.equation)
        sizes = zip(kernel_axes, operation.kernel.shape, strict=True)
        summed = math.prod(int(size) for axis, size in sizes if axis not in output_axes)
        return math.prod(output_shape) * summed
    if not hasattr(operation, "kernel_size") or not hasattr(operation, "data_format"):
        return 0
    shape = input_shape if "Transpose" in type(operation).__name__ else output_shape
    positions = math.prod(shape) // shape[-1 if operation.data_format == "channels_last" else 1]
    return int(positions * sum(math.prod(w.shape) for w in operation.weights if len(w.shape) > 2))
