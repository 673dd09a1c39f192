import functools
import math

import keras
import numpy as np
import pytest

from keras_ctx import analysis, applications, layers
from tests.helpers import (
    assert_same_weights,
    blocks_of,
    images,
    needs_channels_first_convolution,
    open_gates,
    predict,
)

CIFAR = {"weights": None, "input_shape": (32, 32, 3), "classes": 100}
IMAGENET = {"weights": None}
SIZES = [
    ("ResNet20", CIFAR, {None: 0.28, "se": 0.28, "c3": 0.35}),
    ("ResNet56", CIFAR, {None: 0.86, "se": 0.87, "c3": 0.93}),
    ("ResNet110", CIFAR, {None: 1.74, "se": 1.76, "c3": 1.81}),
    ("WideResNet", CIFAR, {None: 26.86, "se": 27.26, "c3": 26.93}),
    ("ResNet18", IMAGENET, {None: 11.69, "se": 11.78, "c3": 12.02}),
    ("ResNet50", IMAGENET, {None: 25.56, "se": 28.07, "c3": 25.89}),
    ("ResNet101", IMAGENET, {None: 44.55, "se": 49.29, "c3": 44.88}),
    ("ResNet18", CIFAR, {None: 11.22, "mscam": 12.40, "context_aware": 26.68}),
    ("ResNet34", CIFAR, {None: 21.33, "mscam": 22.51, "context_aware": 36.79}),
    ("ResNet50", CIFAR, {None: 23.71, "mscam": 42.52, "context_aware": 270.9}),
    ("ResNet101", CIFAR, {None: 42.70, "mscam": 61.51, "context_aware": 290.0}),
    ("Xception", CIFAR, {None: 21.01, "mscam": 38.75, "context_aware": 254.2}),
    ("MobileNet", CIFAR, {None: 3.32, "mscam": 8.02}),
    ("SqueezeNet", CIFAR, {None: 0.78, "mscam": 1.89}),
]


def millions(model):
    return sum(math.prod(weight.shape) for weight in model.trainable_weights) / 1e6


@pytest.fixture
def no_initial_values(monkeypatch):
    """Sizes need no random numbers, which take most of the time of building a large model."""
    initializer = keras.initializers.VarianceScaling
    monkeypatch.setattr(
        initializer, "__call__", lambda _, shape, dtype=None, **__: keras.ops.zeros(shape)
    )


@pytest.mark.parametrize(
    ("name", "options", "context", "size"),
    [
        pytest.param(name, options, context, size, id=f"{name}-{context}-{size}")
        for name, options, sizes in SIZES
        for context, size in sizes.items()
    ],
)
def test_published_size(no_initial_values, name, options, context, size):
    model = getattr(applications, name)(context=context, **options)
    assert millions(model) == pytest.approx(size, abs=0.02, rel=0.001)


def test_light_resnet50_stays_under_45_million(no_initial_values):
    assert (
        millions(
            applications.ResNet50(weights=None, context=layers.ContextAwareResidual(width=0.25))
        )
        < 45
    )


def test_multiply_adds_of_resnet20():
    counted = analysis.cost(applications.ResNet20(classes=100)).multiply_adds
    stages = 9 * (6 * 16 * 16 * 1024 + (16 * 32 + 5 * 32 * 32) * 256 + (32 * 64 + 5 * 64 * 64) * 64)
    assert counted == 27 * 16 * 1024 + stages + 16 * 32 * 256 + 32 * 64 * 64 + 6400
    assert counted == pytest.approx(41.7e6, rel=0.025)


def grids(model):
    return {block.name: tuple(block.grid) for block in model.layers if isinstance(block, layers.C3)}


def test_c3_sites_and_grids(no_initial_values):
    ablation = applications.CifarResNet(8, context=layers.C3(message_passing=False))
    assert grids(ablation) == {
        "stem_out_c3": (16, 16),
        "stage1_out_c3": (16, 16),
        "stage2_out_c3": (8, 8),
    }
    assert set(grids(applications.CifarResNet(8, context=layers.C3(grid=4))).values()) == {(4, 4)}
    any_size = applications.ResNet18(include_top=False, weights=None, context="c3")
    assert list(grids(any_size).values()) == [(28, 28), (14, 14), (7, 7)]


@pytest.mark.parametrize("name", ["resnet18", "resnet20", "mobilenet", "xception", "squeezenet"])
def test_any_channel_count_without_a_top(name):
    model = applications.CLASSIFIERS[name](
        False, None, input_shape=(20, 28, 2), pooling="max", context="se"
    )
    features = predict(model, images(2, 20, 28, 2))
    assert features.ndim == 2
    assert np.isfinite(features).all()


@pytest.mark.every_backend
@needs_channels_first_convolution
def test_channels_first_matches_channels_last():
    last, x = open_gates(applications.CifarResNet(8, classes=5, context="c3")), images(2, 32, 32, 3)
    expected = predict(last, x)
    keras.config.set_image_data_format("channels_first")
    first = applications.CifarResNet(8, classes=5, context="c3")
    first.set_weights(last.get_weights())
    np.testing.assert_allclose(predict(first, x.transpose(0, 3, 1, 2)), expected, atol=1e-5)


