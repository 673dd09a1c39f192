"""Reading a model's outputs from its graph, and training and judging each task."""

import dataclasses
import io
from typing import ClassVar

import keras
import numpy as np
import pytest
from keras import layers as kl
from keras import ops
from PIL import Image

from keras_ctx import applications, data, recipes, tasks
from keras_ctx.surgery import ends
from keras_ctx.tasks._multilabel import MeanAveragePrecision
from tests.helpers import as_float64, images, normal, toy_arrays, toy_folder, toy_model

SHORT = recipes.get("fast", epochs=8, batch_size=8)


def headed(units, activation=None, last=lambda y: y):
    inputs = keras.Input((8, 8, 3))
    means = kl.GlobalAveragePooling2D()(kl.Rescaling(1 / 32, -3.5)(inputs))
    return keras.Model(inputs, last(kl.Dense(units, activation)(means)))


class Tempered(kl.Layer):
    def call(self, x):
        return ops.softmax(x / 2)


class Opaque(kl.Layer):
    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        ops.convert_to_tensor(x).device  # noqa: B018, which no symbolic tensor has
        return self.function(x)

    function = staticmethod(ops.softmax)


class OpaqueAndOdd(Opaque):
    function = staticmethod(ops.exp)


@pytest.mark.parametrize(
    ("activation", "last", "kind"),
    [
        (None, kl.Identity(), "logits"),
        ("relu", lambda y: 3 * y + 1, "logits"),
        ("softmax", kl.Reshape((3,)), "softmax"),
        ("sigmoid", kl.Dropout(0.1), "sigmoid"),
        (lambda y: ops.sigmoid(y), kl.Identity(), "sigmoid"),
        (None, ops.softmax, "softmax"),
        (None, kl.Lambda(lambda y: ops.log_softmax(y)), "log_softmax"),
        (None, keras.Sequential([kl.BatchNormalization(), kl.Softmax()]), "softmax"),
        (None, lambda y: kl.Average()([kl.Softmax()(y), kl.Softmax()(-y)]), "softmax"),
        (None, Tempered(), "softmax"),
        (None, Opaque(), "softmax"),
        (None, OpaqueAndOdd(), None),
        ("softmax", lambda y: 100 * y, None),
        ("tanh", kl.Identity(), None),
    ],
)
def test_what_a_model_gives_is_read_from_its_graph(activation, last, kind):
    assert ends.scores(headed(3, activation, last)).kind == kind


@pytest.mark.every_backend
@pytest.mark.parametrize(
    ("activation", "last", "kind"),
    [("sigmoid", lambda y: y, "sigmoid"), (None, ops.softmax, "softmax"), (None, ops.tanh, None)],
)
def test_a_subclass_that_cannot_be_traced_is_read_from_its_last_layer(activation, last, kind):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = kl.Dense(3, activation)

        def call(self, x):
            assert not isinstance(x, keras.KerasTensor)
            return last(self.head(ops.mean(x, axis=(1, 2)) / 100))

    model, x = Net(), images(2, 8, 8, 3)
    model(x)
    found = ends.scores(model, (8, 8, 3))
    assert found.kind == kind
    with found.as_logits():
        logits = x.mean(axis=(1, 2)) / 100 @ model.head.kernel.numpy()
        assert np.allclose(as_float64(model(x)), logits, atol=1e-5) == bool(kind)


def test_an_unreadable_end_needs_an_argument(tmp_path):
    model, recipe = headed(3, "tanh"), recipes.get(SHORT, epochs=1)
    with pytest.raises(ValueError, match="Pass `outputs=`"):
        recipes.fit(model, toy_arrays(), recipe)
    recipes.fit(model, toy_arrays(), recipe, tmp_path, outputs="logits", verbose=0)
    assert recipes.evaluate(tmp_path / "model.keras", toy_arrays()).count == 48


def test_logits_that_happen_to_sum_to_one_are_still_logits(tmp_path):
    model = headed(2)
    model.set_weights([np.zeros((3, 2)), np.array([0.0, 1.0])])
    (ranking, *_) = recipes.predict(model, toy_folder(tmp_path, count=2)).values()
    assert ranking[0] == ("1", pytest.approx(1 / (1 + np.exp(-1))))


@pytest.mark.every_backend
@pytest.mark.parametrize("activation", [None, "sigmoid"])
def test_one_unit_for_two_classes(tmp_path, activation):
    model, folder = headed(1, activation), toy_folder(tmp_path, ["red", "green"])
    history = recipes.fit(model, data.load(folder), SHORT, verbose=0).history
    assert history["val_top1"][-1] == recipes.evaluate(model, folder).metrics["top1"] == 1
    for ranking in recipes.predict(model, folder / "green").values():
        assert [name for name, _ in ranking] == ["green", "red"]
        assert sum(chance for _, chance in ranking) == pytest.approx(1)


@pytest.mark.every_backend
@pytest.mark.parametrize("activation", [None, "sigmoid"])
def test_several_labels(activation):
    y = np.random.default_rng(0).integers(0, 2, (80, 3))
    x = images(80, 8, 8, 3) / 2 + 100 * y[:, None, None]
    model, dataset = headed(3, activation), data.load((x, y), class_names="rgb")
    assert isinstance(dataset.task, tasks.MultiLabel)
    history = recipes.fit(model, dataset, SHORT, class_weight="balanced", verbose=0).history
    result = recipes.evaluate(model, dataset)
    assert history["val_mean_ap"][-1] == pytest.approx(result.metrics["mean_ap"]) == 1
    assert result.confusion[:, 1, 1].tolist() == dataset.validation.labels.sum(axis=0).tolist()
    assert result.mistakes == []


