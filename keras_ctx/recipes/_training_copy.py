"""The copy that `fit` trains: in the chosen precision and on the chosen devices."""

from typing import Any

import keras

from keras_ctx._fast_layers import SUBCLASSES
from keras_ctx.recipes._devices import Devices
from keras_ctx.surgery import graph
from keras_ctx.surgery.copying import copy_model


def training_copy(
    model: keras.Model, precision: str, devices: Devices, savable: bool
) -> keras.Model:
    """Return the model to train. Call it within `devices.scope()`."""
    if not graph.has_graph(model):
        policies = {layer.dtype_policy.name for layer in graph.all_layers(model)}
        if devices.replicas > 1 or precision not in policies:
            graph.require_graph(model)
        return model

    if devices.processes > 1:  # JAX insists that every process draws the same first weights
        keras.utils.set_random_seed(0)
    copy = copy_model(model, policy=precision, adapt=_adapt, savable=savable)
    for layer in graph.all_layers(copy):
        if isinstance(layer, keras.layers.BatchNormalization):
            # TensorFlow must be told to pool the statistics. JAX always does, and refuses the flag.
            layer.synchronized = devices.is_strategy and devices.replicas > 1
        if isinstance(layer, keras.layers.Dropout) and layer.seed is None:
            layer.seed = 0
    return copy


def _adapt(layer: keras.Layer) -> tuple[Any, dict[str, Any]]:
    # Unseeded dropout draws from PyTorch's global state, which no checkpoint holds. The value is
    # unused, because the layer's own state is copied over it.
    is_unseeded = graph.is_stock(layer) and layer.get_config().get("seed", 0) is None
    return SUBCLASSES.get(type(layer)), {"seed": 0} if is_unseeded else {}
