"""A copy computes what its original does, or is refused by name."""

import keras
import numpy as np
import pytest
from keras import layers as kl
from keras import ops

from keras_ctx import insert_blocks, layers, recipes
from tests.helpers import as_float64, images, open_gates, predict, toy_arrays

X = images(2, 8, 8, 3)


def around(layer):
    body = [kl.Rescaling(1 / 255), layer, kl.Conv2D(4, 3, name="conv"), kl.GlobalAveragePooling2D()]
    return keras.Sequential([keras.Input((8, 8, 3)), *body, kl.Dense(3)])


class Forgetful(kl.Rescaling):
    def __init__(self, scale=1.0, invert=False, **kwargs):
        super().__init__(scale, **kwargs)
        self.invert = invert

    def call(self, x):
        return 1 - super().call(x) if self.invert else super().call(x)


class Counting(kl.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self._shift, self.calls, self.inner = 0.0, 0, kl.Dropout(0.5, seed=1)
        self.seen = self.add_weight((), "zeros", trainable=False)

    def call(self, x):
        self.calls += 1
        self.seen.assign_add(1)
        return x + self._shift + 0 * self.inner(x, training=True)


def set_later():
    layer = Counting()
    layer._shift = np.float32([1, 2, 3])
    return layer


def hidden_in_an_object():
    class Scaled(kl.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.settings = type("Settings", (), {"factor": 1.0})()

        def call(self, x):
            return x * self.settings.factor

    layer = Scaled(name="culprit")
    layer.settings.factor = 1.01
    return layer


def patched():
    layer = kl.Identity(name="culprit")
    layer.call = lambda x: ops.flip(x, -1)
    return layer


@pytest.mark.every_backend
@pytest.mark.parametrize("make", [lambda: Forgetful(invert=True), set_later])
def test_what_the_config_leaves_out_is_copied(make):
    model = around(make())
    np.testing.assert_array_equal(predict(insert_blocks(model, "se"), X), predict(model, X))


@pytest.mark.every_backend
@pytest.mark.parametrize("make", [hidden_in_an_object, patched])
def test_what_cannot_be_copied_is_named(make):
    with pytest.raises(ValueError, match="Cannot copy the layer 'culprit'"):
        insert_blocks(around(make()), "se")


def test_a_closed_gate_hides_nothing():
    with pytest.raises(ValueError, match="Cannot copy the layer 'block'"):
        insert_blocks(around(layers.Gated(hidden_in_an_object(), name="block")), "se")
    aware = open_gates(insert_blocks(around(kl.Identity()), Forgetful(invert=True), "conv"))
    assert as_float64(aware.get_layer("conv_forgetful")(np.zeros((2, 6, 6, 4)))).min() == 0.75


@pytest.mark.every_backend
def test_the_check_leaves_the_original_alone():
    layer = Counting()
    model = around(layer)
    before = layer.calls, [ops.convert_to_numpy(v).tolist() for v in model.variables]
    insert_blocks(model, "se")
    assert (layer.calls, [ops.convert_to_numpy(v).tolist() for v in model.variables]) == before


def test_fit_reports_the_users_model_and_saves_no_wrong_file(tmp_path):
    model, (x, y) = around(Forgetful(invert=True, name="culprit")), toy_arrays()
    recipe = recipes.get("fast", epochs=12, batch_size=8)
    with pytest.raises(ValueError, match=r"'culprit': a saved file would lose 'invert'"):
        recipes.fit(model, (x, y), recipe, tmp_path, verbose=0)
    history = recipes.fit(model, (x, y), recipe, verbose=0).history
    assert history["val_top1"][-1] == recipes.evaluate(model, (x, y)).metrics["top1"] == 1
