"""Nothing is lost: kills, changed settings, other people's files and divergence."""

import signal
import types

import keras
import numpy as np
import pytest

from keras_ctx import recipes
from keras_ctx.recipes import _run, _training
from tests import resumable
from tests.helpers import assert_same_weights, python, toy_arrays, toy_model

SHORT = recipes.get("fast", epochs=2, batch_size=16)


class Interrupt(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            raise KeyboardInterrupt


def trained(shift=0.1):
    """A trained body under a new head."""
    model = toy_model()
    for layer in map(model.get_layer, ("conv", "norm")):
        layer.set_weights([np.full_like(weight, shift) for weight in layer.get_weights()])
    return model


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_survives(folder, kills):
    for moment, count in kills:
        assert (
            python("-m", "tests.resumable", folder, moment, count, check=False).returncode
            == -signal.SIGKILL
        )
    (resumed, history), (straight, straight_history) = (
        resumable.train(folder),
        resumable.train(None),
    )
    assert_same_weights(resumed.get_weights(), straight.get_weights())
    assert history.history == straight_history.history
    assert_same_weights(
        keras.saving.load_model(folder / "model.keras").get_weights(), straight.get_weights()
    )
    assert not list(folder.glob("*partial*"))


@pytest.mark.every_backend
def test_killed_in_mid_epoch(tmp_path):
    assert_survives(tmp_path, [("step", 10)])


def test_killed_in_mid_save(tmp_path):
    assert_survives(tmp_path, [("checkpoint.npz", 2), ("model.keras", 1)])


def test_tf_dataset_resumes_its_shuffle(tmp_path):
    import tensorflow as tf

    def train(folder, callbacks=()):
        keras.utils.set_random_seed(0)
        model, pipeline = (
            toy_model(),
            tf.data.Dataset.from_tensor_slices(toy_arrays()).shuffle(48, seed=1),
        )
        recipes.fit(model, pipeline, SHORT, folder, callbacks=callbacks, verbose=0)
        return model.get_weights()

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, [Interrupt()])
    assert_same_weights(train(tmp_path), train(None))


def test_other_settings_are_refused_with_the_difference(tmp_path):
    (x, y), usual = toy_arrays(), {"recipe": SHORT, "output_dir": tmp_path, "verbose": 0}
    with pytest.raises(KeyboardInterrupt):
        recipes.fit(toy_model(), (x, y), **usual, callbacks=[Interrupt()])
    before = contents(tmp_path)
    for change, message in [
        ({"recipe": recipes.get(SHORT, epochs=3)}, "recipe.epochs: was 2, now 3"),
        ({"seed": 1}, "seed: was 0, now 1"),
        ({"dataset": (x[:, ::-1], y)}, "data.checksum"),
        ({"model": toy_model(context="se")}, r"model.blocks: was \[\], now \['se'\]"),
        ({"model": toy_model(dropout=0.5)}, "model.architecture"),
        ({"class_names": "rgb"}, "data.class_names"),
        ({"class_weight": {0: 2}}, "class_weight: was None"),
        ({"model": trained()}, "trained_weights: was None"),
    ]:
        with pytest.raises(ValueError, match=message):
            recipes.fit(**{"model": toy_model(), "dataset": (x, y), **usual, **change})
    (tmp_path / "model.keras").write_text("mine")
    with pytest.raises(FileExistsError, match=r"model\.keras"):
        recipes.fit(toy_model(), (x, y), **usual)
    assert contents(tmp_path) == before | {"model.keras": b"mine"}


@pytest.mark.parametrize("name", ["model.keras", "settings.json", "checkpoint.npz", "curves.png"])
def test_users_files_are_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(FileExistsError, match=name):
        recipes.fit(toy_model(), toy_arrays(), SHORT, tmp_path)
    assert (tmp_path / name).read_text() == "{}"


def test_a_finished_run_is_loaded_and_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    first, second = toy_model(), toy_model()
    stop = keras.callbacks.EarlyStopping(min_delta=100, patience=0)
    history = recipes.fit(
        first, toy_arrays(), recipes.get(SHORT, epochs=9), tmp_path, callbacks=[stop], verbose=0
    )
    before = contents(tmp_path)
    again = recipes.fit(second, toy_arrays(), recipes.get(SHORT, epochs=9), tmp_path)
    assert (again.epoch, again.history) == ([0, 1], history.history)
    assert_same_weights(first.get_weights(), second.get_weights())
    assert contents(tmp_path) == before
    assert before["notes.txt"] == b"mine"


