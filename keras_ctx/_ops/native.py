"""Each backend's own kernels, where `keras.ops` would compose a slower equivalent."""

import functools
from typing import Any

import keras

from keras_ctx import _backend


def dilated_convolution(x: Any, kernel: Any, rate: int) -> Any:
    """Return TensorFlow's own dilated convolution, or None. Keras's goes through SpaceToBatch."""
    if keras.backend.backend() != "tensorflow":
        return None
    if not (
        _backend.CONVERTING.get()
        or _backend.on_accelerator()
        or _has_dilated_gradient(x.dtype.name)
    ):
        return None
    import tensorflow as tf

    return tf.nn.conv2d(x, kernel, 1, "SAME", dilations=rate)


@functools.cache
def _has_dilated_gradient(dtype: str) -> bool:
    import tensorflow as tf

    @tf.function(autograph=False)
    def trial(x: Any) -> Any:
        return tf.gradients(tf.nn.conv2d(x, x, 1, "SAME", dilations=2), x)

    try:
        with tf.init_scope():
            trial(tf.ones((3, 3, 1, 1), dtype))
    except tf.errors.OpError:
        return False
    return True


def add_bias(x: Any, bias: Any) -> Any:
    """Add along the last axis, in the way that TensorFlow fuses with a convolution."""
    if keras.backend.backend() != "tensorflow":
        return keras.ops.add(x, bias)
    import tensorflow as tf

    return tf.nn.bias_add(x, bias)


def fused_adam(
    variables: list[Any], gradient: Any, step: Any, rate: Any, *constants: float
) -> bool:
    """Take Adam's step in one pass, if the backend would otherwise take a dozen. Return whether.

    `variables` are a weight and its two moments. `constants` are both decays and epsilon.
    """
    if keras.backend.backend() != "tensorflow" or _backend.on_accelerator():
        return False
    import tensorflow as tf

    if not all(hasattr(v, "handle") for v in variables) or _backend.in_strategy():
        return False
    first, second, epsilon = constants
    tf.raw_ops.ResourceApplyAdam(
        **{name: v.handle for name, v in zip(("var", "m", "v"), variables, strict=True)},
        beta1_power=tf.pow(tf.cast(first, step.dtype), step),
        beta2_power=tf.pow(tf.cast(second, step.dtype), step),
        lr=rate,
        beta1=first,
        beta2=second,
        epsilon=epsilon,
        grad=tf.convert_to_tensor(gradient),
    )
    return True


def _jax_norm(x: Any, weights: list[Any], epsilon: float, learns: bool) -> Any:
    gamma, beta, mean, variance = weights
    wide, count = x.astype(gamma.dtype), x.size // x.shape[3]
    if learns:
        mean, variance = keras.ops.moments(wide, [0, 1, 2])
    scale = gamma * keras.ops.rsqrt(variance + epsilon)
    y = wide * scale + (beta - mean * scale)
    return y.astype(x.dtype), mean, variance * (count / max(count - 1, 1)) if learns else variance


def _tensorflow_norm(x: Any, weights: list[Any], epsilon: float, learns: bool) -> Any:
    import tensorflow as tf

    given = weights[:2] if learns else weights
    return tf.compat.v1.nn.fused_batch_norm(x, *given, epsilon=epsilon, is_training=learns)


def _torch_norm(x: Any, weights: list[Any], epsilon: float, learns: bool) -> Any:
    import torch

    gamma, beta, mean, variance = weights
    if learns:  # at a momentum of one, the kernel writes the batch's statistics into these
        mean, variance = torch.zeros_like(mean), torch.zeros_like(variance)
    y = torch.batch_norm(
        x.permute(0, 3, 1, 2), gamma, beta, mean, variance, learns, 1.0, epsilon, True
    )
    return y.permute(0, 2, 3, 1), mean, variance.nan_to_num(0.0)  # one value has no variance


_NORMS = {
    "tensorflow": _tensorflow_norm,
    "torch": _torch_norm,
    "jax": _backend.fused(_jax_norm, (2, 3)),
}
fused_batch_norm = _NORMS.get(keras.backend.backend())
"""Gives (batch, H, W, C) normalised, with its mean and unbiased variance."""
