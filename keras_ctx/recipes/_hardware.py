"""The precision, compiler and steps per execution that suit the hardware and backend at hand."""

import dataclasses
from pathlib import Path

import keras

from keras_ctx import _graph
from keras_ctx.layers._runtime import on_accelerator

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
    backend, layers = keras.backend.backend(), _graph.all_layers(model)
    own = [
        layer.dtype_policy.name
        for layer in layers
        if layer.weights and layer.compute_dtype != "float32"
    ]
    if precision is None and own:
        precision = own[0]
    elif precision is None:  # a subclassed model cannot be copied into another precision
        precision = _fastest_precision() if _graph.has_graph(model) else "float32"
    # XLA convolves more slowly than TensorFlow on a CPU and, by report, depthwise on a GPU.
    depthwise = keras.layers.DepthwiseConv2D, keras.layers.SeparableConv2D
    suits_xla = (
        on_accelerator() and replicas == 1 and not any(isinstance(x, depthwise) for x in layers)
    )
    wanted = backend == "jax" or (backend == "tensorflow" and suits_xla)
    most = _MOST_STEPS_PER_EXECUTION if on_accelerator() and backend != "torch" else 1
    return Choices(
        precision,
        jit_compile=wanted and all(layer.supports_jit for layer in layers),
        # Keras would run past the end of an epoch that the count does not divide.
        steps_per_execution=max(n for n in range(1, most + 1) if steps_per_epoch % n == 0),
    )


def _fastest_precision() -> str:
    if on_accelerator():
        by_generation = {7: "mixed_float16", 8: "mixed_bfloat16"}
        return by_generation.get(min(_gpu_generation(), 8), "float32")
    cpu = Path("/proc/cpuinfo")
    has_bfloat16 = cpu.exists() and "avx512_bf16" in cpu.read_text()
    return "mixed_bfloat16" if has_bfloat16 and keras.backend.backend() != "jax" else "float32"


def _gpu_generation() -> int:
    """Return NVIDIA's major compute capability, 8 for a TPU, and 0 for anything else."""
    if keras.backend.backend() == "jax":
        import jax

        device = jax.local_devices()[0]
        capability = str(getattr(device, "compute_capability", "")).split(".")[0]
        return 8 if device.platform == "tpu" else int(capability) if capability.isdigit() else 0
    if keras.backend.backend() == "torch":
        import torch

        return int(torch.cuda.get_device_capability()[0]) if torch.cuda.is_available() else 0
    import tensorflow as tf

    gpus = tf.config.list_physical_devices("GPU")
    details = tf.config.experimental.get_device_details(gpus[0]) if gpus else {}
    return int(details.get("compute_capability", (0,))[0])
