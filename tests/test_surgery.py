import functools

import keras
import numpy as np
import pytest
from keras import layers as kl

from keras_ctx import applications, find_sites, insert_blocks, layers
from tests.helpers import (
    assert_same_weights,
    blocks_of,
    images,
    needs_channels_first_convolution,
    open_gates,
    predict,
    toy_model,
)

OFFSET = 3.0


def conv(name, stride=1, **options):
    return kl.Conv2D(4, 3, stride, "same", activation="relu", name=name, **options)


def nested(size=12):
    inner = keras.Sequential([conv("deep"), kl.BatchNormalization(name="norm")], name="inner")
    x = keras.Input((None, None, 4))
    backbone = keras.Model(x, conv("low", 2)(inner(x) + x), name="backbone")
    head = [kl.GlobalAveragePooling2D(name="pool"), kl.Dense(3, name="head")]
    return keras.Sequential([keras.Input((size, size, 3)), conv("stem"), backbone, *head])


def assert_same_predictions(model, new, x):
    keras.tree.map_structure(np.testing.assert_array_equal, predict(model, x), predict(new, x))


@pytest.mark.every_backend
@pytest.mark.parametrize("size", [12, None])
def test_nested_model(size):
    model, x = nested(size), images(2, 12, 12, 3)
    before, config = model.get_weights(), model.get_config()
    new = insert_blocks(model, "c3", ["deep", "backbone/low", "stem"])
    assert isinstance(new, keras.Sequential)
    assert {block.name for block in blocks_of(new)} == {"deep_c3", "low_c3", "stem_c3"}
    assert tuple(new.get_layer("backbone").get_layer("low_c3").grid) == (
        (6, 6) if size else (14, 14)
    )
    assert_same_predictions(model, new, x)
    for weight in new.weights:
        weight.assign(weight + 1)
    assert_same_weights(before, model.get_weights())
    assert model.get_config() == config
    assert new.get_layer("stem").get_config() == model.get_layer("stem").get_config()


@pytest.mark.parametrize("key", layers.BLOCKS)
def test_every_block_is_on_the_path(key):
    model, x = toy_model(), images(2, 8, 8, 3)
    new = insert_blocks(model, key)
    assert_same_predictions(model, new, x)
    assert not np.allclose(predict(open_gates(new), x), predict(model, x), atol=1e-7, rtol=0)


def test_several_inputs_and_outputs():
    left, right = keras.Input((8, 8, 3), name="left"), keras.Input((8, 8, 3), name="right")
    extra = keras.Input((2,), name="extra")
    towers = [
        kl.GlobalAveragePooling2D()(conv(f"tower{i}")(x)) for i, x in enumerate((left, right))
    ]
    joined = kl.Concatenate()([*towers, extra])
    outputs = {"a": kl.Dense(2)(joined), "b": kl.Dense(1)(joined)}
    model = keras.Model({"left": left, "right": right, "extra": extra}, outputs)
    assert sorted(find_sites(model)) == ["tower0", "tower1"]
    new = insert_blocks(model, None, {"tower0": "se", "tower1": layers.MSCAM(grids=(3,))})
    assert tuple(new.get_layer("tower1_mscam").grids) == (3,)
    x = {"left": images(2, 8, 8, 3), "right": images(2, 8, 8, 3, seed=1), "extra": images(2, 2)}
    assert_same_predictions(model, new, x)


@pytest.mark.parametrize("whole", [False, True])
def test_frozen_layers_stay_frozen_through_saving(tmp_path, whole):
    model = nested()
    (model if whole else model.get_layer("backbone")).trainable = False
    model.save(tmp_path / "old.keras")
    new = insert_blocks(keras.saving.load_model(tmp_path / "old.keras"), "se")
    new.save(tmp_path / "new.keras")
    for version in (new, keras.saving.load_model(tmp_path / "new.keras")):
        in_blocks = sum(len(block.weights) for block in blocks_of(version))
        assert in_blocks == 10
        assert len(version.trainable_weights) == in_blocks + len(model.trainable_weights)
        assert_same_predictions(model, version, images(2, 12, 12, 3))


@needs_channels_first_convolution
def test_blocks_take_the_hosts_precision_and_layout():
    keras.config.set_dtype_policy("mixed_bfloat16")
    model = keras.Sequential(
        [keras.Input((3, 8, 8)), conv("a", data_format="channels_first"), kl.ReLU()]
    )
    keras.config.set_dtype_policy("float32")
    new = insert_blocks(model, "mscam")
    assert [(b.dtype_policy.name, b.data_format) for b in blocks_of(new)] == [
        ("mixed_bfloat16", "channels_first")
    ]
    assert_same_predictions(model, new, images(2, 3, 8, 8))