def test_one_run_at_a_time(tmp_path):
    with _run.exclusive(tmp_path), pytest.raises(RuntimeError, match="Another run"):
        recipes.fit(toy_model(), toy_arrays(), SHORT, tmp_path)


@pytest.mark.every_backend
def test_divergence_keeps_the_last_good_checkpoint(tmp_path):
    class Poison(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                self.model.get_layer("head").bias.assign([np.nan] * 3)

    model = toy_model()
    with pytest.raises(FloatingPointError, match=r"in epoch 2\. The checkpoint of epoch 1 stays"):
        recipes.fit(model, toy_arrays(), SHORT, tmp_path, callbacks=[Poison()], verbose=0)
    checkpoint = _run.read_checkpoint(tmp_path)
    assert checkpoint.epoch == 1
    assert_same_weights([variable.numpy() for variable in model.variables], checkpoint.model)
    assert all(np.isfinite(array).all() for array in checkpoint.model)
    assert not (tmp_path / "model.keras").exists()


@pytest.mark.every_backend
def test_steps_that_run_ahead_of_their_losses_train_and_stop_alike(monkeypatch):
    def history(**changes):
        keras.utils.set_random_seed(0)
        recipe = recipes.get("c3_cifar", epochs=2, batch_size=2, **changes)  # 19 steps each
        return recipes.fit(toy_model(), toy_arrays(), recipe, precision="float32", verbose=0)

    waiting = history(learning_rate=0.01).history
    monkeypatch.setattr(_training, "_backend", types.SimpleNamespace(on_accelerator=lambda: True))
    assert history(learning_rate=0.01).history == waiting
    with pytest.raises(FloatingPointError, match="in epoch 1"):
        history(learning_rate=1e30)


def test_a_run_from_trained_weights_knows_its_own(tmp_path, capsys):
    usual = {"dataset": toy_arrays(), "output_dir": tmp_path, "verbose": 2}
    interrupted, other = trained(), trained()
    other.get_layer("conv").kernel.assign_add(np.ones((3, 3, 3, 4)))  # batch norm is the same
    with pytest.raises(KeyboardInterrupt):
        recipes.fit(interrupted, recipe=SHORT, **usual, callbacks=[Interrupt()])
    for model in (other, trained(0.2), toy_model()):
        with pytest.raises(ValueError, match="trained_weights"):
            recipes.fit(model, recipe=SHORT, **usual)
    assert recipes.fit(interrupted, **usual).epoch == [0, 1]
    assert "after epoch 1 of 2" in capsys.readouterr().out
    recipes.fit(trained(), **usual)  # with another draw of the head
    assert "nothing is trained" in capsys.readouterr().out


@pytest.mark.every_backend
@pytest.mark.parametrize("order", [1, -1])
def test_resumes_in_another_precision(tmp_path, order):
    first, second = ("float32", "mixed_float16")[::order]
    usual = {"dataset": toy_arrays(), "recipe": SHORT, "output_dir": tmp_path, "verbose": 0}
    with pytest.raises(KeyboardInterrupt):
        recipes.fit(toy_model(), **usual, precision=first, callbacks=[Interrupt()])
    steps = []
    spy = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: steps.append(int(spy.model.optimizer.iterations.numpy()))
    )
    recipes.fit(toy_model(), **usual, precision=second, callbacks=[spy])
    assert steps == [2]


def test_other_images_in_a_pipeline_are_refused(tmp_path):
    import tensorflow as tf

    (x, y), pipeline = toy_arrays(), tf.data.Dataset.from_tensor_slices
    recipes.fit(toy_model(), pipeline((x, y)).shuffle(48), SHORT, tmp_path, verbose=0)
    recipes.fit(toy_model(), pipeline((x[::-1], y[::-1])), SHORT, tmp_path, verbose=0)
    with pytest.raises(ValueError, match=r"data\.checksum"):
        recipes.fit(toy_model(), pipeline((x[:, ::-1], y)), SHORT, tmp_path, verbose=0)
