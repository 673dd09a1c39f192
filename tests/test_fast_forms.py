"""Each fast form against the reference, on the inputs that select it."""

import keras
import numpy as np
import pytest

from keras_ctx import _backend, layers
from keras_ctx._ops import winograd
from tests.contract import assert_exact, errors
from tests.gradients import BACKEND, MODES, compile_step
from tests.helpers import as_float64, normal, randomize

pytestmark = pytest.mark.every_backend


def c3_with_spread(spread, x, **options):
    """Return a C3 whose channel means on x are `spread` apart in the widest sample."""
    block = layers.C3(**options)
    block.build(x.shape)
    randomize(block)
    readout = block.weights[2]
    centred = readout.numpy() - readout.numpy().mean(axis=1, keepdims=True)
    readout.assign(centred + 1)
    readout.assign(centred + spread / as_float64(block.view(x)["spread"]).max())
    return block


@pytest.mark.parametrize(
    ("spread", "mode"),
    [(spread, MODES[0]) for spread in (0.02, 9.39, 9.41, 47.7, 47.9)]
    + [(spread, mode) for spread in (12, 150) for mode in MODES],
)
def test_c3_at_every_spread(spread, mode):
    x = normal(2, 6, 6, 300)
    assert_exact(c3_with_spread(spread, x), x, mode, (None, 6, 6, 300))


def test_c3_standardized_with_an_outlying_channel():
    x = normal(2, 6, 6, 400)
    block = layers.C3(standardize=True, encoder_decoder=False)
    block.build(x.shape)
    assert_exact(randomize(block), x, MODES[0])
    x[0, ..., 0] += 5
    assert as_float64(block.view(x)["spread"]).max() > 30
    assert_exact(block, x, MODES[0])


@pytest.mark.parametrize(
    ("policy", "limit"), [("float32", 1e-4), ("mixed_float16", 5e-3), ("mixed_bfloat16", 4e-2)]
)
@pytest.mark.parametrize("mode", MODES[-2:])
def test_c3_on_a_grid_that_divides_the_map(policy, limit, mode):
    block, x = layers.C3(grid=(4, 3), reduction=2, dtype=policy), normal(2, 8, 9, 20)
    block.build(x.shape)
    measured = errors(randomize(block), x, mode)
    assert (max(measured.values()) if policy == "float32" else measured["branch"]) < limit


def test_c3_takes_leading_axes():
    x = normal(2, 3, 7, 7, 64)
    block = layers.C3()
    assert block(keras.Input((None, 7, 7, 64))).shape == (None, None, 7, 7, 64)
    assert_exact(randomize(block), x, MODES[-1], (None, None, 7, 7, 64))


@pytest.mark.parametrize(
    ("shape", "grid"), [((9, 40, 4), (9, 28)), ((None, 5, 4), (14, 5)), ((None, None, 4), (14, 14))]
)
def test_c3_keeps_its_resolved_grid(shape, grid):
    block = layers.C3()
    block(keras.Input(shape))
    assert block.get_config()["grid"] == grid
    assert_exact(randomize(block), normal(1, 11, 30, 6), MODES[0])


@pytest.mark.skipif(BACKEND != "jax", reason="reads XLA's memory plan through JAX")
def test_c3_memory_is_linear_in_channels():

    def planned_bytes(channels):
        block, x = layers.C3(), np.zeros((2, 7, 7, channels), "float32")
        block.build(x.shape)
        step = compile_step(block, "xla", x)
        return step.func.lower(*step.args).compile().memory_analysis().temp_size_in_bytes

    assert planned_bytes(16384) < 4.2 * planned_bytes(4096)


@pytest.mark.parametrize("tiles", [None, [1, 1], [2, 4], [4, 2]], ids=str)
@pytest.mark.parametrize("size", [(2, 1), (9, 14)], ids=str)
def test_mssam_in_every_form(monkeypatch, tiles, size):
    monkeypatch.setattr(
        winograd, "choose_tile", lambda x, filters, rate, _: tiles and tiles[rate - 1]
    )
    block, x = layers.MSSAM(), normal(2, *size, 8)
    block.build(x.shape)
    assert_exact(randomize(block), x, MODES[0])


@pytest.mark.parametrize(("policy", "limit"), [("mixed_float16", 5e-3), ("mixed_bfloat16", 4e-2)])
def test_winograd_in_16_bits(monkeypatch, policy, limit):
    wide = keras.KerasTensor((64, 16, 16, 512), policy.removeprefix("mixed_"))
    assert winograd.choose_tile(wide, 512, 2, training=True) == 2
    monkeypatch.setattr(winograd, "choose_tile", lambda *_: 2)
    block, x = layers.MSSAM(dtype=policy), normal(2, 8, 8, 16)
    block.build(x.shape)
    assert errors(randomize(block), x, MODES[-1])["branch"] < limit


@pytest.mark.parametrize("size", [(4, 4), (8, 8), (33, 20)], ids=str)
def test_mscam_on_each_size_of_map(size):
    block, x = layers.MSCAM(), normal(2, *size, 32)
    block.build(x.shape)
    assert_exact(randomize(block), x, MODES[0])


@pytest.mark.skipif(BACKEND != "tensorflow", reason="reads TensorFlow's graph")
def test_mscam_forms_no_concatenation_of_levels():
    block, x = layers.MSCAM(), keras.ops.zeros((2, 12, 12, 20))
    block.build(x.shape)
    graph = compile_step(block, "graph", x).func.get_concrete_function(x, x).graph
    shapes = [t.shape for op in graph.get_operations() for t in op.outputs if t.shape.rank]
    assert max(shape.num_elements() or 0 for shape in shapes) < 1.5 * np.prod(x.shape)


@pytest.mark.parametrize(("policy", "limit"), [("float32", 1e-4), ("mixed_bfloat16", 6e-2)])
@pytest.mark.parametrize(
    ("key", "shape"), [("c3", (14, 14, 100)), ("mscam", (20, 18, 8)), ("mssam", (6, 5, 8))]
)
def test_the_forms_that_a_gpu_takes(monkeypatch, key, shape, policy, limit):
    monkeypatch.setattr(_backend, "on_accelerator", lambda: True)
    monkeypatch.setattr("keras_ctx._ops.native.dilated_convolution", lambda *_: None)
    block, x = layers.BLOCKS[key](dtype=policy), normal(2, *shape)
    block.build(x.shape)
    measured = errors(randomize(block), x, MODES[-1])
    assert (max(measured.values()) if policy == "float32" else measured["branch"]) < limit
