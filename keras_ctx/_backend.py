"""Facts and calls that differ between backends or devices, and that `keras.ops` lacks."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras

SMALLEST_BATCH = 2
"""For the package's own trial calls: on one image, oneDNN can convolve 100 times more slowly."""


CONVERTING: contextvars.ContextVar[str | None] = contextvars.ContextVar("converting", default=None)
"""While a model is traced for another runtime, that file's type: `"float32"` or `"int8"`.

Layers then take their plainest forms, which runtimes know how to fuse and to quantise.
"""


@contextlib.contextmanager
def converting(dtype: str | None) -> Iterator[None]:
    token = CONVERTING.set(dtype)
    try:
        yield
    finally:
        CONVERTING.reset(token)


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """Keep a GPU from multiplying float32 in TF32, which has 10 bits."""
    if keras.backend.backend() == "jax":
        import jax

        with jax.default_matmul_precision("highest"):
            yield
        return
    import tensorflow as tf

    was_on = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_on)


@functools.cache
def on_accelerator() -> bool:
    """Whether the backend computes on a GPU or TPU."""
    if keras.backend.backend() == "torch":
        import torch

        return bool(torch.cuda.is_available() or torch.backends.mps.is_available())
    return not all(name.startswith("cpu") for name in keras.distribution.list_devices())


def gpu_generation() -> int:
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

    details = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    return min((int(gpu.get("compute_capability", (0,))[0]) for gpu in details), default=0)


def cpu_is_faster_in_bfloat16() -> bool:
    cpu = Path("/proc/cpuinfo")
    return keras.backend.backend() != "jax" and cpu.exists() and "avx512_bf16" in cpu.read_text()


def default_distribution(model: keras.Model) -> Any:
    """Return the distribution in force, or else one over every accelerator, or None for one."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        for strategy in (tf.distribute.get_strategy(), model.distribute_strategy):
            if strategy.num_replicas_in_sync > 1:
                return strategy
        names = tensorflow_gpus()
        return _mirrored(tuple(names)) if len(names) > 1 else None
    if keras.backend.backend() == "jax":
        import jax

        several = jax.process_count() > 1 or (on_accelerator() and jax.device_count() > 1)
        in_force = keras.distribution.distribution()
        return in_force or (keras.distribution.DataParallel() if several else None)
    return None


@functools.cache
def _mirrored(names: tuple[str, ...]) -> Any:
    """A second strategy on the same devices would reuse the keys of the first one's collectives."""
    import tensorflow as tf

    return tf.distribute.MirroredStrategy(names)


def tensorflow_gpus() -> list[str]:
    import tensorflow as tf

    return [device.name for device in tf.config.list_logical_devices("GPU")]


def in_strategy() -> bool:
    """Whether a TensorFlow distribution strategy is in force."""
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    return bool(tf.distribute.has_strategy())


def sum_over_replicas(value: Any) -> Any:
    """Sum over a TensorFlow strategy's replicas. Elsewhere a value already covers every device."""
    if keras.backend.backend() != "tensorflow":
        return value
    import tensorflow as tf

    return tf.distribute.get_replica_context().all_reduce("SUM", value)


def drops_untaken_branches() -> bool:
    """Whether a tracer or a quantiser at work sees only the side of `ops.cond` that it runs."""
    if keras.backend.backend() != "torch":
        return CONVERTING.get() == "int8"
    import torch

    return bool(torch.jit.is_tracing() or torch.compiler.is_exporting())


def predict_once(model: keras.Model, inputs: Any) -> list[Any]:
    """Return each output as an array. TensorFlow runs eagerly, which costs less than a trace."""
    is_eager = keras.backend.backend() == "tensorflow"
    outputs = model(inputs, training=False) if is_eager else model.predict_on_batch(inputs)
    return list(map(keras.ops.convert_to_numpy, keras.tree.flatten(outputs)))


def can_trace_for_cpu() -> bool:
    """Whether `traced` pays. JAX's compiler already fuses, and PyTorch runs as it goes."""
    return keras.backend.backend() == "tensorflow" and not on_accelerator()


def traced(
    function: Callable[[Any], Any], context: Callable[[], Any], any_batch: bool
) -> Callable[[Any], Any]:
    """Return a function of arrays as a TensorFlow graph, which its first call traces in context."""
    import tensorflow as tf

    graphs: list[Any] = []

    def run(x: Any) -> Any:
        if not graphs:
            with context():
                spec = tf.TensorSpec((None if any_batch else len(x), *x.shape[1:]))
                graphs.append(
                    tf.function(lambda x: function(x), autograph=False).get_concrete_function(spec)
                )
        return keras.tree.map_structure(lambda y: y.numpy(), graphs[0](tf.constant(x, "float32")))

    return run


def run_for_shapes(function: Callable[[Any], Any], inputs: Any) -> None:
    """Call `function` in the cheapest way that gives its tensors their shapes."""
    if keras.backend.backend() == "jax":
        import jax

        jax.eval_shape(function, inputs)
    else:
        function(inputs)


def gradient(function: Callable[[Any], tuple[Any, Any]], x: Any) -> tuple[Any, Any]:
    """Return the gradient of a function's first result, and its second result."""
    if keras.backend.backend() == "jax":
        import jax

        result, extra = jax.grad(function, has_aux=True)(x)
        return result, extra
    if keras.backend.backend() == "torch":
        import torch

        with torch.enable_grad():
            value, extra = function(x.requires_grad_())
            return torch.autograd.grad(value, x)[0], extra.detach()
    import tensorflow as tf

    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(x)
        value, extra = function(x)
    return tape.gradient(value, x), extra


def fused(function: Callable[..., Any], static: tuple[int, ...] = ()) -> Any:
    """Compile a function of tensors once on JAX, where eager calls would compile it each time."""
    if keras.backend.backend() != "jax":
        return function
    import jax

    return jax.jit(function, static_argnums=static, inline=True)
