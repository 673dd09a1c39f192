"""Subclasses of Keras's layers with the same numbers, weights and configs, which only run faster.

The backbones and the copy that `fit` trains are made of them. A saved file names Keras's own
classes in their place, so that it opens without this package.
"""

from collections.abc import Callable
from typing import Any

import keras

from keras_ctx._fast_layers.convolution import Conv2D, convolve
from keras_ctx._fast_layers.initializer import VarianceScaling
from keras_ctx._fast_layers.norm import BatchNormalization, normalize
from keras_ctx._fast_layers.rescaling import Rescaling
from keras_ctx._fast_layers.resizing import Resizing

SUBCLASSES = {
    keras.layers.Conv2D: Conv2D,
    keras.layers.BatchNormalization: BatchNormalization,
    keras.layers.Rescaling: Rescaling,
    keras.layers.Resizing: Resizing,
}
CALLS: dict[type, Callable[..., Any]] = {
    keras.layers.Conv2D: convolve,
    keras.layers.BatchNormalization: normalize,
}
"""For each stock class, a faster function in place of its `call`."""

for _subclass in SUBCLASSES.values():
    _subclass.__module__ = "keras.layers"  # which is what Keras writes in a file
    # Files of format 1 name the subclasses.
    keras.saving.get_custom_objects()[f"keras_ctx>{_subclass.__name__}"] = _subclass
VarianceScaling.__module__ = "keras.initializers"

__all__ = [
    "CALLS",
    "SUBCLASSES",
    "BatchNormalization",
    "Conv2D",
    "Rescaling",
    "Resizing",
    "VarianceScaling",
]
