import io

import keras
import numpy as np
import pytest
from keras import layers as kl

from keras_ctx import analysis, insert_blocks, layers, recipes
from tests.helpers import images, open_gates, predict, toy_arrays, toy_model

pytestmark = pytest.mark.every_backend

X = images(3, 8, 8, 3)


def output_of(model, name):
    return predict(keras.Model(model.inputs[0], model.get_layer(name).output), X)


def pearson(maps):
    def one(sample):
        channels = sample.reshape(-1, sample.shape[-1]).T
        matrix = np.abs(np.corrcoef(channels[channels.std(axis=1) > 1e-9]))
        return matrix[~np.eye(len(matrix), dtype=bool)].mean()

    return np.mean([one(sample) for sample in maps])


class Wrapper(keras.Model):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, x):
        return self.inner(x)


@pytest.fixture(params=["plain", "nested and reloaded", "subclassed"])
def pair(request, tmp_path):
    """A flat model, and the same one in another form."""
    model = open_gates(toy_model(context="c3"))
    if request.param == "nested and reloaded":
        keras.Sequential([keras.Input((8, 8, 3)), model]).save(tmp_path / "m.keras")
        return model, keras.saving.load_model(tmp_path / "m.keras")
    return model, model if request.param == "plain" else Wrapper(model)


def test_correlation_matches_numpy(pair):
    flat, model = pair
    expected = [pearson(output_of(flat, name)) for name in ("features", "features_c3")]
    assert analysis.channel_correlation(model, X, batch_size=2) == {
        "features_c3": pytest.approx(expected, abs=1e-5)
    }


def test_correlation_of_a_wide_map_goes_in_parts(monkeypatch):
    model = toy_model()
    monkeypatch.setattr(analysis._correlation, "_MOST_PAIRS", 2 * 4 * 4)  # two images of three
    expected = pearson(output_of(model, "features"))
    assert analysis.channel_correlation(model, X)["features"].after == pytest.approx(
        expected, abs=1e-5
    )


def test_dead_channels():
    model = toy_model()
    model.get_layer("norm").beta.assign([-99, 0, 0, 0])
    assert analysis.channel_correlation(model, X)["features"].after == pytest.approx(
        pearson(output_of(model, "features")), abs=1e-5
    )
    model.get_layer("norm").beta.assign([-99] * 4)
    assert analysis.channel_correlation(model, X)["features"].after == 0


def test_correlation_callback():
    model, callback = toy_model(context="mscam"), analysis.ChannelCorrelation(X)
    recipe = recipes.get("fast", epochs=2)
    history = recipes.fit(
        model, toy_arrays(), recipe, callbacks=[callback], precision="float32", verbose=0
    ).history
    final = analysis.channel_correlation(model, X)["features_mscam"]
    assert history["features_mscam_correlation_after"][1] == pytest.approx(final.after, abs=1e-5)


def test_activation_maps_match_their_definition(pair):
    flat, model = pair
    features, kernel = output_of(flat, "features_c3"), flat.get_layer("head").kernel.numpy()

    def resized(maps):
        return keras.ops.convert_to_numpy(
            keras.ops.image.resize(maps[..., None].astype("float32"), (8, 8))
        )[..., 0]

    def unit(maps):
        return maps / np.maximum(maps.max(axis=(1, 2), keepdims=True), 1e-30)

    evidence = features * kernel.T[predict(flat, X).argmax(axis=1)][:, None, None]
    expected = unit(np.maximum(resized(evidence.sum(axis=3)), 0))
    np.testing.assert_allclose(analysis.class_activation_map(model, X), expected, atol=1e-4)
    cam = resized(features @ kernel[:, 1])
    cam = unit(cam - cam.min(axis=(1, 2), keepdims=True))
    np.testing.assert_allclose(
        analysis.class_activation_map(model, X, 1, method="cam"), cam, atol=1e-4
    )
    best = resized(features[np.arange(3), :, :, evidence.sum(axis=(1, 2)).argmax(axis=1)])
    best = unit(best - best.min(axis=(1, 2), keepdims=True))
    np.testing.assert_allclose(analysis.top_channels(model, X, count=2)[:, 0], best, atol=1e-4)


