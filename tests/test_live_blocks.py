"""Blocks depend on their input from the start, go on doing so, and train when inserted."""

import keras
import numpy as np
import pytest

from keras_ctx import analysis, data, insert_blocks, layers, recipes
from tests.helpers import as_float64, blocks_of, toy_arrays, toy_model


@pytest.mark.parametrize("min_hidden", [1, 8])
@pytest.mark.parametrize(("side", "channels"), [(1, 4), (2, 16), (5, 1), (4, 40)])
@pytest.mark.parametrize("key", ["c3", "mscam", "se", "cbam"])
def test_no_new_block_is_dead(key, side, channels, min_hidden):
    x = np.random.default_rng(0).uniform(0.5, 1.5, (4, side, side, channels)).astype("float32")
    for seed in range(6):
        keras.utils.set_random_seed(seed)
        block = layers.BLOCKS[key](identity_start=False, min_hidden=min_hidden)
        change = as_float64(block(x)) - x
        seen = (
            change.reshape(4, -1) if key == "c3" else as_float64(block.view(x)["channel_weights"])
        )
        assert np.ptp(seen, axis=0).max(axis=-1).min() > 1e-6, seed


def test_fast_brings_a_dead_excitation_back():
    model, (x, y) = toy_model(context="se"), toy_arrays(count=96)
    (block,) = blocks_of(model)
    block.weights[0].assign(-np.abs(block.weights[0].numpy()) / 10)

    def variation():
        return np.ptp(analysis.block_views(model, x)[block.name]["channel_weights"], axis=0).max()

    assert variation() == 0
    recipes.fit(model, (x, y), recipes.get("fast", epochs=4, batch_size=4), verbose=0)
    assert variation() > 0


def test_finetune_opens_the_gates():
    model = insert_blocks(toy_model(), "c3")
    recipe = recipes.get("finetune", epochs=3, head_epochs=3, batch_size=2)
    recipes.fit(model, data.load(toy_arrays(count=90)), recipe, verbose=0)
    assert blocks_of(model)[0].identity_gate.numpy() > 0.25


@pytest.mark.every_backend
@pytest.mark.parametrize("shape", [(2, 56, 56, 16), (2, 7, 7, 64)], ids=str)
def test_c3_in_float16_on_large_values(shape):
    x = np.random.default_rng(0).uniform(15_000, 30_000, shape).astype("float16")
    np.testing.assert_array_equal(as_float64(layers.C3(dtype="mixed_float16")(x)), x)
