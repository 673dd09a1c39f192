import keras
import pytest

from keras_ctx import _backend
from keras_ctx._fast_layers import Conv2D, Rescaling, Resizing, VarianceScaling
from keras_ctx._ops import convolution, winograd
from keras_ctx.recipes._forward import fast_layers
from tests.gradients import MODES, compile_step
from tests.helpers import as_float64, normal, relative_error


@pytest.fixture
def tiles_used(monkeypatch):
    used, convolve = [], winograd.convolve
    monkeypatch.setattr(_backend, "on_accelerator", lambda: False)
    monkeypatch.setattr(winograd, "convolve", lambda *a: used.append(a[-1]) or convolve(*a))
    return used


@pytest.mark.every_backend
@pytest.mark.parametrize(
    ("shape", "options", "tiles"),
    [
        ((16, 12, 11, 128), {"use_bias": False}, {4}),
        ((8, 4, 7, 64), {"dilation_rate": 2, "activation": "tanh"}, {2}),
        ((2, 1, 2, 64), {"bias_initializer": "ones"}, {1}),
        ((8, 12, 11, 96), {"strides": 2}, set()),
        ((3, 8, 11, 128), {"strides": (2, 3), "padding": "valid", "activation": "tanh"}, set()),
    ],
)
def test_matches_keras_in_training(tiles_used, shape, options, tiles):
    x = keras.ops.convert_to_tensor(normal(*shape))
    ours, stock = (
        kind(160, 3, **{"padding": "same"} | options) for kind in (Conv2D, keras.layers.Conv2D)
    )
    ours.build(shape)
    upstream = stock(x)
    ours.set_weights(stock.get_weights())
    results = [compile_step(layer, MODES[0], x, upstream=upstream)() for layer in (ours, stock)]
    assert set(tiles_used) == tiles
    for actual, expected in zip(*map(keras.tree.flatten, results), strict=True):
        assert relative_error(as_float64(actual), as_float64(expected)) < 2e-5


@pytest.mark.parametrize(
    ("side", "training", "count"), [(8, True, 1), (8, False, 0), (30, True, 0)]
)
def test_small_wide_maps_are_strided_by_patches(monkeypatch, side, training, count):
    calls, by_patches = [], convolution.by_patches
    monkeypatch.setattr(convolution, "by_patches", lambda *a: calls.append(a) or by_patches(*a))
    layer = Conv2D(8, 3, strides=2)
    layer.build((2, side, side, 128))
    layer(normal(2, side, side, 128), training=training)
    assert len(calls) == count


def test_inference_keeps_the_stock_operation(tiles_used):
    layer, x = Conv2D(128, 3, padding="same"), normal(8, 8, 8, 128)
    layer(x)
    assert not tiles_used
    layer(x, training=True)
    assert tiles_used


@pytest.mark.every_backend
@pytest.mark.parametrize(("filters", "rate"), [(2, 3), (2, 6), (2, 24), (16, 2)])
def test_dilated_forms_give_the_stock_layers_numbers(filters, rate):
    def with_gradient(layer):
        def total(x):
            y = layer(x, training=True)
            return keras.ops.sum(y * y), y

        return _backend.gradient(total, keras.ops.convert_to_tensor(x))

    x, options = normal(2, 5, 9, 16), {"padding": "same", "dilation_rate": rate}
    stock, fast = (kind(filters, 3, **options) for kind in (keras.layers.Conv2D, Conv2D))
    model = keras.Sequential([keras.Input(x.shape[1:]), stock])
    fast.build(x.shape)
    fast.set_weights(stock.get_weights())
    for ours, theirs in zip(with_gradient(fast), with_gradient(stock), strict=True):
        assert relative_error(as_float64(ours), as_float64(theirs)) < 1e-4
    with fast_layers(model):
        assert relative_error(model.predict_on_batch(x), as_float64(theirs)) < 1e-4


@pytest.mark.every_backend
@pytest.mark.parametrize("size", [(19, 40), (3, 2)])
def test_resizing_on_a_gpu_gives_the_stock_layers_numbers(monkeypatch, size):
    monkeypatch.setattr(_backend, "on_accelerator", lambda: True)
    x = normal(2, 5, 7, 3)
    ours, stock = (as_float64(kind(*size)(x)) for kind in (Resizing, keras.layers.Resizing))
    assert relative_error(ours, stock) < 1e-5


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
@pytest.mark.parametrize("offset", [[1.0, -2.0, 0.5], 4.0])
def test_rescaling_gives_the_stock_layers_numbers(policy, offset):
    x, kinds = 100 * normal(2, 5, 7, 3), (Rescaling, keras.layers.Rescaling)
    ours, stock = (as_float64(kind([0.1, 0.2, 0.3], offset, dtype=policy)(x)) for kind in kinds)
    assert (ours == stock).all()


@pytest.mark.every_backend
def test_first_weights_are_spread_as_keras_spreads_them():
    ours, again, stock = (
        as_float64(kind(2.0, "fan_out", "untruncated_normal", seed=1)((3, 3, 32, 128)))
        for kind in (VarianceScaling, VarianceScaling, keras.initializers.VarianceScaling)
    )
    assert (ours == again).all()
    assert [ours.std(), abs(ours).mean()] == pytest.approx([stock.std(), abs(stock).mean()], 0.02)
