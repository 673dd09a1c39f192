"""Each region's features on a small grid."""

from typing import Any

import keras
from keras import ops

from keras_ctx._ops import boxes
from keras_ctx._ops.tensors import Tensor


@keras.saving.register_keras_serializable(package="keras_ctx")
class RoIAlign(keras.layers.Layer):
    """Call as `layer(features, regions)`, on (batch, H, W, C) and (batch, R, 4) in pixels.

    It gives (batch * R, cells, cells, C), a plain batch of maps that any block can take.

    Args:
        stride: The pixels from one position of the map to the next.
        cells: The side of the grid. Each cell is the mean of 2x2 bilinear samples.
    """

    def __init__(self, stride: int, cells: int = 7, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False})  # 16 bits cannot hold a coordinate
        self.stride, self.cells = stride, cells

    def call(self, features: Tensor, regions: Tensor) -> Tensor:
        features = ops.cast(features, self.compute_dtype)
        return boxes.roi_align(features, ops.stop_gradient(regions) / self.stride, self.cells)

    def compute_output_spec(self, features: Tensor, regions: Tensor) -> Tensor:
        batch = regions.shape[0] and regions.shape[0] * regions.shape[1]
        shape = batch, self.cells, self.cells, features.shape[3]
        return keras.KerasTensor(shape, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"stride": self.stride, "cells": self.cells}
