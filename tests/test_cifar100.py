"""The weights in the package."""

import keras
import numpy as np
import pytest

from keras_ctx import analysis, applications
from keras_ctx.applications import _cifar100
from tests.helpers import ROOT, blocks_of, images, predict, relative_error

SHIPPED = [
    (name, context) for name in applications.CLASSIFIERS for context in _cifar100.files(name)
]


@pytest.mark.every_backend
@pytest.mark.parametrize(("network", "context"), SHIPPED)
def test_gives_the_scores_that_it_had_when_shipped(network, context):
    build = applications.CLASSIFIERS[network]
    model = build(weights="cifar100", context=context, classifier_activation=None)
    with np.load(ROOT / "tests/fixtures/cifar100_logits.npz") as file:
        assert relative_error(predict(model, file["x"]), file[f"{network}-{context}"]) < 1e-4
    names = applications.class_names(model)
    assert names == sorted(set(names))
    assert (len(names), names[0], names[-1]) == (100, "apple", "worm")
    assert all(block.weights[-1].numpy() != 0 for block in blocks_of(model))


@pytest.mark.parametrize("network", ["resnet20", "squeezenet"])
def test_every_shipped_mscam_excitation_depends_on_the_image(network):
    model = applications.CLASSIFIERS[network](weights="cifar100", context="mscam")
    x = np.concatenate([share * images(2, 32, 32, 3) for share in (0.1, 0.5, 1)])
    for name, view in analysis.block_views(model, x).items():
        assert np.ptp(view["channel_weights"], axis=0).max(axis=1).min() > 1e-3, name


def test_the_body_serves_other_classes_sizes_and_inputs():
    options, x = {"weights": "cifar100", "context": "c3"}, images(2, 72, 72, 3)
    body = applications.ResNet20(include_top=False, pooling="avg", **options)
    other = applications.ResNet20(classes=7, input_tensor=keras.Input((72, 72, 3)), **options)
    assert (other.output_shape, applications.class_names(other)) == ((None, 7), None)
    features = predict(keras.Model(other.input, other.get_layer("avg_pool").output), x)
    assert relative_error(features, predict(body, x)) < 1e-4


@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        ("resnet56", {}, "resnet56 has no CIFAR-100 weights"),
        ("resnet20", {"context": "cbam"}, "'c3'.* with CIFAR-100 weights"),
        ("resnet20", {"context": "c3", "context_after": "stem_out"}, "`context_after`"),
        ("resnet20", {"context": "c3", "stem": "imagenet"}, "'small' with CIFAR-100"),
        ("resnet20", {"context": "c3", "input_shape": (32, 32, 1)}, "an RGB shape"),
    ],
)
def test_refuses_what_was_not_trained(network, options, message):
    with pytest.raises(ValueError, match=message):
        applications.CLASSIFIERS[network](weights="cifar100", **options)


def test_a_large_network_is_stored_at_half_the_size(tmp_path, monkeypatch):
    monkeypatch.setattr(_cifar100, "FOLDER", tmp_path)
    model = applications.SqueezeNet(input_shape=(32, 32, 3), classes=100, context="mscam")
    _cifar100.save(model, "mscam", [f"class {i}" for i in range(100)], run={})
    assert _cifar100.files("squeezenet")["mscam"].stat().st_size < 2.1 * model.count_params()
    loaded = applications.SqueezeNet(weights="cifar100", context="mscam")
    for saved, read in zip(model.get_weights(), loaded.get_weights(), strict=True):
        assert read.dtype == np.float32
        np.testing.assert_allclose(read, saved, rtol=1e-3, atol=1e-7)


def test_stays_under_twelve_megabytes():
    assert 0 < sum(path.stat().st_size for path in _cifar100.FOLDER.iterdir()) < 12e6
