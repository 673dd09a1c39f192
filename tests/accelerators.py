"""A program that trains with the choices for one and two GPUs of two kinds, on logical CPUs."""

import contextlib
import json
import sys
from pathlib import Path

import tensorflow as tf

(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

import keras  # noqa: E402
import numpy as np  # noqa: E402

from keras_ctx import _backend, recipes  # noqa: E402
from keras_ctx.recipes._optimizers import LossScale  # noqa: E402
from tests.helpers import toy_arrays, toy_model  # noqa: E402

T4, A100 = 7, 8
_backend.on_accelerator = lambda: True


class Disconnect(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.done = getattr(self, "done", -1) + 1
        if self.done:
            raise KeyboardInterrupt


def one_epoch_on(generation, count, folder):
    """Go on with one run, as if after a reconnect, and return the choices."""
    _backend.gpu_generation = lambda: generation
    _backend.tensorflow_gpus = lambda: ["CPU:0", "CPU:1"][:count]
    recipe = recipes.get("fast", epochs=4, batch_size=8)
    with contextlib.suppress(KeyboardInterrupt):
        recipes.fit(toy_model(), toy_arrays(), recipe, folder, callbacks=[Disconnect()], verbose=0)
    choices = json.loads((folder / "settings.json").read_text())["choices"]
    return [choices[key] for key in ("precision", "jit_compile", "steps_per_execution", "devices")]


def overflow_on_the_second():
    strategy = _backend._mirrored(("CPU:0", "CPU:1"))
    with strategy.scope():
        weight, optimizer = keras.Variable([1.0]), LossScale(recipes.SGD(0.1))
        optimizer.build([weight])

    def step():
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        optimizer.apply([tf.where(replica == 1, [np.inf], [1.0])], [weight])

    tf.function(lambda: strategy.run(step))()
    return weight.numpy().tolist(), float(optimizer.dynamic_scale.numpy() / optimizer.initial_scale)


run = Path(sys.argv[1])
hardware = [(T4, 1), (A100, 2), (T4, 2), (A100, 1)]
print(json.dumps([[one_epoch_on(*gpus, run) for gpus in hardware], overflow_on_the_second()]))
