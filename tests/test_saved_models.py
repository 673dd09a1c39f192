"""Files that released versions wrote must open in every later one. Never regenerate a fixture."""

import shutil

import keras
import numpy as np
import pytest

from keras_ctx import applications, data, layers, recipes
from keras_ctx.surgery.card import Card
from tests.helpers import (
    ROOT,
    blocks_of,
    predict,
    python,
    relative_error,
    toy_arrays,
    toy_boxes,
    toy_model,
)

FIXTURES = ROOT / "tests/fixtures"
RELOAD = """if True:
    import sys, keras, numpy as np, keras_ctx
    y = keras.saving.load_model(sys.argv[1]).predict_on_batch(np.load(sys.argv[2])["x"])
    np.save(sys.argv[3], y)
"""


@pytest.mark.every_backend
def test_released_model_opens_in_a_new_process(tmp_path):
    arrays = FIXTURES / "every_block_v1.npz"
    python("-c", RELOAD, FIXTURES / "every_block_v1.keras", arrays, tmp_path / "y.npy")
    assert relative_error(np.load(tmp_path / "y.npy"), np.load(arrays)["y"]) < 1e-4


@pytest.mark.every_backend
def test_saves_and_reloads(tmp_path):
    model = keras.saving.load_model(FIXTURES / "every_block_v1.keras")
    assert {block.key for block in blocks_of(model)} == set(layers.BLOCKS) - {"mscam_wide"}
    model.save(tmp_path / "again.keras")
    again = keras.saving.load_model(tmp_path / "again.keras")
    assert applications.class_names(again) == ["a", "b", "ç"]
    for old, new in zip(model.get_weights(), again.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)


def test_released_checkpoint_resumes(tmp_path):
    run = shutil.copytree(FIXTURES / "run_v1", tmp_path / "run")
    recipe = recipes.Recipe(2, batch_size=16, optimizer="muon")
    history = recipes.fit(
        toy_model(context="c3"), toy_arrays(), recipe, run, precision="float32", verbose=0
    ).history
    assert history["loss"] == pytest.approx(np.load(FIXTURES / "run_v1_loss.npy"), rel=1e-3)


def test_released_weight_file_loads_with_its_widths():
    arrays = np.load(FIXTURES / "mscam_v1.npz")
    model = applications.CifarResNet(
        8, weights=FIXTURES / "mscam_v1.weights.h5", input_shape=(8, 8, 3), context="mscam"
    )
    assert relative_error(predict(model, arrays["x"]), arrays["y"]) < 1e-4


saved_by_keras_3_16 = pytest.mark.skipif(
    keras.__version__.startswith("3.13."), reason="this Keras cannot read a later one's layers"
)


@saved_by_keras_3_16
def test_format_2(tmp_path):
    arrays, model = (
        np.load(FIXTURES / "model_v2.npz"),
        keras.saving.load_model(FIXTURES / "model_v2.keras"),
    )
    assert relative_error(predict(model, arrays["x"]), arrays["y"]) < 1e-4
    assert Card.of(model) == Card(
        "classification", ["a", "b", "ç"], "softmax", (8, 8), 3, crop=0.75
    )
    run = shutil.copytree(FIXTURES / "run_v2", tmp_path / "run")
    options = {"precision": "float32", "verbose": 0}
    history = recipes.fit(toy_model(context="c3"), toy_arrays(), None, run, **options).history
    assert history["loss"] == pytest.approx(arrays["loss"], rel=1e-3)


@saved_by_keras_3_16
def test_the_recommended_block_opens():
    arrays = np.load(FIXTURES / "mscam_wide_v2.npz")
    model = keras.saving.load_model(FIXTURES / "mscam_wide_v2.keras")
    assert relative_error(predict(model, arrays["x"]), arrays["y"]) < 1e-4


def test_a_network_with_no_blocks_opens_without_the_package(tmp_path):
    model = applications.ResNet20(weights="cifar100")
    model.save(tmp_path / "shipped.keras")
    small = applications.CifarResNet(8, input_shape=(8, 8, 3), classes=3)
    recipes.fit(small, toy_arrays(), recipes.get("fast", epochs=1), tmp_path, verbose=0)
    script = """if True:
        import sys
        sys.modules["keras_ctx"] = None
        import keras
        print([keras.saving.load_model(path).count_params() for path in sys.argv[1:]])
    """
    output = python("-c", script, tmp_path / "shipped.keras", tmp_path / "model.keras").stdout
    assert output.strip() == str([model.count_params(), small.count_params()])


@saved_by_keras_3_16
def test_a_detector_of_format_2_opens_and_trains_on(tmp_path):
    arrays, model = (
        np.load(FIXTURES / "detector_v2.npz"),
        keras.saving.load_model(FIXTURES / "detector_v2.keras"),
    )
    assert applications.class_names(model) == ["red", "green"]
    for name, output in model.predict_on_batch(arrays["x"]).items():
        np.testing.assert_allclose(output, arrays[name], atol=1e-3)
    dataset, recipe = data.load(toy_boxes(tmp_path, 10), 48), recipes.get("detect", epochs=1)
    assert np.isfinite(recipes.fit(model, dataset, recipe, verbose=0).history["loss"]).all()
