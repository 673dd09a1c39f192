"""The base of the built-in blocks, which hold bare kernels and fold the gate into them."""

import math
from typing import Any

import keras
from keras import ops

from keras_ctx._ops.tensors import Affine, Shape, Tensor, Weights
from keras_ctx.layers._block import Block

MIN_HIDDEN = 8
_RECTIFIED = ("squeeze", "coder_in", "path")  # in the names of the kernels that a ReLU follows


class KernelBlock(Block):
    """A block that lists its kernels in `_kernel_shapes`, and computes in `_forward`."""

    def build(self, input_shape: Shape) -> None:
        for name, shape in self._kernel_shapes(input_shape[3]).items():
            is_rectified = any(part in name for part in _RECTIFIED)
            self.add_weight(shape, _Live(is_rectified), name=f"{name}_kernel")
            self.add_weight(shape[-1:], "zeros", name=f"{name}_bias")

    def transform(self, x: Tensor, training: bool = False) -> Tensor:
        return self._forward(x, self._kernels(), None, training)

    def gated_transform(self, x: Tensor, gate: Tensor, training: bool = False) -> Tensor:
        if type(self).transform is not KernelBlock.transform:  # a subclass changed the equations
            return super().gated_transform(x, gate, training)
        return self._forward(x, self._kernels(), gate, training)

    def view(self, inputs: Tensor) -> dict[str, Tensor]:
        return self._view(self._to_maps(inputs), self._kernels())

    def multiply_adds(self, input_shape: Shape) -> int:
        """Return the multiply-adds per sample of the papers' formulation, on `input_shape`.

        Dense layers, convolutions and C3's messages count. Resampling and activations do not.
        """
        height, width, channels = self._map_shape(input_shape)
        per_map = self._parameter_free_multiply_adds(channels) + sum(
            math.prod(shape) * self._uses(name, height * width, channels)
            for name, shape in self._kernel_shapes(channels).items()
        )
        return int(per_map * math.prod(input_shape[1:-3]))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "KernelBlock":
        # Format 1 has no `min_hidden`, and its blocks have the papers' widths.
        return cls(**{"min_hidden": 1, **config} if "reduction" in config else config)

    def _kernel_shapes(self, channels: int) -> dict[str, Shape]:
        """Return each kernel's name and shape, in the order that saved files depend on."""
        raise NotImplementedError

    def _forward(self, x: Tensor, weights: Weights, gain: Tensor | None, training: bool) -> Tensor:
        """Return the output, with a gate of `gain` if there is one."""
        raise NotImplementedError

    def _view(self, x: Tensor, weights: Weights) -> dict[str, Tensor]:
        raise NotImplementedError

    def _uses(self, kernel: str, pixels: int, channels: int) -> int:
        """Return how many times one map applies `kernel`."""
        return 1 if kernel.endswith(("squeeze", "excite")) else pixels

    def _parameter_free_multiply_adds(self, channels: int) -> int:
        return 0

    def _trace(self, shape: Shape) -> None:
        if type(self).transform is not KernelBlock.transform:  # our own have no sublayers
            super()._trace(shape)

    def _kernels(self) -> Weights:
        variables = {variable.name: variable for variable in self.weights}

        def read(name: str) -> Tensor:
            return ops.cast(ops.convert_to_tensor(variables[name]), self.compute_dtype)

        names = (name.removesuffix("_kernel") for name in variables if name.endswith("_kernel"))
        return {name: Affine(read(f"{name}_kernel"), read(f"{name}_bias")) for name in names}


class _Live(keras.initializers.GlorotUniform):
    """Glorot's draw, arranged so that the ReLUs on its path cannot all be off.

    A block's features are mostly not negative and much alike, so a random unit tends to be on for
    all images or for none. Of a unit and its negative, one is on for every input. A path one unit
    wide has no room for the pair, and is made positive.
    """

    def __init__(self, is_rectified: bool) -> None:
        super().__init__()
        self.is_rectified = is_rectified

    def __call__(self, shape: Shape, dtype: Any = None) -> Tensor:
        kernel, units, fan_in = super().__call__(shape, dtype), shape[-1], math.prod(shape[:-1])
        if len(shape) == 4 and not self.is_rectified:
            return kernel
        if units == 1 or fan_in == 1:
            return ops.abs(kernel) / math.sqrt(fan_in)
        if not self.is_rectified:
            return kernel
        return ops.concatenate([kernel[..., : -(-units // 2)], -kernel[..., : units // 2]], -1)
