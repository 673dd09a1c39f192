"""A small run. As a program, `OUTPUT MOMENT COUNT` kills it at that step or write of a file."""

import os
import signal
import sys
from pathlib import Path

import keras

from keras_ctx import recipes
from tests.helpers import toy_arrays, toy_model


def train(output, callbacks=()):
    keras.utils.set_random_seed(0)
    model = toy_model(context="c3", dropout=0.3)
    recipe = recipes.get("fast", epochs=4, head_epochs=1, batch_size=8)
    return model, recipes.fit(model, toy_arrays(), recipe, output, callbacks=callbacks, verbose=0)


def kill_on(count):
    """Return a function that kills the process on its call number `count`."""
    calls = iter(range(1, 1000))
    return lambda *_, **__: next(calls) == count and os.kill(os.getpid(), signal.SIGKILL)


def kill_while_writing(name, count):
    kill, replace = kill_on(count), Path.replace

    def half_written(self, target):
        if Path(target).name == name:
            content = self.read_bytes()
            self.write_bytes(content[: len(content) // 2])
            kill()
            self.write_bytes(content)
        return replace(self, target)

    Path.replace = half_written


if __name__ == "__main__":
    output, moment, count = sys.argv[1:]
    if moment == "step":
        train(output, [keras.callbacks.LambdaCallback(on_train_batch_end=kill_on(int(count)))])
    else:
        kill_while_writing(moment, int(count))
        train(output)