def test_views_costs_and_plots():
    model = toy_model()
    for key in ("c3", "context_aware", "cbam"):
        model = insert_blocks(model, key, ["features"])
    views = analysis.block_views(model, X)
    assert {name: {k: v.shape for k, v in view.items()} for name, view in views.items()} == {
        "features_c3": {"attention": (3, 4, 4), "means": (3, 4), "spread": (3,)},
        "features_context_aware": {"channel_weights": (3, 3, 4), "mask": (3, 6, 6, 4)},
        "features_cbam": {"channel_weights": (3, 4), "mask": (3, 6, 6, 1)},
    }
    np.testing.assert_allclose(views["features_c3"]["attention"].sum(axis=2), 1, atol=1e-6)

    cost = analysis.cost(model)
    assert cost.blocks["features_c3"][:2] == (4 * 36 * 8 + 2 * 44 + 1, 4 * 4 * 36 * 8 + 16 * 36)
    assert cost.blocks["features_context_aware"].multiply_adds == 44 * 16 * 36 + 3 * 64
    assert cost.multiply_adds == 27 * 4 * 36 + 12 + sum(
        b.multiply_adds for b in cost.blocks.values()
    )
    assert cost.parameters == model.count_params() - 8

    maps, channels = (
        analysis.class_activation_map(model, X),
        analysis.top_channels(model, X, count=2),
    )
    for figure, axes in [
        (analysis.plot_activation_maps(X, maps, channels, titles=["$\\a$"] * 3), 12),
        (analysis.plot_block_views(views), 10),
        (analysis.plot_correlation({"$\\a$": (0.1, 0.2)}), 1),
    ]:
        figure.savefig(io.BytesIO())
        assert len(figure.axes) == axes


def test_cost_of_other_convolutions():
    model = keras.Sequential(
        [
            keras.Input((None, None, 4)),
            kl.SeparableConv2D(6, 3),
            kl.Conv2DTranspose(2, 2, 2),
            layers.SqueezeExcite(),
        ]
    )
    assert analysis.cost(model, (7, 7, 4)).multiply_adds == 25 * (36 + 24) + 25 * 48 + 2 * 2 * 8
    with pytest.raises(ValueError, match="input_shape"):
        analysis.cost(model)


def test_refusals():
    model = toy_model()
    with pytest.raises(ValueError, match="Did you mean 'features'"):
        analysis.class_activation_map(model, X, layer="feature")
    with pytest.raises(ValueError, match="CAM needs"):
        analysis.class_activation_map(model, X, method="cam", layer="conv")
    with pytest.raises(ValueError, match="one index under 3"):
        analysis.class_activation_map(model, X, 3)
    with pytest.raises(ValueError, match="to be a batch"):
        analysis.channel_correlation(model, X[0])
    with pytest.raises(ValueError, match="no keras_ctx block"):
        analysis.block_views(model, X)


class Tempered(kl.Layer):
    def call(self, x):
        return keras.ops.softmax(x / 2)


def corners(kernel, head):
    """A red corner and a blue one, and a model that reads the mean colour."""
    x = np.zeros((2, 16, 16, 3), "float32")
    x[0, :8, :8, 0] = x[1, 8:, 8:, 2] = 1
    inputs = keras.Input((16, 16, 3))
    model = keras.Model(inputs, head(kl.AveragePooling2D(2)(inputs), len(kernel[0])))
    model.weights[0].assign(np.reshape(kernel, model.weights[0].shape))
    return model, x


def pooled(activation=None, last=lambda y: y):
    return lambda x, units: last(kl.Dense(units, activation)(kl.GlobalAveragePooling2D()(x)))


TWO_UNITS = [[900, 0], [0, 0], [0, 900]]


@pytest.mark.every_backend
@pytest.mark.parametrize(
    ("kernel", "head"),
    [
        ([[900], [0], [-900]], pooled("sigmoid")),
        ([[900], [0], [-900]], pooled()),
        (TWO_UNITS, pooled("sigmoid")),
        (TWO_UNITS, pooled(last=keras.ops.softmax)),
        (TWO_UNITS, pooled(last=lambda y: kl.Lambda(lambda z: keras.ops.softmax(z))(y))),
        (TWO_UNITS, pooled(last=lambda y: Tempered()(y))),
        (
            TWO_UNITS,
            lambda x, n: kl.Flatten()(
                kl.Conv2D(n, 1, activation="softmax")(kl.AveragePooling2D(8)(x))
            ),
        ),
    ],
)
def test_maps_behind_any_saturated_head(kernel, head):
    maps = analysis.class_activation_map(*corners(kernel, head))
    assert (maps[:, [3, 12], [3, 12]].round() == np.eye(2)).all()