def test_a_layers_output_runs_through_the_blocks_before_it():
    model = open_gates(applications.CifarResNet(8, classes=3, context="c3"))
    features = keras.Model(model.input, model.get_layer("avg_pool").output)
    assert blocks_of(features) == blocks_of(model)
    x = images(2, 32, 32, 3)
    scores = model.get_layer("predictions")(features(x))
    np.testing.assert_allclose(scores, predict(model, x), atol=1e-6)


def test_input_tensor():
    source = keras.Input((16, 16, 3))
    tensor = keras.layers.Dense(3, name="mine")(source)
    model = applications.CifarResNet(
        8, input_tensor=tensor, classifier_activation=None, context="mscam", name="n"
    )
    assert (model.name, model.input, model.output_shape) == ("n", source, (None, 1000))
    tap = keras.Model(model.input, model.get_layer("stage3_out_mscam").output)
    assert tap.output_shape == (None, 4, 4, 64)


@pytest.mark.every_backend
def test_deeplab_scores_every_pixel(tmp_path):
    model = applications.DeepLabV2(
        depth=18, weights=None, input_shape=(None, None, 3), classes=3, context="c3"
    )
    assert len(blocks_of(model)) == 4
    features = keras.Model(model.input, model.get_layer("stage4_out").output)
    assert features.compute_output_shape((1, 64, 48, 3)) == (1, 8, 6, 512)
    model.save(tmp_path / "model.keras")
    scores = predict(keras.saving.load_model(tmp_path / "model.keras"), images(1, 33, 20, 3))
    assert scores.shape == (1, 33, 20, 3)
    np.testing.assert_allclose(scores.sum(axis=-1), 1, atol=1e-5)


@pytest.mark.parametrize("file", ["m.weights.h5", "m.keras"])
def test_weight_files(tmp_path, file):
    def build(**options):
        return applications.CifarResNet(8, input_shape=(8, 8, 3), **options)

    def save(model):
        (model.save if file == "m.keras" else model.save_weights)(path)
        return model

    path, x = tmp_path / file, images(2, 8, 8, 3)
    plain = save(build(classes=7))
    np.testing.assert_array_equal(predict(build(weights=path, context="c3"), x), predict(plain, x))
    assert build(weights=path, include_top=False).output_shape == (None, 2, 2, 64)
    with pytest.raises(ValueError, match="does not fit this model"):
        build(weights=path, classes=8)

    trained = save(open_gates(build(classes=7, context="se", context_after=["stem_out"])))
    again = build(weights=path, context="se", context_after=["stem_out"])
    assert_same_weights(trained.get_weights(), again.get_weights())
    with pytest.raises(ValueError, match=r"other sites.*stage1_out_se.*stem_out_se"):
        build(weights=path, context="se", context_after=["stage1_out"])
    assert_same_weights(trained.get_weights(), build(weights=path).get_weights())
    with pytest.raises(ValueError, match="another architecture"):
        applications.CifarResNet(14, weights=path)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(ValueError, match="is damaged"):
        build(weights=path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ResNet20", {"weights": "imagenet"}),
        ("ResNet20", {"weights": "missing.weights.h5"}),
        ("ResNet20", {"pooling": "mean"}),
        ("ResNet20", {"classes": 0}),
        ("ResNet20", {"input_shape": (32, 32)}),
        ("ResNet18", {"input_shape": (224, 224, 1)}),
        ("ResNet18", {"stem": "small"}),
        ("CifarResNet", {"depth": 21}),
        ("DeepLabV2", {"depth": 20}),
        ("MobileNet", {"alpha": 0}),
    ],
)
def test_bad_arguments(name, options):
    with pytest.raises(ValueError, match=f"Expected `{next(iter(options))}` to be"):
        getattr(applications, name)(**options)


def test_decode_predictions():
    scores = np.zeros((1, 1000))
    scores[0, [2, 999]] = 0.25, 0.75
    assert applications.decode_predictions(scores, top=2) == [
        [("n15075141", "toilet_tissue", 0.75), ("n01484850", "great_white_shark", 0.25)]
    ]
    with pytest.raises(ValueError, match="pass `class_names`"):
        applications.decode_predictions(scores[:, :10])


@pytest.mark.parametrize("file", ["m.weights.h5", "m.keras"])
@pytest.mark.parametrize(
    ("network", "saved"),
    [
        (functools.partial(applications.MobileNet, alpha=0.125), {"stem": "imagenet"}),
        (applications.SqueezeNet, {"context": layers.C3(min_hidden=3, standardize=True)}),
        (functools.partial(applications.CifarResNet, 8), {"context": layers.MSCAM(grids=(3, 5))}),
    ],
)
def test_a_file_gives_the_network_that_was_saved_at_any_size(tmp_path, file, network, saved):
    def settings(model):
        return [layer.get_config() for layer in model.layers[1:]]

    model = network(weights=None, classes=3, input_shape=(40, 32, 3), **saved)
    (model.save if file == "m.keras" else model.save_weights)(tmp_path / file)
    context = getattr(saved.get("context"), "key", None)
    for side in (48, 96):
        again = network(weights=tmp_path / file, input_shape=(side, side, 3), context=context)
        assert settings(again) == settings(model)
    assert_same_weights(again.get_weights(), model.get_weights())
