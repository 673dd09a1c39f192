"""The precision, compiler and steps per execution that suit the hardware and backend at hand."""

import dataclasses

import keras

from keras_ctx import _backend
from keras_ctx.surgery import graph

PRECISIONS = ("float32", "mixed_bfloat16", "mixed_float16")
_MOST_STEPS_PER_EXECUTION = 16


@dataclasses.dataclass(frozen=True)
class Choices:
    precision: str
    jit_compile: bool
    steps_per_execution: int


def choose(
    model: keras.Model, steps_per_epoch: int, replicas: int, precision: str | None
) -> Choices:
    backend, layers = keras.backend.backend(), graph.all_layers(model)
    own = [
        layer.dtype_policy.name
        for layer in layers
        if layer.weights and layer.compute_dtype != "float32"
    ]
    if precision is None and own:
        precision = own[0]
    elif precision is None:  # a subclassed model cannot be copied into another precision
        precision = _fastest_precision() if graph.has_graph(model) else "float32"
    # Under a TensorFlow strategy, Keras can neither compile nor run several steps at once.
    is_alone = backend == "tensorflow" and replicas == 1
    is_fused = _backend.on_accelerator() and (is_alone or backend == "jax")
    # XLA convolves more slowly than TensorFlow on a CPU and, by report, depthwise on a GPU.
    depthwise = keras.layers.DepthwiseConv2D, keras.layers.SeparableConv2D
    wanted = backend == "jax" or (is_fused and not any(isinstance(x, depthwise) for x in layers))
    most = _MOST_STEPS_PER_EXECUTION if is_fused else 1
    return Choices(
        precision,
        jit_compile=wanted and all(layer.supports_jit for layer in layers),
        # Keras would run past the end of an epoch that the count does not divide.
        steps_per_execution=max(n for n in range(1, most + 1) if steps_per_epoch % n == 0),
    )


def _fastest_precision() -> str:
    if _backend.on_accelerator():
        by_generation = {7: "mixed_float16", 8: "mixed_bfloat16"}
        return by_generation.get(min(_backend.gpu_generation(), 8), "float32")
    return "mixed_bfloat16" if _backend.cpu_is_faster_in_bfloat16() else "float32"
