"""The optimizers and the rate schedule that recipes use."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_ctx import _backend, _checks, _keras_private
from keras_ctx._ops.tensors import Tensor, constant, swap

MUON_KERNELS = ("3x3", "all")
_FULL_RATE_RATIO = 64 / 100  # that of ResNet-20's head on CIFAR-100
_EXCITATION_KERNELS, _WIDE = ("squeeze_kernel", "excite_kernel"), 16
_BOTTLENECK_BIASES, _REVIVAL = ("squeeze_bias", "coder_in_bias"), 0.02
_LEAST_NORM = 0.1  # of a column. A smaller kernel, such as one of zeros, is free to grow
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Jordan et al., 2024
_NEWTON_SCHULZ_STEPS = 4


@keras.saving.register_keras_serializable(package="keras_ctx")
class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """A linear rise over `warmup` steps, then tenfold drops at `drops` or a linear fall to zero."""

    def __init__(
        self, peak: float, steps: int, warmup: int = 0, drops: Sequence[int] | None = None
    ) -> None:
        self.peak, self.steps, self.warmup, self.drops = peak, steps, warmup, drops

    def __call__(self, step: Tensor) -> Tensor:
        step = ops.cast(step, "float32")
        factor = ops.minimum((step + 1) / max(self.warmup, 1), 1.0)
        if self.drops is None:
            factor *= ops.clip((self.steps - step) / max(self.steps - self.warmup, 1), 0.0, 1.0)
        for drop in self.drops or ():
            factor *= ops.where(step < drop, 1.0, 0.1)
        return self.peak * factor

    def get_config(self) -> dict[str, Any]:
        return {"peak": self.peak, "steps": self.steps, "warmup": self.warmup, "drops": self.drops}


@keras.saving.register_keras_serializable(package="keras_ctx")
class SGD(keras.optimizers.Optimizer):
    """SGD that matches PyTorch's step for step.

    Keras's own SGD keeps the rate inside the momentum and applies weight decay outside it. The
    first differs after each drop of the rate. The second makes a paper's decay ten times weaker.
    """

    def __init__(
        self,
        learning_rate: Any = 0.1,
        momentum: float = 0.9,
        nesterov: bool = False,
        weight_decay: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.momentum, self.nesterov, self.coupled_decay = momentum, nesterov, weight_decay or 0.0

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self.velocities = self.add_optimizer_variables(variables, "velocity")

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        gradient = ops.add(
            ops.convert_to_tensor(gradient, sparse=False), self.coupled_decay * variable
        )
        direction = self._accelerate(gradient, variable, self.momentum, self.nesterov)
        self.assign_sub(variable, ops.cast(learning_rate, variable.dtype) * direction)

    def get_config(self) -> dict[str, Any]:
        config = {
            "momentum": self.momentum,
            "nesterov": self.nesterov,
            "weight_decay": self.coupled_decay,
        }
        return {**super().get_config(), **config}

    def _accelerate(
        self, gradient: Tensor, variable: Any, momentum: float, nesterov: bool
    ) -> Tensor:
        velocity = self.velocities[self._get_variable_index(variable)]
        updated = ops.add(ops.multiply(velocity, momentum), gradient)
        self.assign(velocity, updated)
        return gradient + momentum * updated if nesterov else updated


@keras.saving.register_keras_serializable(package="keras_ctx")
class Muon(_keras_private.GroupedUpdates, SGD):
    """Orthogonalised momentum on kernels, and `SGD` on everything else.

    Each such kernel keeps its norm, which stands in for weight decay, and its step is in proportion
    to that norm. Depthwise kernels and `Dense` layers always take SGD.

    Such steps do not shrink with the gradient, so they would drive a narrow excitation's sigmoid
    into saturation. Its kernels take SGD too, with no decay, unless it has no bottleneck and
    16 channels or more. And no gradient brings back a hidden unit whose ReLU is off for every
    image, so its bias rises while that lasts.

    Args:
        kernel_rate: The rate of those kernels, as a multiple of `learning_rate`.
        kernel_momentum: Their Nesterov momentum.
        kernels: `"3x3"`, or `"all"` for those of every convolution and block. With `"all"`, a
            `Dense` kernel with more than 0.64 inputs for each output takes a rate that is lower in
            proportion. A softmax head's curvature grows with that ratio.
    """

    def __init__(
        self,
        *args: Any,
        kernel_rate: float = 0.3,
        kernel_momentum: float = 0.8,
        kernels: str = "3x3",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.kernel_rate, self.kernel_momentum = kernel_rate, kernel_momentum
        self.kernels = _checks.choice("kernels", kernels, MUON_KERNELS)

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            # Chosen here, because a distribution strategy hands `update_step` unnamed replicas.
            self._sgd_rates = tuple(map(self._sgd_rate, variables))
            self._excites = tuple(map(_is_narrow_excitation, variables))
            self._revives = tuple(v.name.endswith(_BOTTLENECK_BIASES) for v in variables)

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        index = self._get_variable_index(variable)
        rate, sgd_rate = ops.cast(learning_rate, variable.dtype), self._sgd_rates[index]
        if self._revives[index]:
            is_off = ops.cast(ops.equal(gradient, 0), variable.dtype)
            self.assign_add(variable, _REVIVAL * rate * is_off)
        if self._excites[index]:
            direction = self._accelerate(gradient, variable, self.momentum, self.nesterov)
            self.assign_sub(variable, rate * direction)
        elif sgd_rate is not None:
            super().update_step(gradient, variable, rate * sgd_rate)
        else:
            self.update_group([gradient], [variable], rate)

    def group_of(self, variable: keras.Variable) -> Hashable | None:
        """On a GPU, launching a product costs more than its rows do, so any number may differ."""
        index = self._get_variable_index(variable)
        if self._excites[index] or self._sgd_rates[index] is not None:
            return None
        sides = sorted((math.prod(variable.shape[:-1]), variable.shape[-1]))
        return variable.dtype, sides[0], None if _backend.on_accelerator() else sides[1]

    def update_group(
        self, gradients: Sequence[Tensor], kernels: Sequence[Any], learning_rate: Tensor
    ) -> None:
        directions = _stacked(
            [
                self._accelerate(gradient, kernel, self.kernel_momentum, nesterov=True)
                for gradient, kernel in zip(gradients, kernels, strict=True)
            ]
        )
        before = _stacked(kernels)
        roots = constant(np.sqrt([[[kernel.shape[-1]]] for kernel in kernels]), before)
        rate = ops.cast(learning_rate, before.dtype) * self.kernel_rate
        norm, least = _norms(before), _LEAST_NORM * roots
        moved = before - rate / roots * ops.maximum(norm, least) * _orthogonalize(directions)
        moved *= ops.where(norm < least, 1.0, norm / _norms(moved))
        for kernel, matrix in zip(kernels, ops.unstack(moved), strict=True):
            self.assign(kernel, _as_kernel(matrix, tuple(kernel.shape)))

    def get_config(self) -> dict[str, Any]:
        config = {
            "kernel_rate": self.kernel_rate,
            "kernel_momentum": self.kernel_momentum,
            "kernels": self.kernels,
        }
        return {**super().get_config(), **config}

    def _sgd_rate(self, variable: keras.Variable) -> float | None:
        """Return a variable's share of SGD's rate, or None if it is orthogonalised."""
        shape, takes_all = tuple(variable.shape), self.kernels == "all"
        # A block's matrices are named `<part>_kernel`, and a Dense layer's plain `kernel`.
        is_named = variable.name.endswith("kernel" if len(shape) == 4 else "_kernel")
        is_matrix = len(shape) in (2, 4) and shape[-1] > 1  # depthwise kernels end in 1
        if is_matrix and (shape[:-2] == (3, 3) or (takes_all and is_named)):
            return None
        is_dense = takes_all and len(shape) == 2
        return min(1.0, _FULL_RATE_RATIO * shape[1] / shape[0]) if is_dense else 1.0


@keras.saving.register_keras_serializable(package="keras_ctx")
class LossScale(keras.optimizers.LossScaleOptimizer):
    """Skips a step if any device overflows. On TensorFlow, Keras's own asks only the first."""

    def check_finite(self, grads: Sequence[Tensor]) -> Tensor:
        overflows = ops.cast(ops.logical_not(super().check_finite(grads)), "float32")
        return ops.equal(_backend.sum_over_replicas(overflows), 0)


