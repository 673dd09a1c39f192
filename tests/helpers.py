import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

from keras_ctx import insert_blocks
from keras_ctx.layers import Block

ROOT = Path(__file__).parent.parent

needs_channels_first_convolution = pytest.mark.skipif(
    keras.backend.backend() == "tensorflow" and keras.__version__.startswith("3.13."),
    reason="this Keras cannot run its own Conv2D channels first on a CPU",
)


def as_float64(tensor):
    return keras.ops.convert_to_numpy(keras.ops.cast(tensor, "float32")).astype("float64")


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-12)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def randomize(block, seed=1):
    """Give a built block non-zero biases and an open gate."""
    rng = np.random.default_rng(seed)
    for weight in block.weights:
        if weight.name == "gate":
            weight.assign(0.75)
        elif weight.name.endswith("bias"):
            weight.assign(rng.uniform(0.05, 0.3, weight.shape))
    return block


def environment(**variables):
    return {**os.environ, "PYTHONPATH": str(ROOT), **variables}


def python(*arguments, cwd=ROOT, check=True, **variables):
    """Run a new interpreter and return its result."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment(**variables),
        capture_output=True,
        text=True,
    )
    assert not check or result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
    return result


def images(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0, 255, shape).astype("float32")


def predict(model, x):
    """Inference without the tracing that `predict` pays for on TensorFlow."""
    eager = keras.backend.backend() != "jax"
    outputs = model(x, training=False) if eager else model.predict_on_batch(x)
    return keras.tree.map_structure(as_float64, outputs)


def blocks_of(model):
    return [layer for layer in model._flatten_layers() if isinstance(layer, Block)]


def open_gates(model):
    for block in blocks_of(model):
        randomize(block)
    return model


def toy_arrays(count=48, side=8, classes=3, seed=0):
    """Noisy images whose class is their brightest channel."""
    labels = np.arange(count) % classes
    x = images(count, side, side, 3, seed=seed) / 2 + 100 * np.eye(3)[labels % 3][:, None, None]
    return x.astype("uint8"), labels


def toy_model(input_shape=(8, 8, 3), classes=3, weights=None, context=None, dropout=0.0):
    model = keras.Sequential(
        [
            keras.Input(input_shape),
            keras.layers.Rescaling(1 / 127.5, -1),
            keras.layers.Conv2D(4, 3, use_bias=False, name="conv"),
            keras.layers.BatchNormalization(momentum=0.5, name="norm"),
            keras.layers.ReLU(name="features"),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dropout(dropout),
            keras.layers.Dense(classes, "softmax", name="head"),
        ]
    )
    return model if context is None else insert_blocks(model, context)


def assert_same_weights(first, second, atol=0):
    for a, b in zip(first, second, strict=True):
        np.testing.assert_allclose(a, b, atol=atol, rtol=0)


def toy_folder(root, names=("red", "green", "blue"), count=12):
    """`toy_arrays` as files, with a folder for each class."""
    x, y = toy_arrays(count * len(names), classes=len(names))
    for index, (image, label) in enumerate(zip(x, y, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / names[label] / f"{index // len(names)}.png")
    return root
