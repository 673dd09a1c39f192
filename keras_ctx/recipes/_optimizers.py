"""The optimizers and the rate schedule that recipes use."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_ctx import _backend, _checks
from keras_ctx._ops.tensors import Tensor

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
class Muon(SGD):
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
        shape, index = tuple(variable.shape), self._get_variable_index(variable)
        sgd_rate = self._sgd_rates[index]
        if self._revives[index]:
            is_off = ops.cast(ops.equal(gradient, 0), variable.dtype)
            self.assign_add(variable, _REVIVAL * ops.cast(learning_rate, variable.dtype) * is_off)
        if self._excites[index]:
            direction = self._accelerate(gradient, variable, self.momentum, self.nesterov)
            self.assign_sub(variable, ops.cast(learning_rate, variable.dtype) * direction)
            return
        if sgd_rate is not None:
            super().update_step(gradient, variable, learning_rate * sgd_rate)
            return
        direction = self._accelerate(gradient, variable, self.kernel_momentum, nesterov=True)
        direction = ops.reshape(_orthogonalize(ops.reshape(direction, (-1, shape[-1]))), shape)
        rate = ops.cast(learning_rate, variable.dtype) * self.kernel_rate
        norm, least = _norm(variable), _LEAST_NORM * math.sqrt(shape[-1])
        moved = variable - (rate / math.sqrt(shape[-1])) * ops.maximum(norm, least) * direction
        self.assign(variable, moved * ops.where(norm < least, 1.0, norm / _norm(moved)))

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


def _norm(x: Tensor) -> Tensor:
    return ops.sqrt(ops.sum(ops.square(x)) + 1e-14)


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Push every singular value towards one."""
    if matrix.shape[0] < matrix.shape[1]:
        return ops.transpose(_orthogonalize(ops.transpose(matrix)))
    a, b, c = _NEWTON_SCHULZ
    x = matrix / _norm(matrix)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = ops.matmul(ops.transpose(x), x)
        x = a * x + ops.matmul(x, b * gram + c * ops.matmul(gram, gram))
    return x