def test_layers_that_do_not_clone():
    class Unregistered(kl.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.inner = kl.Dense(4)

        def build(self, shape):
            self.inner.build(shape)

        def call(self, x):
            return self.inner(x)

    def doubled(x):
        return 2 * x

    x, normalization, twice = images(4, 8, 8, 3), kl.Normalization(), conv("twice")
    normalization.adapt(x)
    inputs = keras.Input((8, 8, 3))
    y = kl.Lambda(lambda t: t + OFFSET)(normalization(inputs))
    y = kl.Dropout(0.5)(twice(twice(kl.Conv2D(4, 1, activation=doubled)(y))), training=False)
    model = keras.Model(inputs, Unregistered(name="last")(y))
    new = insert_blocks(model, "c3", "last")
    assert_same_predictions(model, new, x)
    assert new.count_params() == model.count_params() + new.get_layer("last_c3").count_params()
    with pytest.raises(ValueError, match="ambiguous: that layer is called 2 times"):
        insert_blocks(model, "c3", "twice")


def test_predicate_and_repeated_insertion():
    once = insert_blocks(nested(), "se", lambda layer: isinstance(layer, kl.Conv2D))
    names = [block.name for block in blocks_of(insert_blocks(once, "se", ["stem"]))]
    assert sorted(names) == ["deep_se", "low_se", "stem_se", "stem_se_2"]


def test_repeated_name_needs_a_path():
    inner = keras.Sequential([conv("same", 2)], name="inner")
    model = keras.Sequential([keras.Input((8, 8, 3)), conv("same"), inner])
    with pytest.raises(ValueError, match=r"ambiguous.*'/same', '/inner/same'"):
        insert_blocks(model, "se", ["same"])
    assert find_sites(model) == ["/same", "/inner/same"]
    assert len(blocks_of(insert_blocks(model, "se"))) == 2


def test_sites_of_a_u_net_are_in_both_halves_and_leave_out_its_scores():
    inputs = keras.Input((None, None, 3))
    high = conv("high")(inputs)
    low = conv("low")(kl.MaxPooling2D()(high))
    merged = conv("merged")(kl.Concatenate()([high, kl.UpSampling2D()(low)]))
    model = keras.Model(inputs, kl.Softmax()(kl.Conv2D(2, 1)(merged)))
    assert find_sites(model) == ["high", "low", "merged"]


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.conv = conv("hidden")

    def build(self, shape):
        self.conv.build(shape)

    def call(self, x):
        return self.conv(x)


def around_subclassed():
    return keras.Sequential([keras.Input((8, 8, 3)), Subclassed()])


@pytest.mark.parametrize(
    ("model", "block", "after", "message"),
    [
        (nested, "c3", ["stme"], "no layer named 'stme'. Did you mean 'stem'"),
        (nested, "c3", ["pool"], "'pool' to give one float feature map"),
        (nested, "c3", ["stem", "stem"], "listed twice"),
        (nested, "c3", [], "at least one layer"),
        (nested, "c3", lambda layer: False, "at least one layer"),
        (nested, "c4", None, "one of 'c3', 'mscam'"),
        (nested, layers.C3, None, "a layer instance"),
        (nested, kl.MaxPooling2D(), None, "keep the shape"),
        (Subclassed, "c3", None, "the subclassed model Subclassed"),
        (around_subclassed, "c3", None, "a subclassed model"),
        (around_subclassed, "c3", ["hidden"], "whose graph cannot be read"),
        (lambda: keras.Sequential([conv("a")]), "c3", None, "keras.Input"),
        (lambda: keras.Sequential([keras.Input((4,)), kl.Dense(2)]), "c3", None, "no feature map"),
    ],
)
def test_refusals(model, block, after, message):
    with pytest.raises(ValueError, match=message):
        insert_blocks(model(), block, after)


FAMILIES = {
    "ConvNeXtTiny": 4,
    "DenseNet121": 5,
    "EfficientNetB0": 5,
    "EfficientNetV2B0": 5,
    "InceptionResNetV2": 5,
    "InceptionV3": 5,
    "MobileNet": 5,
    "MobileNetV2": 5,
    "MobileNetV3Small": 5,
    "NASNetMobile": 5,
    "ResNet50": 5,
    "ResNet50V2": 5,
    "VGG16": 6,
    "Xception": 5,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_keras_applications(family):
    model = getattr(keras.applications, family)(
        weights=None, include_top=False, input_shape=(128, 128, 3)
    )
    new = insert_blocks(model, "se")
    sides = [block._build_shapes_dict["input_shape"][1] for block in blocks_of(new)]
    assert len(sides) == len(set(sides)) == FAMILIES[family]
    assert_same_predictions(model, new, images(1, 128, 128, 3))


@pytest.mark.parametrize(
    ("family", "widths"),
    [("MobileNetV2", [16, 24, 32, 96, 320]), ("EfficientNetB0", [16, 24, 40, 112, 320])],
)
def test_sites_are_at_the_narrow_outputs_of_inverted_residuals(family, widths):
    model = getattr(keras.applications, family)(weights=None, input_shape=(96, 96, 3))
    assert [model.get_layer(site).output.shape[3] for site in find_sites(model)] == widths


def test_default_sites_avoid_a_shared_layer():
    inputs, relu = keras.Input((8, 8, 3)), kl.ReLU()
    x = relu(kl.Conv2D(4, 3, 2, name="second")(relu(kl.Conv2D(4, 3, name="first")(inputs))))
    model = keras.Model(inputs, kl.Dense(2)(kl.GlobalAveragePooling2D()(x)))
    assert {b.name for b in blocks_of(insert_blocks(model, "se"))} == {"first_se", "second_se"}


@pytest.mark.parametrize("block", ["c3", "se", "mscam"])
@pytest.mark.parametrize("network", ["resnet20", "resnet18", "squeezenet"])
def test_our_networks_get_the_sites_of_context(network, block):
    def described(model):
        return {layer.name: layer.get_config() for layer in blocks_of(model)}

    build = functools.partial(
        applications.CLASSIFIERS[network], weights=None, input_shape=(32, 32, 3)
    )
    assert described(insert_blocks(build(), block)) == described(build(context=block))
