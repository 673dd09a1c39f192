"""int8, and the JSON beside each export."""

import json
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from keras_ctx import _backend, applications, data, export, layers, recipes
from keras_ctx.surgery.card import Card
from tests.helpers import (
    ROOT,
    images,
    normal,
    open_gates,
    predict,
    python,
    relative_error,
    toy_detector,
    toy_folder,
    toy_model,
)
from tests.test_export import PATHS, runner

both_runtimes = pytest.mark.parametrize("format", ["onnx", "litert"])


def notes(path):
    return json.loads(path.with_name(f"{path.name}.json").read_text())


@both_runtimes
def test_every_block_open_shut_and_dead(tmp_path, format):
    opened, shut = [block() for block in layers.BLOCKS.values()], [layers.MSCAM(), layers.C3()]
    model = keras.Sequential([keras.Input((9, 7, 52), name="x"), *opened, layers.MSCAM(), *shut])
    open_gates(model)
    for block in shut:
        block.identity_gate.assign(0)
    model.layers[-3].weights[1].assign(np.full(8, -100))  # its first ReLU is always off
    x = normal(40, 9, 7, 52)
    path = export.export(model, tmp_path / PATHS[format], images=x[:32], quantize="int8")
    expected = predict(model, x[32:])
    assert (
        relative_error(runner(format, path)(x[32:]), expected)
        < 0.15
        < relative_error(x[32:], expected) / 2
    )
    if format == "litert":
        assert "SPACE_TO_BATCH_ND" not in {
            op["op_name"] for op in Interpreter(str(path))._get_ops_details()
        }


@both_runtimes
def test_c3_with_a_channel_unlike_the_others(tmp_path, format):
    model = keras.Sequential([keras.Input((4, 4, 600), name="x"), layers.C3(identity_start=False)])
    x = normal(16, 4, 4, 600) / 10 + 1
    x[..., 0] = 10
    *encoder, kernel, bias = model.get_weights()
    model.set_weights([*(abs(w) for w in encoder), 10 * kernel, bias])
    path = export.export(model, tmp_path / PATHS[format], images=x, quantize="int8")
    assert relative_error(runner(format, path)(x) - x, predict(model, x) - x) < 0.2


@both_runtimes
def test_a_shipped_network_is_a_third_of_the_size(tmp_path, format):
    model, dataset = (
        applications.ResNet20(weights="cifar100", context="mscam_wide"),
        data.load("sample_boxes"),
    )
    files = [dataset.train.file(i) for i in range(len(dataset.train))] + [
        dataset.validation.file(0)
    ]
    exact = export.export(model, tmp_path / "exact" / PATHS[format])
    small = export.export(model, tmp_path / PATHS[format], images=files, quantize="int8")
    assert small.stat().st_size <= exact.stat().st_size / 3
    x = data.read_images(files, 32)
    assert relative_error(runner(format, small)(x), predict(model, x)) < 0.2
    assert notes(small)["class_names"] == applications.class_names(model)


def test_the_reported_agreement_is_the_files(tmp_path):
    model = keras.Sequential(
        [keras.Input((2, 2, 3), name="x"), keras.layers.Flatten(), keras.layers.Dense(300)]
    )
    x = images(60, 2, 2, 3)
    x[0] *= 8  # which coarsens the input
    path = export.export(model, tmp_path / "m.tflite", images=x, quantize="int8")
    same = runner("litert", path)(x).argmax(axis=1) == predict(model, x).argmax(axis=1)
    assert notes(path)["check"]["agreement"] == pytest.approx(same.mean())
    assert same.mean() < 1

    x[0] *= 1000
    with pytest.raises(export.ExportMismatch, match=r"agrees on \d+% of its predictions"):
        export.export(model, tmp_path / "bad/m.tflite", images=x, quantize="int8")
    assert not list((tmp_path / "bad").iterdir())


def test_the_manuals_script_needs_only_the_two_files(tmp_path):
    dataset, model = data.load(toy_folder(tmp_path / "photos")), toy_model()
    recipe = recipes.get("fast", epochs=12, batch_size=8, validation_crop=0.875)
    recipes.fit(model, dataset, recipe, verbose=0)
    export.export(model, tmp_path / "model.tflite", images=dataset, quantize="int8")
    (script,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)
    assert len(script.splitlines()) <= 10
    script = f"import sys; sys.modules['keras'] = sys.modules['keras_ctx'] = None\n{script}"
    for name in dataset.class_names:
        assert python("-c", script, f"photos/{name}/0.png", cwd=tmp_path).stdout == f"{name}\n"


def test_the_json_says_only_what_is_known(tmp_path):
    model = keras.Sequential(
        [keras.Input((8, 6, 3)), keras.layers.Conv2D(2, 1, activation="softmax")]
    )
    assert notes(export.export(model, tmp_path / "a.onnx"))["input"]["range"] is None
    Card("segmentation", ["sky", "road"], input_range=(-1.0, 1.0)).give(model)
    own = notes(export.export(model, tmp_path / "b.onnx"))
    assert (own["task"], own["outputs"], own["class_names"]) == (
        "segmentation",
        "softmax",
        ["sky", "road"],
    )
    assert [own["input"][key] for key in ("height", "width", "range")] == [8, 6, [-1, 1]]
    assert own["resize"] == {"method": "pad", "interpolation": "bilinear", "fill": 114}


def test_refusals(tmp_path):
    x = images(4, 8, 8, 3)
    (tmp_path / "m.onnx.json").write_text("mine")
    with pytest.raises(FileExistsError, match="no export wrote it"):
        export.export(toy_model(), tmp_path / "m.onnx", overwrite=True)
    with pytest.raises(ValueError, match="`quantize` to be one of None"):
        export.export(toy_model(), tmp_path / "saved", images=x, quantize="int8")
    with pytest.raises(ValueError, match="a batch of the model's inputs"):
        export.export(toy_model(), tmp_path / "a.onnx", images=x[0], quantize="int8")
    with pytest.raises(ValueError, match="int8 cannot hold a detector"):
        export.export(toy_detector(), tmp_path / "a.onnx", images=x, quantize="int8")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_reference_is_in_true_float32(tmp_path, monkeypatch):
    is_tf32, seen, own = (
        tf.config.experimental.tensor_float_32_execution_enabled,
        [],
        _backend.predict_once,
    )
    monkeypatch.setattr(
        _backend, "predict_once", lambda *args: seen.append(is_tf32()) or own(*args)
    )
    export.export(toy_model(), tmp_path / "m.onnx")
    assert seen == [False, False]
    assert is_tf32()
