"""Parameters and multiply-adds."""

import collections
import math
import re
import warnings
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_ctx import _checks
from keras_ctx._backend import SMALLEST_BATCH
from keras_ctx._ops.tensors import Shape
from keras_ctx.layers import Block
from keras_ctx.surgery import graph, probe

_COUNTED = (
    keras.layers.Dense,
    keras.layers.EinsumDense,
    keras.layers.Conv2D,
    keras.layers.DepthwiseConv2D,
    keras.layers.SeparableConv2D,
)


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
        counts[operation] += _multiply_adds(operation, *shapes) // SMALLEST_BATCH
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


def _multiply_adds(operation: Any, input_shape: Shape, output_shape: Shape) -> int:
    if hasattr(operation, "multiply_adds"):
        return int(input_shape[0] * operation.multiply_adds(input_shape))
    is_known = isinstance(operation, _COUNTED)
    if isinstance(operation, keras.Layer) and not graph.is_stock(operation) and not is_known:
        return _of_own_products(operation, input_shape)
    if isinstance(operation, keras.layers.Dense):
        return math.prod(output_shape) * int(operation.kernel.shape[0])
    if isinstance(operation, keras.layers.EinsumDense):
        return _of_einsum(operation.equation, operation.kernel.shape, output_shape)
    if not hasattr(operation, "kernel_size") or isinstance(operation, Block):
        return 0
    shape = input_shape if "Transpose" in type(operation).__name__ else output_shape
    positions = math.prod(shape) // shape[-1 if operation.data_format == "channels_last" else 1]
    return int(positions * sum(math.prod(w.shape) for w in operation.weights if len(w.shape) > 2))


def _of_own_products(layer: keras.Layer, input_shape: Shape) -> int:
    """Count what a custom layer computes with `keras.ops`. Its sublayers count by themselves."""
    inner = graph.expand(layer, keras.KerasTensor(input_shape, layer.compute_dtype))
    if inner is None:
        inside = {id(w) for part in graph.all_layers(layer)[1:] for w in part.weights}
        if any(len(w.shape) > 1 and id(w) not in inside for w in layer.weights):
            warnings.warn(
                f"The products in {layer.name!r} are not counted, as its `call` cannot be traced. "
                "Give it a method `multiply_adds(input_shape)`.",
                stacklevel=1,
            )
        return 0
    total = 0
    for call in graph.trace(inner).calls:
        kind, args = type(call.operation).__name__, call.arguments[0]
        if kind in ("Matmul", "Dot"):
            total += math.prod(call.shape) * args[0].shape[-1]
        elif kind in ("Conv", "DepthwiseConv"):
            kernel = tuple(args[1].shape)
            total += math.prod(call.shape) * math.prod(kernel[: -1 if kind == "Conv" else -2])
        elif kind == "Einsum" and len(args) == 2:
            total += _of_einsum(call.operation.subscripts, args[1].shape, call.shape)
    return total


def _of_einsum(equation: str, second_shape: Shape, output_shape: Shape) -> int:
    _, axes, output_axes = re.split(",|->", equation.replace("...", "").replace(" ", ""))
    sizes = zip(reversed(axes), reversed(tuple(second_shape)), strict=False)
    return math.prod(output_shape) * math.prod(
        int(n) for axis, n in sizes if axis not in output_axes
    )
