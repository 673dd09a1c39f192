"""Counting one operation's multiply-adds."""

import math
import re
import warnings
from typing import Any

import keras

from keras_ctx._ops.tensors import Shape
from keras_ctx.layers import Block
from keras_ctx.surgery import graph

_COUNTED = (
    keras.layers.Dense,
    keras.layers.EinsumDense,
    keras.layers.Conv2D,
    keras.layers.DepthwiseConv2D,
    keras.layers.SeparableConv2D,
)


def multiply_adds(operation: Any, input_shape: Shape, output_shape: Shape) -> int:
    """Return the count for a whole batch. Both shapes must be known."""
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
