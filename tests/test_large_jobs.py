"""Folded batch norm, and bfloat16 with a second look at near ties."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_ctx import _backend, applications, data, recipes, tasks
from keras_ctx.recipes import _forward
from keras_ctx.surgery.folding import _pairs, folded
from tests.helpers import images, normal, predict, relative_error


def test_folding_keeps_the_outputs_and_skips_what_it_must():
    def norm(x, **options):
        return layers.BatchNormalization(**options)(x)

    inputs, shared = keras.Input((8, 8, 4)), layers.Conv2D(4, 1)
    x = norm(layers.Conv2D(4, 3, 2, groups=2, name="strided")(inputs), scale=False)
    x = norm(layers.DepthwiseConv2D(3, 1, "same", 2, use_bias=False, name="depthwise")(x))
    inner = [layers.Conv2D(4, 3, 1, "same", dilation_rate=2, name="nested")]
    x = keras.Sequential([*inner, layers.BatchNormalization(center=False)])(x)
    x = norm(layers.Conv2D(4, 1, activation="tanh")(x))
    x = norm(shared(norm(shared(x))))
    x = norm(layers.Conv2D(4, 1)(x), axis=1)
    tapped = layers.Conv2D(4, 1)(x)
    model = keras.Model(inputs, layers.Concatenate()([tapped, norm(tapped)]))
    for seed, weight in enumerate(model.weights):
        if len(weight.shape) == 1:
            weight.assign(0.5 + np.abs(normal(*weight.shape, seed=seed)))

    assert [layer.name for layer, _ in _pairs(model)] == ["strided", "depthwise", "nested"]
    x = normal(2, 8, 8, 4)
    expected = predict(model, x)
    with folded(model):
        assert relative_error(predict(model, x), expected) < 1e-5
    with folded(model, "bfloat16"):
        assert 1e-5 < relative_error(predict(model, x), expected) < 3e-2
    np.testing.assert_array_equal(predict(model, x), expected)


@pytest.mark.parametrize(("noise", "most_repeated"), [(0.02, 0.25), (3, 1), (np.nan, 1)])
def test_screening_keeps_every_best_class(noise, most_repeated):
    logits, errors, repeated = 3 * normal(2000, 10), noise * normal(2000, 10, seed=1), []
    screened = _forward._Screened(
        lambda rows: (logits + errors)[rows],
        lambda rows: repeated.extend(rows) or logits[rows],
        tasks.Classification(list("abcdefghij"), "logits"),
    )
    found = np.concatenate([screened(rows) for rows in np.split(np.arange(2000), 50)])
    assert ((logits + errors).argmax(axis=1) != logits.argmax(axis=1)).any()
    np.testing.assert_array_equal(found.argmax(axis=1), logits.argmax(axis=1))
    assert len(set(repeated)) <= most_repeated * 2000


def test_a_large_job_follows_the_models_weights(monkeypatch):
    monkeypatch.setattr(_forward, "_FEWEST_PIXELS", 0)
    monkeypatch.setattr(_backend, "cpu_is_faster_in_bfloat16", lambda: True)
    model = applications.CifarResNet(8, input_shape=(8, 8, 3), classes=3, context="c3")
    x = images(150, 8, 8, 3).astype("uint8")
    dataset = data.load(((x[:6], np.arange(6) % 3), (x[6:], np.arange(144) % 3)))
    for precision in (None, "float32"):
        norm = model.get_layer("stage3_block1_branch")
        norm.beta.assign(normal(64, seed=bool(precision)))
        best = predict(model, x[6:]).argmax(axis=1)
        result = recipes.evaluate(model, dataset, precision=precision)
        assert [m.row for m in sorted(result.mistakes)] == np.flatnonzero(
            best != np.arange(144) % 3
        ).tolist()
