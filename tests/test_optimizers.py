import keras
import numpy as np
import pytest
import torch

from keras_ctx import _backend, layers, recipes
from keras_ctx.recipes._relative_adam import RelativeAdam
from tests.helpers import normal


@pytest.mark.every_backend
@pytest.mark.parametrize("nesterov", [False, True])
def test_sgd_matches_pytorch_across_a_drop(nesterov):
    ours, theirs = keras.Variable(normal(5, 3)), torch.tensor(normal(5, 3))
    optimizer = recipes.SGD(recipes.Schedule(0.1, 8, drops=[4]), 0.9, nesterov, weight_decay=0.05)
    optimizer = recipes.SGD.from_config(optimizer.get_config())
    peer = torch.optim.SGD([theirs], 0.1, 0.9, weight_decay=0.05, nesterov=nesterov)
    schedule = torch.optim.lr_scheduler.MultiStepLR(peer, [4])
    for step in range(8):
        theirs.grad = torch.tensor(normal(5, 3, seed=step))
        optimizer.apply([keras.ops.convert_to_tensor(normal(5, 3, seed=step))], [ours])
        peer.step()
        schedule.step()
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-6)


def test_muon_takes_an_orthogonal_step_and_keeps_the_norm():
    start = normal(3, 3, 8, 6)
    kernel, gradient = (
        keras.Variable(start),
        keras.ops.convert_to_tensor(normal(3, 3, 8, 6, seed=1)),
    )
    recipes.Muon(1.0, kernel_rate=0.01).apply([gradient], [kernel])
    step = (start - kernel.numpy()) / (0.01 * np.linalg.norm(start) / 6**0.5)
    assert np.linalg.svd(step.reshape(-1, 6), compute_uv=False) == pytest.approx(
        np.ones(6), abs=0.35
    )
    assert np.linalg.norm(kernel.numpy()) == pytest.approx(np.linalg.norm(start), rel=1e-5)


@pytest.mark.parametrize(
    ("kernels", "expected"),
    [("3x3", {"wide"}), ("all", {"wide", "narrow", "block"})],
)
def test_muon_picks_its_kernels(kernels, expected):
    model = keras.Sequential(
        [
            keras.Input((4, 4, 3)),
            keras.layers.Conv2D(8, 3, padding="same", name="wide"),
            keras.layers.DepthwiseConv2D(3, name="depthwise"),
            keras.layers.Conv2D(8, 1, name="narrow"),
            layers.C3(name="block"),
            layers.SqueezeExcite(2, name="excitation"),
            keras.layers.Dense(5, name="head"),
        ]
    )
    optimizer = recipes.Muon.from_config(recipes.Muon(1.0, kernels=kernels).get_config())
    before = [np.linalg.norm(layer.get_weights()[0]) for layer in model.layers]
    optimizer.apply([keras.ops.ones(w.shape) for w in model.weights], model.weights)
    same_norm = {
        layer.name
        for layer, norm in zip(model.layers, before, strict=True)
        if np.isclose(np.linalg.norm(layer.get_weights()[0]), norm)
    }
    assert same_norm == expected


@pytest.mark.parametrize(
    ("shape", "keeps_norm"), [((16, 16), True), ((32, 16), False), ((8, 8), False)]
)
def test_muon_takes_an_excitation_only_if_it_is_wide(shape, keeps_norm):
    kernel = keras.Variable(np.eye(*shape, dtype="float32"), name="level0_squeeze_kernel")
    recipes.Muon(1.0, kernels="all").apply([keras.ops.ones(shape)], [kernel])
    assert np.isclose(np.sum(kernel.numpy() ** 2), shape[1]) == keeps_norm


def test_muon_slows_a_wide_head():
    heads = [keras.Variable(np.zeros((n, 100), "float32"), name="kernel") for n in (16, 64, 256)]
    recipes.Muon(1.0, kernels="all").apply([keras.ops.ones(h.shape) for h in heads], heads)
    assert [head.numpy()[0, 0] for head in heads] == [-1, -1, -0.25]


def test_relative_adam_steps_in_proportion_to_the_kernel():
    kernels = [keras.Variable(np.full((2, 2), size, "float32")) for size in (0.1, 1.0)]
    RelativeAdam(0.01).apply([keras.ops.ones((2, 2))] * 2, kernels)
    assert [kernel.numpy()[0, 0] for kernel in kernels] == pytest.approx([0.099, 0.99], rel=1e-4)


def test_schedule_rises_then_falls():
    rates = [float(recipes.Schedule(1.0, 6, warmup=2)(step)) for step in range(7)]
    assert rates == [0.5, 1, 1, 0.75, 0.5, 0.25, 0]


def test_muon_revives_a_unit_that_is_always_off():
    bias = keras.Variable(np.zeros(2, "float32"), name="level0_squeeze_bias")
    recipes.Muon(1.0).apply([keras.ops.convert_to_tensor([0.0, 0.5])], [bias])
    assert bias.numpy() == pytest.approx([0.02, -0.5])


def test_the_learning_rate_reaches_muons_kernels():
    assert recipes.get("fast").kernel_rate == 0.025
    assert recipes.get("fast", learning_rate=0.05).kernel_rate == 0.0025
    assert recipes.get("fast", learning_rate=0.05, muon_learning_rate=0.1).kernel_rate == 0.1


@pytest.mark.every_backend
@pytest.mark.parametrize("on_gpu", [False, True])
def test_muon_steps_kernels_together_as_it_does_each_alone(on_gpu, monkeypatch):
    monkeypatch.setattr(_backend, "on_accelerator", lambda: on_gpu)
    shapes = [(3, 3, 2, 4), (3, 3, 2, 4), (1, 1, 4, 6), (1, 1, 6, 4), (4,)]
    starts = [normal(*shape, seed=i) * (i != 1) for i, shape in enumerate(shapes)]
    gradients = [keras.ops.convert_to_tensor(normal(*s, seed=9) * 10 ** len(s)) for s in shapes]
    together, alone = ([keras.Variable(x, name="kernel") for x in starts] for _ in range(2))
    recipes.Muon(0.5, kernels="all").apply(gradients, together)
    for gradient, kernel, other, start in zip(gradients, alone, together, starts, strict=True):
        recipes.Muon(0.5, kernels="all").apply([gradient], [kernel])
        np.testing.assert_allclose(other.numpy(), kernel.numpy(), atol=1e-4)
        assert not np.allclose(other.numpy(), start, atol=1e-3)
