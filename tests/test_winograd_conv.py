import keras
import pytest

from keras_ctx._ops import winograd
from keras_ctx.recipes._winograd_conv import Conv2D
from tests.gradients import MODES, compile_step
from tests.helpers import as_float64, normal, relative_error


@pytest.fixture
def tiles_used(monkeypatch):
    used, convolve = [], winograd.convolve
    monkeypatch.setattr(winograd._backend, "on_accelerator", lambda: False)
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
    ],
)
def test_matches_keras_in_training(tiles_used, shape, options, tiles):
    x = keras.ops.convert_to_tensor(normal(*shape))
    ours, stock = (
        kind(160, 3, padding="same", **options) for kind in (Conv2D, keras.layers.Conv2D)
    )
    ours.build(shape)
    upstream = stock(x)
    ours.set_weights(stock.get_weights())
    results = [compile_step(layer, MODES[0], x, upstream=upstream)() for layer in (ours, stock)]
    assert set(tiles_used) == tiles
    for actual, expected in zip(*map(keras.tree.flatten, results), strict=True):
        assert relative_error(as_float64(actual), as_float64(expected)) < 2e-5


def test_inference_keeps_the_stock_operation(tiles_used):
    layer, x = Conv2D(128, 3, padding="same"), normal(8, 8, 8, 128)
    layer(x)
    assert not tiles_used
    layer(x, training=True)
    assert tiles_used
