import keras
import numpy as np
import pytest
from keras import callbacks

from keras_ctx import recipes
from tests.helpers import toy_arrays, toy_model

TWO_PHASES = recipes.get("finetune", epochs=6, head_epochs=3, batch_size=16)


class Scripted(callbacks.Callback):
    def __init__(self, scores):
        super().__init__()
        self.scores, self.events, self.weights = scores, [], []

    def on_train_begin(self, logs=None):
        self.events.append(("begin", self.params["epochs"]))

    def on_train_end(self, logs=None):
        self.events.append("end")

    def on_epoch_end(self, epoch, logs=None):
        logs["score"] = self.scores[epoch]
        self.weights.append(self.model.get_weights())


@pytest.mark.every_backend
def test_callbacks_see_one_run(tmp_path):
    model, script = toy_model(), Scripted([5, 4, 1, 3, 2.5, 2])
    stop = callbacks.EarlyStopping("score", mode="min", patience=2, restore_best_weights=True)
    listed = [script, stop, callbacks.CSVLogger(tmp_path / "log.csv")]
    history = recipes.fit(model, toy_arrays(), TWO_PHASES, callbacks=listed, verbose=0).history
    assert script.events == [("begin", 6), "end"]
    assert history["score"] == [5, 4, 1, 3, 2.5]
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 6
    np.testing.assert_array_equal(model.get_weights()[-1], script.weights[2][-1])


def test_an_early_stop_does_not_skip_the_body():
    model, script = toy_model(), Scripted([1, 2, 3, 4, 5, 6])
    before = model.get_layer("conv").kernel.numpy().copy()
    listed = [script, callbacks.EarlyStopping("score", mode="min")]
    with pytest.warns(match="so that the body trains too"):
        history = recipes.fit(model, toy_arrays(), TWO_PHASES, callbacks=listed, verbose=0)
    assert history.epoch == [0, 1, 2, 3]
    assert not np.array_equal(model.get_layer("conv").kernel.numpy(), before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: callbacks.ReduceLROnPlateau(), "the recipe sets the rate"),
        (lambda _: callbacks.LearningRateScheduler(lambda *_: 0.1), "the recipe sets the rate"),
        (lambda run: callbacks.BackupAndRestore(run), "resumes by itself"),
        (lambda _: callbacks.EarlyStopping("val_accuracy"), "this run logs loss, top1"),
        (lambda run: callbacks.ModelCheckpoint(run / "model.keras"), "writes .* itself"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_before_training(tmp_path, make, message):
    with pytest.raises(ValueError, match=message):
        recipes.fit(toy_model(), toy_arrays(), TWO_PHASES, tmp_path, callbacks=[make(tmp_path)])
    assert not (tmp_path / "checkpoint.npz").exists()


def test_a_checkpoint_callbacks_file_carries_the_names(tmp_path):
    best = callbacks.ModelCheckpoint(tmp_path / "best.keras", "val_top1", save_best_only=True)
    recipe = recipes.get("fast", epochs=1)
    recipes.fit(toy_model(), toy_arrays(), recipe, class_names="rgb", callbacks=[best], verbose=0)
    result = recipes.evaluate(keras.saving.load_model(tmp_path / "best.keras"), toy_arrays())
    assert list(result.per_class) == list("rgb")
