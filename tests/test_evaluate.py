import io
import shutil

import keras
import numpy as np
import pytest

from keras_ctx import data, recipes
from keras_ctx.surgery.card import Card
from tests.helpers import toy_arrays, toy_folder


def by_colour(names=("red", "green", "blue")):
    """A model that answers with the brightest channel."""
    parts = [keras.layers.Rescaling(1 / 50), keras.layers.GlobalAveragePooling2D()]
    model = keras.Sequential([keras.Input((8, 8, 3)), *parts, keras.layers.Dense(3, "softmax")])
    model.set_weights([np.eye(3), np.zeros(3)])
    Card("classification", names and list(names)).give(model)
    return model


@pytest.mark.every_backend
def test_a_folder_is_judged_whole_and_its_mistakes_are_named(tmp_path):
    folder = toy_folder(tmp_path, count=4)
    for number in range(3):
        shutil.move(folder / f"red/{number}.png", folder / f"blue/$stray{number}$.png")
    result = recipes.evaluate(by_colour(), folder)
    assert (result.metrics, result.count, result.split) == ({"top1": 0.75, "top5": 1}, 12, "all")
    assert result.confusion.tolist() == [[1, 0, 0], [0, 4, 0], [3, 0, 4]]
    assert result.per_class["blue"] == {"recall": 4 / 7, "precision": 1, "count": 7}
    assert result.per_class["red"]["precision"] == 0.25
    assert {(m.file, m.label, m.predicted) for m in result.mistakes} == {
        (str(folder / f"blue/$stray{number}$.png"), "blue", "red") for number in range(3)
    }
    assert [m.score for m in result.mistakes] == sorted(m.score for m in result.mistakes)[::-1]
    assert str(result).splitlines()[4] == "| blue | 57.1% | 100.0% | 7 |"
    result.plot().savefig(io.BytesIO())


def test_the_test_split_comes_before_validation(tmp_path):
    for split, count in (("train", 4), ("val", 3), ("test", 2)):
        toy_folder(tmp_path / split, count=count)
    with pytest.warns(match="also in the"):
        dataset = data.load(tmp_path)
    for source in (tmp_path, dataset):
        result = recipes.evaluate(by_colour(), source)
        assert (result.split, result.count, result.metrics["top1"]) == ("test", 6, 1)
    assert recipes.evaluate(by_colour(), data.load(tmp_path / "train")).split == "validation"


def test_classes_are_matched_by_name(tmp_path):
    folder = toy_folder(tmp_path, ["Red", "Green"], count=1)
    result = recipes.evaluate(by_colour(), folder)
    assert result.metrics["top1"] == 1
    assert np.isnan(result.per_class["blue"]["recall"])
    with pytest.raises(ValueError, match=r"does not know these classes of the data: \['Green'\]"):
        recipes.evaluate(by_colour(["red", "lime", "blue"]), folder)


def test_a_model_with_no_names_takes_the_datas(tmp_path):
    assert recipes.evaluate(by_colour(None), toy_arrays()).metrics["top1"] == 1
    folder = toy_folder(tmp_path, ["1", "2", "10"])
    with pytest.raises(ValueError, match="Pass `class_names`"):
        recipes.evaluate(by_colour(None), folder)
    assert recipes.evaluate(by_colour(None), folder, class_names=[1, 2, 10]).metrics["top1"] == 1
