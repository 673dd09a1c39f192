"""Folding each batch norm into the convolution before it, for inference."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_ctx._fast_layers.convolution import is_usual
from keras_ctx._ops import native
from keras_ctx._ops.convolution import convolve
from keras_ctx._ops.tensors import Tensor
from keras_ctx.surgery import graph

_IN_ANY_TYPE = (
    layers.ReLU,
    layers.Add,
    layers.Concatenate,
    layers.MaxPooling2D,
    layers.ZeroPadding2D,
)


@contextlib.contextmanager
def folded(model: keras.Model, dtype: str | None = None) -> Iterator[None]:
    """For a while, let `model` run with today's weights folded. Do not train or save it meanwhile.

    With a `dtype`, those convolutions and the plain layers between them compute in it.
    """
    changes: list[tuple[keras.Layer, str, Any]] = []
    for convolution, norm in _pairs(model):
        own = dtype or convolution.compute_dtype
        weights = (ops.convert_to_tensor(w, own) for w in _weights(convolution, norm))
        changes.append((convolution, "call", functools.partial(_convolve, convolution, *weights)))
        changes.append((norm, "call", lambda inputs, **_: inputs))
        changes += [(layer, "autocast", False) for layer in (convolution, norm)]
    changes += [(x, "autocast", False) for x in graph.all_layers(model) if dtype and _keeps_type(x)]
    with contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(graph.replaced(*change))
        yield


def _pairs(model: keras.Model) -> Iterator[tuple[Any, Any]]:
    calls, outputs = graph.trace(model)
    times = collections.Counter(id(call.operation) for call in calls)
    readers = collections.Counter(
        [*outputs, *(parent for call in calls for parent in call.parents)]
    )
    for call in calls:
        norm: Any = call.operation
        if not isinstance(norm, layers.BatchNormalization) or call.arguments[1].get("training"):
            continue
        layer = call.parents[0].operation
        if (
            isinstance(layer, layers.Conv2D | layers.DepthwiseConv2D)
            and all(graph.is_stock(x) and times[id(x)] == 1 for x in (layer, norm))
            and readers[call.parents[0]] == 1
            and (layer.data_format, norm.axis % 4) == ("channels_last", 3)
            and layer.activation is keras.activations.linear
            and layer.quantization_mode is None
        ):
            yield layer, norm


def _weights(layer: Any, norm: Any) -> tuple[np.ndarray, np.ndarray]:
    def value(variable: Any, absent: float = 0.0) -> Any:
        return absent if variable is None else np.asarray(ops.convert_to_numpy(variable), "float32")

    scale = value(norm.gamma, 1.0) / np.sqrt(value(norm.moving_variance) + norm.epsilon)
    kernel, is_depthwise = value(layer.kernel), isinstance(layer, layers.DepthwiseConv2D)
    bias = (value(layer.bias) - value(norm.moving_mean)) * scale + value(norm.beta)
    return kernel * (scale.reshape(kernel.shape[2:]) if is_depthwise else scale), bias


def _convolve(layer: Any, kernel: Tensor, bias: Tensor, inputs: Tensor, **_: Any) -> Tensor:
    x = ops.cast(inputs, kernel.dtype)
    options = layer.strides, layer.padding, layer.data_format, layer.dilation_rate
    if isinstance(layer, layers.DepthwiseConv2D):
        return native.add_bias(ops.depthwise_conv(x, kernel, *options), bias)
    if is_usual(layer):
        return native.add_bias(convolve(x, kernel, layer.dilation_rate[0], training=False), bias)
    return native.add_bias(ops.conv(x, kernel, *options), bias)


def _keeps_type(layer: keras.Layer) -> bool:
    is_relu = isinstance(layer, layers.Activation) and layer.activation is keras.activations.relu
    return graph.is_stock(layer) and (is_relu or isinstance(layer, _IN_ANY_TYPE))
