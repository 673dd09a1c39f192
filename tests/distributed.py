"""A program that trains on two devices and on one, and checks that the runs agree.

`OUTPUT` uses two logical CPUs. `OUTPUT PORT RANK` is one of two JAX processes on loopback.
"""

import os
import sys

output, *cluster = sys.argv[1:]
if os.environ["KERAS_BACKEND"] == "tensorflow":
    import tensorflow as tf

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
else:
    import jax

    jax.config.update("jax_num_cpu_devices", 1 if cluster else 2)
    if cluster:
        address = f"127.0.0.1:{cluster[0]}"
        jax.distributed.initialize(
            address,
            2,
            int(cluster[1]),
            coordinator_bind_address=address,
            initialization_timeout=120,
        )

import tempfile  # noqa: E402
from pathlib import Path  # noqa: E402

import keras  # noqa: E402
import numpy as np  # noqa: E402

from keras_ctx import data, recipes  # noqa: E402
from tests.helpers import assert_same_weights, toy_arrays, toy_boxes, toy_detector, toy_model  # noqa: E402
from tests.test_segmentation import fill, pixelwise  # noqa: E402


def train(distribution, folder=None):
    keras.utils.set_random_seed(0)
    model, (x, y) = toy_model(context="c3"), toy_arrays(count=69)
    y[-3:] = (y[-3:] + 1) % 3  # mistakes at the very end show a dropped or repeated image
    dataset, recipe = (
        ((x[:48], y[:48]), (x[48:], y[48:])),
        recipes.get("fast", epochs=2, batch_size=16),
    )
    history = recipes.fit(
        model, dataset, recipe, folder, distribution=distribution, precision="float32", verbose=0
    )
    return model.get_weights(), history.history


if keras.backend.backend() == "tensorflow":
    several = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
else:
    several = "auto" if cluster else keras.distribution.DataParallel()
(weights, history), (single_weights, single_history) = train(several, output), train(None)
assert_same_weights(weights, single_weights, atol=1e-4)
for name, values in single_history.items():
    np.testing.assert_allclose(history[name], values, atol=1e-4, err_msg=name)


def dense(name, build, dataset, distribution):
    keras.utils.set_random_seed(0)
    recipe = recipes.get(name, epochs=1, batch_size=4)
    options = {"distribution": distribution, "precision": "float32", "verbose": 0}
    return recipes.fit(build(), dataset, recipe, **options).history


with tempfile.TemporaryDirectory() as scratch:
    boxes = data.load(toy_boxes(Path(scratch, "boxes"), 13), 48)
    masks = data.load(fill(Path(scratch, "masks"), 13), (24, 32))
    for case in () if cluster else (("detect", toy_detector, boxes), ("segment", pixelwise, masks)):
        shared, alone = dense(*case, several), dense(*case, None)
        np.testing.assert_allclose(list(shared.values()), list(alone.values()), rtol=1e-3)
