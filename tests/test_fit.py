import json

import keras
import numpy as np
import pytest

from keras_ctx import applications, data, recipes
from keras_ctx.recipes import _hardware
from tests.helpers import assert_same_weights, predict, toy_arrays, toy_model

SHORT = recipes.get("fast", epochs=2, batch_size=16)


def test_trains_a_convolution_with_an_unregistered_regularizer():
    class Penalty(keras.regularizers.L2):
        pass

    model = toy_model()
    model.get_layer("conv").kernel_regularizer = Penalty(1e-4)
    history = recipes.fit(model, toy_arrays(), SHORT, verbose=0).history
    assert np.isfinite(history["loss"]).all()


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


def test_an_accelerators_choices_train_alike(monkeypatch):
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


@pytest.mark.parametrize(
    ("options", "message"),
    [({"classes": 5}, "classes=3"), ({"input_shape": (9, 9, 3)}, "input_shape=dataset")],
)
def test_model_that_does_not_fit_the_data(options, message):
    with pytest.raises(ValueError, match=message):
        recipes.fit(toy_model(**options), toy_arrays(), SHORT)


def test_the_default_recipe_suits_the_model(capsys):
    model, dataset = toy_model(), data.load(toy_arrays())
    stop = keras.callbacks.EarlyStopping("loss", min_delta=100)
    recipes.fit(model, dataset, callbacks=[stop], verbose=2)
    assert "Recipe 'fast': classification, from random weights" in capsys.readouterr().out
    assert len(recipes.fit(model, dataset, verbose=2).epoch) == recipes.get("finetune").epochs
    assert "Recipe 'finetune': classification, from trained weights" in capsys.readouterr().out


def test_a_tiny_rate_leaves_every_kernel_alone():
    model = toy_model(context="mscam")
    before = [weight.numpy().copy() for weight in model.trainable_weights]
    recipes.fit(model, toy_arrays(), recipes.get(SHORT, learning_rate=1e-9), verbose=0)
    assert_same_weights([weight.numpy() for weight in model.trainable_weights], before, atol=1e-5)


@pytest.mark.every_backend
def test_slow_batch_norm_is_measured_again_unless_frozen():
    first, frozen = (keras.layers.BatchNormalization(momentum=0.999) for _ in range(2))
    frozen.trainable = False
    head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(3)]
    model, (x, y) = keras.Sequential([keras.Input((8, 8, 3)), first, frozen, *head]), toy_arrays()
    dataset = data.load(((x, y), toy_arrays(seed=1)))
    recipes.fit(
        model,
        dataset,
        recipes.get(SHORT, augmentation=data.Augmentation()),
        precision="float32",
        verbose=0,
    )
    np.testing.assert_allclose(first.moving_mean.numpy(), x.mean(axis=(0, 1, 2)), rtol=1e-4)
    np.testing.assert_allclose(first.moving_variance.numpy(), x.var(axis=(0, 1, 2)), rtol=0.1)
    assert (first.momentum, frozen.moving_mean.numpy().tolist()) == (0.999, [0, 0, 0])


@pytest.mark.parametrize("weight", ["balanced", {"1": 9}, {1: 9.0}])
def test_class_weight_moves_the_prior(weight):
    x, y = toy_arrays(count=40)[0], (np.arange(40) % 10 == 0).astype(int)
    blind = [keras.layers.Rescaling(0.0), keras.layers.GlobalAveragePooling2D()]
    model = keras.Sequential([keras.Input((8, 8, 3)), *blind, keras.layers.Dense(2, "softmax")])
    model.layers[-1].bias.assign([1.0, -1.0])
    recipe = recipes.Recipe(25, learning_rate=0.5, momentum=0.0)
    recipes.fit(model, ((x, y), (x[:2] // 2, y[:2])), recipe, class_weight=weight, verbose=0)
    assert predict(model, x[:2].astype("float32"))[0] == pytest.approx([0.5, 0.5], abs=0.02)
