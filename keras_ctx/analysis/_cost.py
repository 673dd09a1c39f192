"""Parameters and multiply-adds."""

import collections
import math
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_ctx import _checks
from keras_ctx._backend import SMALLEST_BATCH
from keras_ctx._ops.tensors import Shape
from keras_ctx.layers import Block
from keras_ctx.surgery import graph, probe
from keras_ctx.surgery.arithmetic import multiply_adds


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

    Example:

    >>> analysis.cost(applications.ResNet20(classes=100)).multiply_adds
    40818944
    """
    if input_shape is not None:
        inputs: Any = np.zeros((SMALLEST_BATCH, *input_shape), "float32")
    elif graph.has_graph(model) and all(None not in x.shape[1:] for x in model.inputs):
        inputs = keras.tree.map_structure(
            lambda x: np.zeros((SMALLEST_BATCH, *x.shape[1:]), x.dtype), graph.inputs_of(model)
        )
    else:
        _checks.reject("input_shape", "given, because the model does not fix it", input_shape)
    counts: collections.Counter[keras.Operation] = collections.Counter()
    for operation, *shapes in probe.shapes(model, inputs):
        counts[operation] += multiply_adds(operation, *shapes) // SMALLEST_BATCH
    blocks = {
        name: Cost(
            _parameters(operation), sum(counts[part] for part in graph.all_layers(operation)), {}
        )
        for operation, name in probe.operations(model).items()
        if isinstance(operation, Block)
    }
    return Cost(_parameters(model), counts.total(), blocks)


def _parameters(layer: keras.Layer) -> int:
    statistics = ("moving_mean", "moving_variance", "mean", "variance", "count")
    return sum(math.prod(w.shape) for w in layer.weights if w.name not in statistics)
