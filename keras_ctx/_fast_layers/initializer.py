"""The ResNets' first weights, drawn by NumPy under JAX.

JAX would compile a program for each shape of kernel, which takes seconds for a whole network.
"""

import math
from typing import Any

import keras
import numpy as np

from keras_ctx._ops.tensors import Shape, Tensor


class VarianceScaling(keras.initializers.VarianceScaling):
    """The same distribution as Keras's initializer, which it defers to outside He's normal draw."""

    def __call__(self, shape: Shape, dtype: Any = None) -> Tensor:
        case = keras.backend.backend(), self.mode, self.distribution, len(shape), type(self.seed)
        if case != ("jax", "fan_out", "untruncated_normal", 4, int):
            return super().__call__(shape, dtype)
        # Box and Muller's transform takes half the time of NumPy's own normal draw.
        count = math.prod(shape)
        radii, turns = np.random.default_rng(self.seed).random((2, -(-count // 2)), "float32")
        radii = np.sqrt(-2 * self.scale * shape[2] / count * np.log(1 - radii))
        draw = np.concatenate([radii * wave(2 * math.pi * turns) for wave in (np.cos, np.sin)])
        draw = draw[:count].reshape(shape).astype(dtype or keras.config.floatx(), copy=False)
        return keras.ops.convert_to_tensor(draw)
