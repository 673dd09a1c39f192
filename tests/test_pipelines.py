"""A user's own tf.data.Dataset."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_ctx import applications, recipes
from keras_ctx.data import pipelines
from tests.helpers import predict, toy_arrays, toy_folder, toy_model

SHORT = recipes.get("fast", epochs=2, batch_size=16)
X, Y = toy_arrays(count=50)
sliced = tf.data.Dataset.from_tensor_slices


def generated(make):
    return tf.data.Dataset.from_generator(
        make, output_signature=(tf.TensorSpec((8, 8, 3), "uint8"), tf.TensorSpec((), "int64"))
    )


def unscaled():
    head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(3, "softmax")]
    return keras.Sequential([keras.Input((8, 8, 3)), *head])


@pytest.mark.parametrize(
    "make",
    [
        lambda: sliced((X, Y)),
        lambda: sliced((X, np.eye(3)[Y])).batch(7),
        lambda: generated(lambda: zip(X, Y, strict=True)),
    ],
)
def test_trains_and_counts_every_validation_image(tmp_path, make):
    model, options = toy_model(), {"class_names": "rgb", "precision": "float32", "verbose": 0}
    with pytest.warns(match="50 of the 50 validation images"):
        history = recipes.fit(model, (make(), make()), SHORT, tmp_path, **options).history
    loss, top1, _ = model.evaluate(X, Y, batch_size=50, verbose=0)
    assert history["val_loss"][-1] == pytest.approx(loss, rel=1e-4)
    assert recipes.evaluate(model, make()).metrics["top1"] == pytest.approx(top1)
    assert applications.class_names(keras.saving.load_model(tmp_path / "model.keras")) == list(
        "rgb"
    )


def test_names_come_from_the_pipeline(tmp_path):
    folder, model = toy_folder(tmp_path), toy_model()
    pipeline = keras.utils.image_dataset_from_directory(folder, image_size=(8, 8), verbose=False)
    for source in (pipeline, sliced((X, np.array(["red", "green", "blue"])[Y]))):
        recipes.fit(model, source, recipes.get(SHORT, epochs=8), verbose=0)
        assert recipes.evaluate(model, folder).metrics["top1"] == 1


@pytest.mark.parametrize(
    ("scale", "given"),
    [
        (lambda x: x / 255, None),
        (lambda x: x / 127.5 - 1, None),
        (lambda x: (x - [100, 110, 120]) / 50, ([-2, -2.2, -2.4], [3.1, 2.9, 2.7])),
    ],
)
def test_files_are_read_in_the_range_that_was_trained_on(tmp_path, scale, given):
    model, (x, y), folder = unscaled(), toy_arrays(count=36), toy_folder(tmp_path / "photos")
    recipes.fit(model, sliced((scale(x), y)), SHORT, tmp_path, input_range=given, verbose=0)
    model.save(tmp_path / "own.keras")
    expected = predict(model, np.float32(scale(x[:2])))[0]
    for version in (model, tmp_path / "own.keras", tmp_path / "model.keras"):
        (ranking,) = recipes.predict(version, folder / "red/0.png").values()
        assert [dict(ranking)[name] for name in "012"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sliced((X, Y)).repeat(), "repeats without end"),
        (lambda: sliced((X, Y)).repeat().filter(lambda *_: True), "had not ended"),
        (lambda: generated(lambda: itertools.cycle(zip(X, Y, strict=True))), "had not ended"),
        (lambda: generated(lambda once=zip(X, Y, strict=True): once), "read only once"),  # noqa: B008
        (lambda: sliced((X / 255, Y)), "Expected pixels from 0.0 to 255.0"),
        (lambda: sliced(((X - 120.0) / 60, Y)), "Expected pixels from 0.0 to 255.0"),
        (lambda: sliced((X * np.nan, Y)), "from nan to nan"),
        (lambda: sliced((X, Y / 2)), "whole numbers"),
        (lambda: sliced((X, Y + 1)), "no training images"),
        (lambda: sliced((X, np.eye(3)[Y] * (Y > 0)[:, None])), "image 0 has 0"),
        (lambda: sliced((X, Y)).concatenate(sliced((X[:, :4], Y))), "one (image )?shape"),
    ],
)
def test_refusals(monkeypatch, make, message):
    monkeypatch.setattr(pipelines, "SECONDS_TO_END", 0.5)
    with pytest.raises(ValueError, match=message):
        recipes.fit(toy_model(), make(), SHORT, verbose=0)


def test_an_unusual_range_needs_an_argument():
    with pytest.raises(ValueError, match="Pass `input_range="):
        recipes.fit(unscaled(), sliced((X / 255 - 0.5, Y)), SHORT)


def test_a_pipeline_that_must_end_is_given_any_time(monkeypatch):
    monkeypatch.setattr(pipelines, "SECONDS_TO_END", 0.0)
    source = sliced((X, Y)).filter(lambda _, y: y < 2)
    assert len(pipelines.read_pipelines(source, None, None, None).labels[0]) == 34
