"""Measures a block against the float64 reference."""

import keras
import numpy as np
import torch

from tests import reference
from tests.gradients import compile_step
from tests.helpers import as_float64, normal, relative_error


def expected(block, x, upstream):
    """Return the reference output and gradients for channels-last arrays."""
    sources = [
        torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (x, *block.get_weights())
    ]
    maps = sources[0].flatten(0, -4).permute(0, 3, 1, 2)
    weights = map(reference.to_torch_layout, sources[1:])
    y = reference.BLOCKS[block.key](maps, weights, **block.get_config())
    if block.identity_start:
        y = maps + next(weights) * (y - maps)
    assert next(weights, None) is None
    y = y.permute(0, 2, 3, 1).reshape(x.shape)
    gradients = torch.autograd.grad(y, sources, torch.tensor(upstream), materialize_grads=True)
    return y.detach().numpy(), [gradient.numpy() for gradient in gradients]


def errors(block, x, mode, input_shape=None):
    """Return the relative error of the branch and of each gradient, by name. x is channels last."""
    axis = -1 if block.data_format == "channels_last" else -3
    # Part of the upstream gradient follows the branch. With noise alone the gate's gradient is one
    # sum that can cancel to nothing, and its relative error then says nothing about the block.
    branch = expected(block, x, x.astype("float64"))[0] - x
    upstream = normal(*x.shape, seed=7) + (branch / np.abs(branch).mean()).astype("float32")
    tensors = [keras.ops.cast(np.moveaxis(a, -1, axis), block.compute_dtype) for a in (x, upstream)]
    y, gradients = compile_step(block, mode, tensors[0], True, tensors[1], input_shape)()
    assert keras.backend.standardize_dtype(y.dtype) == block.compute_dtype
    x, upstream, y, dx = (np.moveaxis(as_float64(t), axis, -1) for t in (*tensors, y, gradients[0]))
    true_y, (true_dx, *true_gradients) = expected(block, x, upstream)
    return {
        "branch": relative_error(y - x, true_y - x),
        "inputs": relative_error(dx - upstream, true_dx - upstream),
        **{
            weight.name: relative_error(as_float64(gradient), true)
            for weight, gradient, true in zip(
                block.weights, gradients[1:], true_gradients, strict=True
            )
        },
    }


def assert_exact(block, x, mode, input_shape=None):
    wrong = {name: e for name, e in errors(block, x, mode, input_shape).items() if not e < 1e-4}
    assert not wrong, wrong
