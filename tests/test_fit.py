import json

import keras
import numpy as np
import pytest
import torch

from keras_ctx import applications, data, layers, recipes
from keras_ctx.recipes import _hardware
from keras_ctx.recipes._relative_adam import RelativeAdam
from tests.helpers import assert_same_weights, normal, predict, toy_arrays, toy_model

SHORT = recipes.get("fast", epochs=2, batch_size=16)


@pytest.mark.every_backend
@pytest.mark.parametrize("nesterov", [False, True])
def test_sgd_matches_pytorch_across_a_drop(nesterov):
    ours, theirs = keras.Variable(normal(5, 3)), torch.tensor(normal(5, 3))
    optimizer = recipes.SGD(recipes.Schedule(0.1, 8, drops=[4]), 0.9, nesterov, weight_decay=0.05)
    optimizer = recipes.SGD.from_config(optimizer.get_config())
    peer = torch.optim.SGD([theirs], 0.1, 0.9, weight_decay=0.05, nesterov=nesterov)
    schedule = torch.optim.lr_scheduler.MultiStepLR(peer, [4])
    for step in range(8):
        theirs.grad = torch.tensor(normal(5, 3, seed=step))
        optimizer.apply([keras.ops.convert_to_tensor(normal(5, 3, seed=step))], [ours])
        peer.step()
        schedule.step()
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-6)


def test_muon_takes_an_orthogonal_step_from_a_rescaled_kernel():
    start = normal(3, 3, 8, 6)
    kernel = keras.Variable(start)
    recipes.Muon(1.0, kernel_rate=0.5).apply(
        [keras.ops.convert_to_tensor(normal(3, 3, 8, 6, seed=1))], [kernel]
    )
    step = (start * 6**0.5 / np.linalg.norm(start) - kernel.numpy()) / 0.5
    assert np.linalg.svd(step.reshape(-1, 6), compute_uv=False) == pytest.approx(
        np.ones(6), abs=0.35
    )


@pytest.mark.parametrize(
    ("kernels", "expected"),
    [("3x3", {"wide"}), ("all", {"wide", "narrow", "block"})],
)
def test_muon_picks_its_kernels(kernels, expected):
    model = keras.Sequential(
        [
            keras.Input((4, 4, 3)),
            keras.layers.Conv2D(8, 3, padding="same", name="wide"),
            keras.layers.DepthwiseConv2D(3, name="depthwise"),
            keras.layers.Conv2D(8, 1, name="narrow"),
            layers.SqueezeExcite(2, name="block"),
            keras.layers.Dense(5, name="head"),
        ]
    )
    optimizer = recipes.Muon.from_config(recipes.Muon(0.0, kernels=kernels).get_config())
    optimizer.apply([keras.ops.ones(w.shape) for w in model.weights], model.weights)
    rescaled = {
        layer.name
        for layer in model.layers
        if np.isclose(np.sum(layer.get_weights()[0] ** 2), layer.weights[0].shape[-1])
    }
    assert rescaled == expected


def test_muon_slows_a_wide_head():
    heads = [keras.Variable(np.zeros((n, 100), "float32"), name="kernel") for n in (16, 64, 256)]
    recipes.Muon(1.0, kernels="all").apply([keras.ops.ones(h.shape) for h in heads], heads)
    assert [head.numpy()[0, 0] for head in heads] == [-1, -1, -0.25]


def test_trains_a_convolution_with_an_unregistered_regularizer():
    class Penalty(keras.regularizers.L2):
        pass

    model = toy_model()
    model.get_layer("conv").kernel_regularizer = Penalty(1e-4)
    history = recipes.fit(model, toy_arrays(), SHORT, verbose=0).history
    assert np.isfinite(history["loss"]).all()


def test_relative_adam_steps_in_proportion_to_the_kernel():
    kernels = [keras.Variable(np.full((2, 2), size, "float32")) for size in (0.1, 1.0)]
    RelativeAdam(0.01).apply([keras.ops.ones((2, 2))] * 2, kernels)
    assert [kernel.numpy()[0, 0] for kernel in kernels] == pytest.approx([0.099, 0.99], rel=1e-4)


def test_schedule_rises_then_falls():
    rates = [float(recipes.Schedule(1.0, 6, warmup=2)(step)) for step in range(7)]
    assert rates == [0.5, 1, 1, 0.75, 0.5, 0.25, 0]


def test_recipes_are_data():
    assert recipes.get("c3_cifar", epochs=16).drops == (10, 14)
    assert recipes.RECIPES["c3_cifar"].epochs == 160
    with pytest.raises(ValueError, match="one of 'fast'"):
        recipes.get("quick")
    with pytest.raises(ValueError, match="Expected `learning_rate`"):
        recipes.get("fast", learning_rate=-1)


