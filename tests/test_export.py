import importlib.util

import keras
import numpy as np
import pytest

from keras_ctx import applications, export, layers
from tests.gradients import BACKEND
from tests.helpers import images, normal, open_gates, predict, relative_error, toy_model
from tests.test_fast_forms import c3_with_spread

PATHS = {"onnx": "model.onnx", "litert": "model.tflite", "saved_model": "model"}
every_format = pytest.mark.parametrize("format", PATHS)


def runner(format, path):
    return lambda x: export.TARGETS[format].load(path, ["x"])([x])[0]


def guarded():
    """A C3 alone, and inputs on which it takes its narrow, wide and dense forms."""
    x = normal(2, 6, 6, 150)
    model = keras.Sequential([keras.Input(x.shape[1:], name="x"), c3_with_spread(1, x)])
    return model, [x, 8 * x[:1], 60 * np.concatenate([x, x, x[:1]])]


def assert_right_at_every_spread(model, batches, run):
    for x in batches:
        assert relative_error(run(x) - x, predict(model, x) - x) < 1e-4


@every_format
@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_every_block_with_a_dynamic_batch(tmp_path, format, policy):
    def build(policy):
        keras.config.set_dtype_policy(policy)
        blocks = [block() for block in layers.BLOCKS.values()]
        return keras.Sequential(
            [keras.Input((9, 7, 52), name="x"), layers.C3(grid=4), layers.C3(grid=(3, 7)), *blocks]
        )

    model, exact, x = open_gates(build(policy)), build("float32"), normal(5, 9, 7, 52)
    exact.set_weights(model.get_weights())
    path = export.export(model, tmp_path / PATHS[format])
    assert relative_error(runner(format, path)(x), predict(exact, x)) < 1e-4
    assert sorted(tmp_path.iterdir()) == [path, path.with_name(f"{path.name}.json")]


@every_format
def test_keras_own_export_keeps_both_sides_of_the_guard(tmp_path, format):
    (model, batches), path = guarded(), tmp_path / PATHS[format]
    model(batches[0])
    model.export(str(path), export.TARGETS[format].keras_format, verbose=False)
    assert_right_at_every_spread(model, batches, runner(format, path))


@pytest.mark.every_backend
@pytest.mark.skipif(BACKEND == "tensorflow", reason="covered above")
def test_other_backends_keep_both_sides_of_the_guard(tmp_path):
    model, batches = guarded()
    if BACKEND == "jax":
        assert_right_at_every_spread(
            model, batches, runner("saved_model", export.export(model, tmp_path / "m"))
        )
        return
    import torch

    example = torch.tensor(batches[0])
    copies = [torch.export.export(model, (example,)).module()]
    if hasattr(torch.jit, "trace"):  # PyTorch 2.13 has it, and 2.16 does not
        copies.append(torch.jit.trace(model, example))
    for traced in copies:
        wide = [batches[0], 60 * batches[0]]
        assert_right_at_every_spread(
            model, wide, lambda x, f=traced: f(torch.tensor(x)).detach().numpy()
        )


@every_format
def test_several_inputs_and_outputs(tmp_path, format):
    picture, extra = keras.Input((8, 8, 3), name="z_picture"), keras.Input((2,), name="a_extra")
    scores = toy_model(context="se")(picture)
    model = keras.Model([picture, extra], {"z": scores, "a": keras.layers.Dense(3)(extra)})
    assert export.export(model, tmp_path / PATHS[format]).exists()


@pytest.mark.parametrize("format", ["onnx", "litert"])
def test_blocks_whose_gates_are_still_closed(tmp_path, format):
    blocks = [block() for block in layers.BLOCKS.values()]
    blocks += [layers.C3(grid=2, encoder_decoder=False), layers.MSCAM(width=0.5)]
    model, x = keras.Sequential([keras.Input((6, 6, 4), name="x"), *blocks]), normal(2, 6, 6, 4)
    np.testing.assert_array_equal(
        runner(format, export.export(model, tmp_path / PATHS[format]))(x), x
    )


@every_format
def test_a_network_behind_a_normalization(tmp_path, format):
    normalization = keras.layers.Normalization()
    normalization.adapt(images(4, 8, 8, 3))
    network = applications.CifarResNet(8, input_shape=(8, 8, 3), classes=3)
    model, x = (
        keras.Sequential([keras.Input((8, 8, 3), name="x"), normalization, network]),
        images(2, 8, 8, 3),
    )
    run = runner(format, export.export(model, tmp_path / PATHS[format]))
    assert relative_error(run(x), predict(model, x)) < 1e-4


def test_unknown_sizes(tmp_path):
    model = keras.Sequential(
        [keras.Input((None, None, 8), name="x"), layers.C3(), layers.ContextAwareResidual()]
    )
    run, x = (
        runner("onnx", export.export(open_gates(model), tmp_path / "m.onnx")),
        normal(2, 11, 19, 8),
    )
    assert relative_error(run(x), predict(model, x)) < 1e-4


def test_a_mismatch_leaves_nothing_and_keeps_the_old_file(tmp_path, monkeypatch):
    model, other = toy_model(), toy_model()
    other(images(1, 8, 8, 3))
    monkeypatch.setattr(export._export, "_in_inference_mode", lambda _: other)
    (tmp_path / "m.onnx").write_text("old")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        export.export(model, tmp_path / "m.onnx")
    with pytest.raises(export.ExportMismatch, match="No file was kept"):
        export.export(model, tmp_path / "m.onnx", overwrite=True)
    with pytest.raises(FileExistsError, match="other files"):
        export.export(model, tmp_path, "saved_model", overwrite=True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"m.onnx": "old"}


def test_missing_runtime(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match="pip install ai-edge-litert"):
        export.export(toy_model(), tmp_path / "m.tflite")


@pytest.mark.parametrize("name", ["m.onnx", "m.tflite", "saved"])
def test_augmentation_and_dropout_are_off_in_the_file(tmp_path, name):
    random = [keras.layers.RandomFlip(), keras.layers.RandomBrightness(0.5)]
    inputs = keras.Input((8, 8, 3))
    x = keras.layers.Flatten()(keras.Sequential(random)(inputs))
    model = keras.Model(inputs, keras.layers.Dense(2)(keras.layers.Dropout(0.5)(x)))
    # The export is kept only if the file gives the model's inference outputs.
    assert export.export(model, tmp_path / name, images=images(16, 8, 8, 3)).exists()