def test_average_precision():
    scores, labels = np.float32([[3], [2], [2], [1], [-1]]), np.array([[1], [0], [1], [0], [1]])
    judged = tasks.MultiLabel(["a"], "logits").judge([tasks.Judged(scores, labels, ())])
    assert judged.metrics["mean_ap"] == pytest.approx((1 + 2 / 3 + 3 / 5) / 3)
    assert [mistake[:3] for mistake in judged.mistakes][:1] == [
        (1, "nothing", "a"),
    ]
    judged.plot().savefig(io.BytesIO())

    labels = (normal(400, 5) > 0.5).astype("uint8")
    scores, metric = labels + normal(400, 5, seed=1), MeanAveragePrecision(5, from_logits=True)
    exact = tasks.MultiLabel(list("abcde"), "logits").judge([tasks.Judged(scores, labels, ())])
    assert float(metric(labels, scores)) == pytest.approx(exact.metrics["mean_ap"], abs=0.01)


@pytest.mark.parametrize(
    ("model", "labels", "message"),
    [
        (lambda: headed(3, "sigmoid"), lambda y: y, "task='multilabel'"),
        (lambda: headed(3, "softmax"), lambda y: 1 - np.eye(3)[y], "task='classification'"),
        (lambda: headed(1, last=kl.Softmax()), lambda y: y % 2, "always 1"),
        (lambda: headed(1), lambda y: y, "classes=3"),
    ],
)
def test_a_head_that_does_not_fit_the_task(model, labels, message):
    x, y = toy_arrays()
    with pytest.raises(ValueError, match=message):
        recipes.fit(model(), (x, labels(y)), SHORT)


@pytest.mark.every_backend
@pytest.mark.parametrize("kind", ["sequential", "functional"])
def test_every_copy_of_a_trained_model_predicts_alike(tmp_path, kind):
    folder = toy_folder(tmp_path / "photos", ["red", "grün", "blue"])
    model = toy_model() if kind == "sequential" else headed(3)
    recipe = recipes.get(SHORT, epochs=1, validation_crop=0.75)
    recipes.fit(model, folder, recipe, tmp_path / "run", verbose=0)
    expected = recipes.predict(model, folder)
    model.save(tmp_path / "own.keras")
    model.compile("adam", "mse")
    model.save(tmp_path / "compiled_again.keras")
    for name in ("own.keras", "compiled_again.keras", "run/model.keras"):
        loaded = keras.saving.load_model(tmp_path / name, compile=name == "own.keras")
        assert recipes.predict(loaded, folder) == expected

    recipes.fit(loaded, toy_arrays(), recipe, class_names="xyz", verbose=0)
    loaded.save(tmp_path / "later.keras")
    later = keras.saving.load_model(tmp_path / "later.keras")
    assert (applications.class_names(later), len(later.layers)) == (list("xyz"), len(loaded.layers))


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.head = kl.Dense(3)

    def build(self, shape):
        self.head.build((None, 3))

    def call(self, x):
        return ops.softmax(self.head(ops.mean(x, axis=(1, 2)) / 50 - 2))


def test_a_subclassed_model_carries_its_names_too(tmp_path):
    model, folder = Subclassed(), toy_folder(tmp_path / "photos")
    recipes.fit(model, folder, SHORT, tmp_path / "run", verbose=0)
    model.save(tmp_path / "own.keras")
    for version in (model, tmp_path / "own.keras", tmp_path / "run/model.keras"):
        assert recipes.predict(version, folder / "red/0.png", 1).popitem()[1][0][0] == "red"


@dataclasses.dataclass(frozen=True)
class Brightness(tasks.Task):
    """A task from outside the package: each image has a number."""

    titles: ClassVar = {"closeness": "Closeness"}
    class_count = classmethod(lambda *_: 1)

    def targets(self, labels, frames, size):
        return np.float32(labels[:, None]) / 255

    def objective(self, smoothing, class_weights):
        return {"loss": keras.losses.MeanSquaredError()}

    def for_model(self, model, sample, shapes, outputs=None):
        return self

    def decode(self, outputs, frames, top):
        return (255 * outputs[:, 0]).tolist()

    def judge(self, batches):
        errors = np.concatenate([abs(y[:, 0] - labels / 255) for y, labels, _ in batches])
        return tasks.Evaluation({"closeness": 1 - errors.mean()}, {}, np.zeros(0), [], len(errors))


def test_a_new_task_needs_no_change_to_the_recipes(tmp_path):
    levels = np.arange(10, 250, 4)
    split = data.Split(
        levels[:, None, None, None] * np.ones((8, 8, 3), "uint8"), np.arange(60), levels
    )
    parts = split.subset(np.arange(0, 60, 2)), split.subset(np.arange(1, 60, 2))
    dataset = data.Dataset(*parts, ["level"], (8, 8, 3), Brightness([]))
    scaled = [keras.Input((8, 8, 3)), kl.Rescaling(1 / 128, -1), kl.Conv2D(4, 1)]
    model = keras.Sequential([*scaled, kl.GlobalAveragePooling2D(), kl.Dense(1)])
    recipe = recipes.Recipe(15, 10, learning_rate=0.05, momentum=0.5)
    report = recipes.compare(model, dataset, recipe, tmp_path, blocks=["se"], seeds=1, verbose=0)
    assert min(result.closeness[0] for result in report.results) > 0.97
    Image.new("RGB", (8, 8), (200,) * 3).save(tmp_path / "grey.png")
    (level,) = recipes.predict(tmp_path / "se-seed0/model.keras", tmp_path / "grey.png").values()
    assert level == pytest.approx(200, abs=10)
