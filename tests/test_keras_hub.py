"""KerasHub's models, built from a config. It needs an older Keras: see docs/architecture.md."""

import importlib.util
import os

import keras
import numpy as np
import pytest

from keras_ctx import analysis, export, insert_blocks, recipes
from tests.helpers import ROOT, blocks_of, images, open_gates, python, toy_arrays, toy_folder

HAS_HUB = importlib.util.find_spec("keras_hub") is not None
needs_hub = pytest.mark.skipif(not HAS_HUB, reason="runs under test_with_keras_hub")
X = images(4, 20, 24, 3)


@pytest.mark.skipif(HAS_HUB or "KERAS_CTX_HUB" not in os.environ, reason="KERAS_CTX_HUB is not set")
def test_with_keras_hub():
    path = os.pathsep.join([os.environ["KERAS_CTX_HUB"], str(ROOT)])
    assert "4 passed" in python("-m", "pytest", "-q", __file__, PYTHONPATH=path).stdout


def classifier():
    import keras_hub

    backbone = keras_hub.models.ResNetBackbone(
        input_conv_filters=[64],
        input_conv_kernel_sizes=[3],
        stackwise_num_filters=[64, 16],
        stackwise_num_blocks=[1, 1],
        stackwise_num_strides=[1, 2],
        block_type="basic_block",
    )
    converter = keras_hub.layers.ResNetImageConverter(
        image_size=(16, 16), scale=[1 / 60, 1 / 50, 1 / 40], offset=-2.0
    )
    preprocessor = keras_hub.models.ResNetImageClassifierPreprocessor(converter)
    return keras_hub.models.ResNetImageClassifier(backbone, 3, preprocessor)


@needs_hub
def test_a_classifier_predicts_trains_and_saves_as_before(tmp_path):
    model = classifier()
    aware, before = insert_blocks(model, "mscam"), model.predict(X, verbose=0)
    assert isinstance(aware, type(model))
    np.testing.assert_allclose(aware.predict(X, verbose=0), before, atol=1e-6)
    y = np.arange(4) % 3
    assert aware.evaluate(X, y, verbose=0) == pytest.approx(model.evaluate(X, y, verbose=0))
    aware.fit(X, y, verbose=0)
    assert all(block.identity_gate.numpy() != 0 for block in blocks_of(aware.backbone))
    np.testing.assert_array_equal(model.predict(X, verbose=0), before)
    open_gates(aware).save(tmp_path / "m.keras")
    loaded = insert_blocks(keras.saving.load_model(tmp_path / "m.keras"), "se")
    np.testing.assert_allclose(loaded.predict(X, verbose=0), aware.predict(X, verbose=0), atol=1e-5)


@needs_hub
def test_a_backbone_keeps_its_pyramid(tmp_path):
    def pyramid(backbone):
        return keras.Model(backbone.input, backbone.pyramid_outputs).predict(X, verbose=0)

    backbone = classifier().backbone
    aware = insert_blocks(backbone, "se")
    np.testing.assert_equal(pyramid(aware), pyramid(backbone))
    open_gates(aware).save(tmp_path / "m.keras")
    np.testing.assert_array_equal(pyramid(aware)["P3"], aware.predict(X, verbose=0))
    np.testing.assert_equal(pyramid(keras.saving.load_model(tmp_path / "m.keras")), pyramid(aware))


@needs_hub
def test_recipes_use_the_preprocessor(tmp_path):
    model, folder = insert_blocks(classifier(), "se"), toy_folder(tmp_path / "photos")
    recipes.fit(model, folder, recipes.get("fast", epochs=2, batch_size=8), tmp_path, verbose=0)
    model.save(tmp_path / "own.keras")
    x = toy_arrays(count=36)[0][:2].astype("float32")
    expected = keras.ops.softmax(model.predict(x, verbose=0))[0].numpy()
    for version in (model, tmp_path / "own.keras", tmp_path / "model.keras"):
        (ranking,) = recipes.predict(version, folder / "red/0.png").values()
        assert [chance for _, chance in sorted(ranking)] == pytest.approx(expected, abs=1e-4)
        assert [name for name, _ in sorted(ranking)] == ["blue", "green", "red"]


@needs_hub
def test_analysis_and_export_use_it_too(tmp_path):
    import onnxruntime

    model = classifier()
    assert analysis.class_activation_map(model, X).shape == (4, 20, 24)
    session = onnxruntime.InferenceSession(export.export(model, tmp_path / "m.onnx"))
    x = images(2, 32, 32, 3)
    np.testing.assert_allclose(session.run(None, {"images": x})[0], model.predict(x), atol=1e-4)
