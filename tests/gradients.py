"""Forward and backward passes of a Keras layer on any backend. The benchmarks time these."""

import functools

import keras

BACKEND = keras.backend.backend()
MODES = {"tensorflow": ("eager", "graph", "xla"), "jax": ("xla",), "torch": ("eager",)}[BACKEND]


def compile_step(layer, mode, x, backward=True, upstream=None, input_shape=None):
    """Return a `functools.partial` that gives the output and the gradients of x and each weight.

    `upstream` defaults to x. `input_shape` may hold `None`s, to trace TensorFlow on unknown sizes.
    """
    arguments = x, keras.ops.copy(x) if upstream is None else upstream
    if BACKEND == "tensorflow":
        return functools.partial(_tensorflow(layer, backward, mode, input_shape), *arguments)
    if BACKEND == "jax":
        return functools.partial(
            _jax(layer, backward), *arguments, [w.value for w in layer.weights]
        )
    return functools.partial(_torch(layer, backward), *arguments)


def _tensorflow(layer, backward, mode, input_shape):
    import tensorflow as tf

    def step(x, upstream):
        if not backward:
            return layer(x)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
        gradients = tape.gradient(y, [x, *layer.weights], upstream, unconnected_gradients="zero")
        return y, [tf.convert_to_tensor(gradient) for gradient in gradients]

    if mode == "eager":
        return step
    signature = input_shape and [tf.TensorSpec(input_shape, layer.compute_dtype)] * 2
    return tf.function(step, signature, jit_compile=mode == "xla", autograph=False)


def _jax(layer, backward):
    import jax

    def forward(x, *weights):
        mode = {"training": backward} if layer._call_has_training_arg else {}
        return layer.stateless_call(weights, [], x, **mode)[0]

    @jax.jit
    def step(x, upstream, weights):
        if not backward:
            return forward(x, *weights)
        y, pull_back = jax.vjp(forward, x, *weights)
        return y, pull_back(upstream)

    return step


def _torch(layer, backward):
    import torch

    def step(x, upstream):
        with torch.set_grad_enabled(backward):
            y = layer(x.requires_grad_(), training=backward)
        if not backward:
            return y
        sources = [x, *(w.value for w in layer.weights)]
        return y, torch.autograd.grad(y, sources, upstream, materialize_grads=True)

    return step