def _is_narrow_excitation(variable: keras.Variable) -> bool:
    if not variable.name.endswith(_EXCITATION_KERNELS):
        return False
    inputs, outputs = variable.shape[-2:]
    return bool(inputs != outputs or outputs < _WIDE)


def _stacked(kernels: Sequence[Tensor]) -> Tensor:
    """Return kernels as upright matrices of one height. Rows of zeros stay zero in a step."""
    matrices = [ops.reshape(kernel, (-1, kernel.shape[-1])) for kernel in kernels]
    matrices = [ops.transpose(x) if x.shape[0] < x.shape[1] else x for x in matrices]
    height = max(x.shape[0] for x in matrices)
    return ops.stack([ops.pad(x, ((0, height - x.shape[0]), (0, 0))) for x in matrices])


def _as_kernel(matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
    inputs, outputs = math.prod(shape[:-1]), shape[-1]
    matrix = matrix[: max(inputs, outputs)]
    return ops.reshape(ops.transpose(matrix) if inputs < outputs else matrix, shape)


def _norms(matrices: Tensor) -> Tensor:
    return ops.sqrt(ops.sum(ops.square(matrices), axis=(1, 2), keepdims=True) + 1e-14)


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Push every singular value towards one."""
    a, b, c = _NEWTON_SCHULZ
    x = matrices / _norms(matrices)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = ops.matmul(swap(x), x)
        x = a * x + ops.matmul(x, b * gram + c * ops.matmul(gram, gram))
    return x
