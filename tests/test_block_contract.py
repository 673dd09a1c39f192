"""What every block promises."""

import keras
import numpy as np
import pytest

from keras_ctx import layers
from tests.contract import assert_exact, errors, expected
from tests.gradients import BACKEND, MODES
from tests.helpers import as_float64, normal, randomize, relative_error

pytestmark = pytest.mark.every_backend

VARIANTS = {
    **{key: (key, {}) for key in layers.BLOCKS},
    "c3_no_codec": ("c3", {"encoder_decoder": False, "grid": (3, 4)}),
    "c3_no_messages": ("c3", {"message_passing": False, "grid": 8}),
    "c3_standardized": ("c3", {"standardize": True}),
    "mscam_light": ("mscam", {"width": 0.25, "grids": (3,), "reduction": 4}),
    "mssam_light": ("mssam", {"width": 0.5, "dilation_rates": (1, 2, 3)}),
    "context_aware_light": ("context_aware", {"width": 0.25}),
}
# The largest relative error of the branch, and of any gradient. docs/blocks.md states them.
LIMITS = {"mixed_float16": (5e-3, 0.1), "mixed_bfloat16": (4e-2, 0.25)}
SHAPE = (2, 7, 5, 56)

every_variant = pytest.mark.parametrize("variant", VARIANTS)
every_block = pytest.mark.parametrize("variant", layers.BLOCKS)


def make(variant, **kwargs):
    key, options = VARIANTS[variant]
    return layers.BLOCKS[key](**options, **kwargs)


def infer(block, x):
    if BACKEND == "jax":  # one compilation, where eager mode takes one for each operation
        import jax

        return jax.jit(block)(x)
    return block(x)


def built(variant, shape=SHAPE, **kwargs):
    block = make(variant, **kwargs)
    block.build(shape)
    return randomize(block)


@every_variant
@pytest.mark.parametrize("mode", MODES)
def test_matches_the_reference(variant, mode):
    assert_exact(built(variant), normal(*SHAPE), mode)


@every_block
def test_papers_form_in_channels_first(variant):
    block = built(variant, (2, 6, 18, 9), data_format="channels_first", identity_start=False)
    assert "gate" not in [weight.name for weight in block.weights]
    assert_exact(block, normal(2, 18, 9, 6), MODES[-1])


@every_block
@pytest.mark.parametrize("policy", LIMITS)
def test_mixed_precision(variant, policy):
    block = built(variant, dtype=policy)
    assert {weight.dtype for weight in block.weights} == {"float32"}
    measured = errors(block, normal(*SHAPE), MODES[-1])
    print(f"worst {policy} {variant} {measured['branch']:.1e} {max(measured.values()):.1e}")
    assert measured["branch"] < LIMITS[policy][0]
    assert all(error < LIMITS[policy][1] for error in measured.values()), measured


@every_block
@pytest.mark.parametrize("shape", [(3, 1, 1, 8), (2, 2, 3, 4), (1, 6, 6, 1)], ids=str)
def test_smallest_inputs(variant, shape):
    assert_exact(built(variant, shape), normal(*shape), MODES[0])


@every_block
@pytest.mark.parametrize("mode", MODES[-2:])
def test_unknown_sizes(variant, mode):
    shape = (None, None, None, 52)
    assert_exact(built(variant, shape), normal(2, 17, 3, 52), mode, shape)


@every_block
def test_unknown_batch(variant):
    shape = (None, *SHAPE[1:])
    assert_exact(built(variant, shape), normal(*SHAPE), MODES[-1], shape)


@every_variant
def test_samples_are_independent(variant):
    block, x = built(variant), normal(3, *SHAPE[1:])
    clean = as_float64(infer(block, x))[0] - x[0]
    x[1, 0, 0, 0], x[2] = np.nan, x[2] * 1e3
    assert relative_error(as_float64(infer(block, x))[0] - x[0], clean) < 1e-5


@every_variant
@pytest.mark.parametrize("policy", ["float32", *LIMITS])
def test_starts_as_the_identity(variant, policy):
    block = make(variant, dtype=policy)
    block.build(SHAPE)
    x = keras.ops.cast(10 * normal(*SHAPE), block.compute_dtype)
    np.testing.assert_array_equal(as_float64(infer(block, x)), as_float64(x))
    assert block.weights[-1].name == "gate"


@every_variant
def test_every_kernel_learns_from_the_identity(variant):
    model = keras.Sequential([keras.Input((6, 6, 64)), make(variant)])
    before = model.get_weights()
    model.compile(keras.optimizers.SGD(0.5), "mse", run_eagerly=BACKEND == "tensorflow")
    x = normal(16, 6, 6, 64) + normal(16, 1, 1, 64, seed=2)
    for _ in range(3):
        model.train_on_batch(x, x / 2 + normal(*x.shape, seed=1))
    still = [
        weight.name
        for weight, old in zip(model.weights, before, strict=True)
        if not weight.name.endswith("bias") and np.array_equal(weight.numpy(), old)
    ]
    assert not still


@every_variant
def test_config_round_trip(variant):
    block = built(variant, name="block")
    copy = type(block).from_config(block.get_config())
    copy.build(SHAPE)
    copy.set_weights(block.get_weights())
    x = normal(*SHAPE)
    assert copy.get_config() == block.get_config()
    np.testing.assert_array_equal(as_float64(infer(copy, x)), as_float64(infer(block, x)))


@every_block
def test_inference_matches_the_reference(variant):
    block, x = built(variant), normal(*SHAPE)
    y = keras.Sequential([keras.Input(SHAPE[1:]), block]).predict_on_batch(x)
    assert relative_error(y - x, expected(block, x, x.astype("float64"))[0] - x) < 1e-4


@every_block
@pytest.mark.parametrize("shape", [(8, 8), (8, 8, None), (0, 8, 4)], ids=str)
def test_bad_input_shape(variant, shape):
    with pytest.raises(ValueError, match=r"Expected the input .* Received: input_shape=\(None, "):
        make(variant)(keras.Input(shape))


@pytest.mark.parametrize("variant", sorted(set(layers.BLOCKS) - {"c3"}))
def test_other_channel_count_is_refused(variant):
    with pytest.raises(ValueError, match="expected axis -1 of input shape to have value 56"):
        built(variant)(normal(1, 4, 4, 3))


@pytest.mark.parametrize(
    ("key", "argument", "value"),
    [
        ("c3", "reduction", 0),
        ("c3", "grid", (1, 2, 3)),
        ("c3", "grid", 2.5),
        ("c3", "message_passing", "no"),
        ("c3", "data_format", "nchw"),
        ("mscam", "grids", ()),
        ("mscam", "grids", 2),
        ("mscam", "width", 0),
        ("mssam", "width", float("nan")),
        ("mssam", "dilation_rates", (1, -2)),
        ("context_aware", "width", 1.5),
        ("se", "reduction", True),
        ("se", "identity_start", None),
        ("cbam", "kernel_size", 4),
    ],
)
def test_bad_argument(key, argument, value):
    with pytest.raises(ValueError, match=f"Expected `{argument}` to be .* Received: {argument}="):
        layers.BLOCKS[key](**{argument: value})
