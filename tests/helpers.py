import json
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

from keras_ctx import insert_blocks, layers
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


def scene(index):
    """A photo of a red and a green rectangle, or of nothing, with their boxes and classes."""
    random, unit = np.random.default_rng(index), (1, 1, 4)[index % 3]
    height, width = (48, 36) if index % 2 == 0 else (36, 48)
    photo = random.integers(0, 40, (unit * height, unit * width, 3), "uint8")
    corners = random.integers(0, 4, (2, 2)) + np.array([[0, 0], [width - 19, height - 19]])
    boxes = unit * np.hstack([corners, corners + random.integers(12, 16, (2, 2))])
    classes = random.permutation(2)[: 2 * (index % 5 != 4)]
    for (left, top, right, bottom), label in zip(boxes, classes, strict=False):
        photo[top:bottom, left:right, label] = 250
    return photo, boxes[: len(classes)], classes


def toy_boxes(root, count, start=0, file=None):
    """Scenes with COCO's JSON, whose ids have a gap."""
    content = {
        "images": [],
        "annotations": [],
        "categories": [{"id": 9, "name": "green"}, {"id": 3, "name": "red"}],
    }
    file = file or root / "boxes.json"
    for folder in (root, file.parent):
        folder.mkdir(parents=True, exist_ok=True)
    for index in range(start, start + count):
        photo, boxes, classes = scene(index)
        Image.fromarray(photo).save(root / f"{index}.png")
        content["images"].append({"id": index, "file_name": f"{index}.png"})
        content["annotations"] += [
            {"image_id": index, "category_id": (3, 9)[label], "bbox": [a, b, x - a, y - b]}
            for (a, b, x, y), label in zip(boxes.tolist(), classes, strict=True)
        ]
    file.write_text(json.dumps(content))
    return root


def toy_detector(context=None):
    """Faster R-CNN's parts on two convolutions."""
    kl, images = keras.layers, keras.Input((48, 48, 3))
    x = kl.Conv2D(12, 5, 4, "same", activation="relu", name="predictions_0")(
        kl.Rescaling(1 / 128)(images)
    )
    x = kl.Conv2D(12, 5, padding="same", activation="relu", name="predictions_1")(x)
    regions = layers.Proposals((48, 48), 4, [14], [1], 12)(kl.Conv2D(5, 1)(x))
    x = kl.Flatten()(layers.RoIAlign(4, 3, name="regions")(x, regions))
    found = layers.Detections((48, 48), 2, 5)(regions, kl.Dense(3)(x), kl.Dense(8)(x))
    model = keras.Model(images, found)
    return model if context is None else insert_blocks(model, context, "regions")