@pytest.mark.every_backend
def test_learns_and_leaves_a_usable_model(tmp_path):
    (x, y), model = toy_arrays(count=101), toy_model(context="c3")
    dataset = data.load(
        ((x[:64], y[:64]), (x[64:], y[64:])), class_names=["red", "green", "$blue$"]
    )
    history = recipes.fit(model, dataset, recipes.get(SHORT, epochs=5), tmp_path, verbose=0).history
    assert history["val_top1"][-1] > 0.9
    assert json.loads((tmp_path / "history.json").read_text()) == history
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    saved = keras.saving.load_model(tmp_path / "model.keras")
    assert applications.class_names(saved) == dataset.class_names
    assert_same_weights(saved.get_weights(), model.get_weights())
    # 37 images do not fill three batches of 16, and each must still count once.
    evaluated = model.evaluate(
        x[64:].astype("float32"), y[64:], batch_size=37, verbose=0, return_dict=True
    )
    tolerance = (
        1e-4
        if json.loads((tmp_path / "settings.json").read_text())["choices"]["precision"] == "float32"
        else 0.05
    )
    assert {name: history[f"val_{name}"][-1] for name in evaluated} == pytest.approx(
        evaluated, rel=tolerance
    )


@pytest.mark.every_backend
@pytest.mark.parametrize("precision", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_trains_a_copy(precision):
    class Spy(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.types = [self.model.get_layer(name).compute_dtype for name in ("conv", "head")]

    model, spy = toy_model(context="mscam"), Spy()
    before = model.get_layer("conv").kernel.numpy().copy()
    recipes.fit(model, toy_arrays(), SHORT, precision=precision, callbacks=[spy], verbose=0)
    assert spy.types == [precision.removeprefix("mixed_"), "float32"]
    assert model.get_layer("conv").compute_dtype == "float32"
    assert not np.allclose(model.get_layer("conv").kernel.numpy(), before)


def test_choices_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(_hardware, "on_accelerator", lambda: True)
    monkeypatch.setattr(_hardware, "_gpu_generation", lambda: 9)
    assert _hardware.choose(toy_model(), 390, 1, None) == _hardware.Choices(
        "mixed_bfloat16", True, 15
    )
    monkeypatch.setattr(_hardware, "choose", lambda *_: _hardware.Choices("float32", True, 2))
    model, plain = toy_model(), toy_model()
    plain.set_weights(model.get_weights())
    recipes.fit(model, toy_arrays(), SHORT, verbose=0)
    monkeypatch.undo()
    recipes.fit(plain, toy_arrays(), SHORT, precision="float32", verbose=0)
    assert_same_weights(model.get_weights(), plain.get_weights(), atol=1e-4)


def test_finetune_trains_head_and_blocks_then_the_body_but_never_batch_norm():
    class Moved(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            now = {layer.name: layer.get_weights() for layer in self.model.layers}
            moved.append({n for n in start if not all(map(np.array_equal, start[n], now[n]))})

    model, moved = toy_model(context="se"), []
    start = {layer.name: layer.get_weights() for layer in model.layers}
    recipes.fit(
        model, toy_arrays(), recipes.get("finetune", epochs=2), callbacks=[Moved()], verbose=0
    )
    assert moved == [{"head", "features_se"}, {"head", "features_se", "conv"}]
    assert model.get_layer("norm").trainable


def test_subclassed_model_with_logits(tmp_path):
    class Net(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.head = keras.layers.Dense(3)

        def call(self, x):
            return self.head(keras.ops.mean(x, axis=(1, 2)) / 50 - 2)

    model, (x, y) = Net(), toy_arrays()
    recipes.fit(model, (x, y), recipes.get(SHORT, epochs=6), tmp_path, verbose=0)
    assert (predict(model, x.astype("float32")).argmax(axis=1) == y).mean() > 0.9
    assert (tmp_path / "model.keras").exists()


@pytest.mark.parametrize("batched", [False, True])
def test_users_own_tf_dataset(tmp_path, batched):
    import tensorflow as tf

    (x, y), model = toy_arrays(count=50), toy_model()
    pipeline = tf.data.Dataset.from_tensor_slices((x, np.eye(3)[y] if batched else y))
    pipeline = pipeline.batch(7) if batched else pipeline
    options = {"class_names": "rgb", "precision": "float32", "verbose": 0}
    history = recipes.fit(model, (pipeline, pipeline), SHORT, tmp_path, **options).history
    assert history["val_loss"][-1] == pytest.approx(
        model.evaluate(x, y, batch_size=50, verbose=0)[0], rel=1e-4
    )
    assert applications.class_names(keras.saving.load_model(tmp_path / "model.keras")) == list(
        "rgb"
    )
    with pytest.raises(ValueError, match="repeats without end"):
        recipes.fit(model, pipeline.repeat(), SHORT)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"classes": 5}, "classes=3"), ({"input_shape": (9, 9, 3)}, "input_shape=dataset")],
)
def test_model_that_does_not_fit_the_data(options, message):
    with pytest.raises(ValueError, match=message):
        recipes.fit(toy_model(**options), toy_arrays(), SHORT)
