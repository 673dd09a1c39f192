"""A user's layer works wherever a built-in block does."""

import keras
import numpy as np
import pytest
from keras import layers as kl
from keras import ops

from keras_ctx import analysis, applications, export, insert_blocks, layers, recipes
from tests.helpers import (
    as_float64,
    assert_same_weights,
    blocks_of,
    images,
    normal,
    open_gates,
    predict,
    toy_arrays,
    toy_model,
)

X = images(2, 8, 8, 3)


@keras.saving.register_keras_serializable("tests")
class Plain(kl.Layer):
    """As people write them: no `get_config`, no `**kwargs`, and sublayers made in two places."""

    def __init__(self, size=3):
        super().__init__()
        self.size, self.norm, self.dropout = size, kl.BatchNormalization(), kl.Dropout(0.1)

    def build(self, shape):
        self.conv = kl.Conv2D(shape[-1], self.size, padding="same")

    def call(self, x, training=False):
        return x * ops.sigmoid(
            self.dropout(self.norm(self.conv(x), training=training), training=training)
        )


@keras.saving.register_keras_serializable("tests")
class OwnBlock(layers.Block):
    def __init__(self, size=3, **kwargs):
        super().__init__(**kwargs)
        self.size, self.norm = size, kl.BatchNormalization()

    def build(self, shape):
        self.kernel = self.add_weight((self.size, self.size, shape[-1], shape[-1]))

    def transform(self, x, training=False):
        return x + self.norm(ops.conv(x, self.kernel, padding="same"), training=training)


TEMPLATES = {
    "plain": lambda: Plain(5),
    "own_block": lambda: OwnBlock(5),
    "sequential": lambda: keras.Sequential(
        [kl.Conv2D(4, 5, padding="same"), kl.BatchNormalization()]
    ),
}
every_template = pytest.mark.parametrize("key", TEMPLATES)


@pytest.mark.every_backend
@every_template
def test_starts_as_the_identity_is_counted_and_saves(tmp_path, key):
    model = toy_model()
    aware = insert_blocks(model, TEMPLATES[key](), ["conv", "features"])
    np.testing.assert_array_equal(predict(aware, X), predict(model, X))
    assert analysis.cost(aware).blocks[f"conv_{key}"].multiply_adds == 36 * 25 * 4 * 4
    assert analysis.block_views(aware, X)[f"conv_{key}"]["change"].shape == (2, 6, 6, 4)
    before, after = analysis.channel_correlation(open_gates(aware), X)[f"conv_{key}"]
    assert before != after
    aware.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    np.testing.assert_array_equal(predict(loaded, X), predict(aware, X))


@pytest.mark.every_backend
@pytest.mark.parametrize(
    ("key", "precision"),
    [("plain", "mixed_bfloat16"), ("own_block", "mixed_float16"), ("sequential", "float32")],
)
def test_trains_with_the_head(tmp_path, key, precision):
    model = toy_model(context=TEMPLATES[key]())
    (block,), types = blocks_of(model), set()
    before = block.get_weights(), model.get_layer("conv").get_weights()
    spy = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: types.add(blocks_of(spy.model)[0].dtype_policy.name)
    )
    recipe = recipes.get("finetune", epochs=2, head_epochs=2, batch_size=8)
    recipes.fit(
        model, toy_arrays(), recipe, tmp_path, precision=precision, callbacks=[spy], verbose=0
    )
    assert types == {precision}
    assert not any(map(np.array_equal, before[0], block.get_weights()))
    assert_same_weights(before[1], model.get_layer("conv").get_weights())


def test_a_layer_that_needs_float32_keeps_it():
    class Fussy(kl.Layer):
        def call(self, x):
            if keras.backend.standardize_dtype(x.dtype) != "float32":
                raise TypeError("float32 only")
            return 2 * x

    recipe, model = recipes.get("fast", epochs=1), toy_model(context=Fussy())
    history = recipes.fit(
        model, toy_arrays(), recipe, precision="mixed_bfloat16", verbose=0
    ).history
    assert np.isfinite(history["loss"]).all()


@pytest.mark.parametrize("template", [Plain, OwnBlock])
def test_as_context_with_weight_files_and_export(tmp_path, template):
    def build(**options):
        return applications.CifarResNet(8, input_shape=(8, 8, 3), classes=3, **options)

    model = open_gates(build(context=template(1)))
    model.save_weights(tmp_path / "m.weights.h5")
    for context in (template(1), None):
        again = build(weights=tmp_path / "m.weights.h5", context=context)
        np.testing.assert_array_equal(predict(again, X), predict(model, X))
    assert export.export(model, tmp_path / "m.onnx").exists()


def test_channels_first():
    block, x = layers.Gated(kl.Dense(5), data_format="channels_first"), normal(2, 3, 4, 5)
    block.build(x.shape)
    block.identity_gate.assign(1.0)
    np.testing.assert_allclose(as_float64(block(x)), x @ block.layer.kernel.numpy(), atol=1e-5)


def test_a_subclass_of_a_built_in_block_keeps_the_gate():
    class Doubled(layers.SqueezeExcite):
        def transform(self, x, training=False):
            return 2 * super().transform(x, training)

    block, x = Doubled(), normal(2, 4, 4, 8)
    np.testing.assert_array_equal(as_float64(block(x)), x)
    block.identity_gate.assign(1.0)
    np.testing.assert_allclose(as_float64(block(x)), as_float64(block.transform(x)), atol=1e-6)


def test_overriding_call_is_refused():
    with pytest.raises(TypeError, match="define `transform"):
        type("Wrong", (layers.Block,), {"call": lambda self, x: x})
