import keras
import numpy as np
import pytest

from keras_ctx import analysis, applications, find_sites, insert_blocks, layers, recipes
from keras_ctx.recipes._phases import phases
from tests.helpers import blocks_of, images, open_gates, predict


def added_share(model):
    cost = analysis.cost(model)
    added = sum(block.multiply_adds for block in cost.blocks.values())
    return added / (cost.multiply_adds - added)


def test_resnet20_has_one_at_full_width_after_each_unit():
    model = applications.ResNet20(classes=100, context="mscam_wide")
    assert [block.width for block in blocks_of(model)] == [1] * 9
    assert analysis.cost(model).multiply_adds <= 51e6


@pytest.mark.parametrize(
    ("network", "count"), [("resnet50", 16), ("mobilenet", 13), ("squeezenet", 8)]
)
def test_wide_networks_gain_a_quarter_at_most(network, count):
    build = applications.CLASSIFIERS[network]
    model = build(weights=None, input_shape=(64, 64, 3), classes=5, context="mscam_wide")
    assert len(blocks_of(model)) == count
    assert 0.1 < added_share(model) <= 0.25


def test_a_foreign_network_gets_one_after_each_residual_unit():
    model = keras.applications.ResNet50(weights=None, input_shape=(64, 64, 3), classes=5)
    units = [layer.name for layer in model.layers if layer.name.endswith("_out")]
    assert find_sites(model, "mscam_wide") == ["conv1_relu", *units]
    aware, x = insert_blocks(model, "mscam_wide"), images(2, 64, 64, 3)
    assert added_share(aware) <= 0.25
    np.testing.assert_array_equal(predict(aware, x), predict(model, x))


def test_named_sites_are_capped_and_a_template_keeps_its_width():
    model = applications.MobileNet(weights=None, alpha=0.5, input_shape=(32, 32, 3), classes=3)
    sites = ["stage3_out", "stage4_out"]
    assert added_share(insert_blocks(model, "mscam_wide", sites)) <= 0.25
    assert added_share(insert_blocks(model, layers.WideMSCAM(), sites)) > 0.25


def test_a_weight_file_gives_the_narrowed_blocks(tmp_path):
    options = {"input_shape": (32, 32, 3), "classes": 3, "context": "mscam_wide"}
    model, x = open_gates(applications.SqueezeNet(**options)), images(2, 32, 32, 3)
    model.save_weights(tmp_path / "m.weights.h5")
    again = applications.SqueezeNet(weights=tmp_path / "m.weights.h5", **options)
    np.testing.assert_array_equal(predict(again, x), predict(model, x))


@pytest.mark.parametrize(("context", "share"), [("mscam", 1), ("mscam_wide", 1 / 4)])
def test_fine_tuning_slows_blocks_that_would_compound(context, share):
    model = applications.ResNet18(
        weights=None, input_shape=(224, 224, 3), classes=2, context=context
    )
    optimizer = phases(recipes.get("finetune"))[0].optimizer(10, model)
    kernel = blocks_of(model)[0].weights[0]
    before, index = kernel.numpy(), [v is kernel for v in model.trainable_variables].index(True)
    optimizer.build(model.trainable_variables)
    optimizer.update_step(keras.ops.ones(kernel.shape), model.trainable_variables[index], 1e-3)
    step = np.abs(kernel.numpy() - before).mean() / np.sqrt(np.mean(before**2))
    assert step == pytest.approx(0.03 * share, rel=1e-3)
