"""Measuring batch norm's statistics again, where its moving averages cannot keep up."""

import contextlib
from typing import Any

import keras
import numpy as np

from keras_ctx._ops.tensors import Tensor
from keras_ctx.recipes._feeds import Feed
from keras_ctx.surgery import graph

_IMAGES, _FEWEST_BATCHES = 512, 4
_VALUES = _IMAGES * 128 * 128 * 3  # larger images hold more samples, so fewer serve
_MOST_KEPT = 0.1  # of an average's old value, after a quarter of an epoch


def lagging(model: keras.Model, steps_per_epoch: int) -> list[keras.Layer]:
    """Return the batch norm layers that learn, if any of them is too slow for epochs this short."""
    norms = [
        layer
        for layer in graph.all_layers(model)
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable and layer.built
    ]
    lags = any(norm.momentum ** (steps_per_epoch / 4) > _MOST_KEPT for norm in norms)
    return norms if lags else []


def batches_to_measure(feed: Feed) -> Any:
    images = min(_IMAGES, _VALUES // feed.sample[0].size)
    return feed.first_batches(min(feed.steps, max(_FEWEST_BATCHES, images // feed.batch_size)))


class Refresher(keras.callbacks.Callback):
    """After each epoch's training, sets the statistics of `norms` to their means over `batches`."""

    def __init__(
        self, model: keras.Model, norms: list[keras.Layer], batches: Any, jit_compile: bool
    ) -> None:
        super().__init__()
        self.norms, self.batches, self.is_stale = norms, batches, False
        self.statistics = [v for norm in norms for v in (norm.moving_mean, norm.moving_variance)]
        self.runner = _InTrainingMode(model)
        self.runner.compile(loss=_Nothing("nothing"), jit_compile=jit_compile)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.is_stale = True

    def on_test_begin(self, logs: Any = None) -> None:
        self._refresh()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._refresh()  # if there was no validation

    def _refresh(self) -> None:
        if not self.is_stale:
            return
        self.is_stale = False
        seen: list[list[np.ndarray]] = []
        _ = self.model  # on JAX, asking for it brings its variables up to date

        def read(batch: int, logs: Any = None) -> None:
            _ = reader.model
            seen.append([np.array(keras.ops.convert_to_numpy(v)) for v in self.statistics])

        reader = keras.callbacks.LambdaCallback(on_test_batch_end=read)
        with contextlib.ExitStack() as stack:
            for norm in self.norms:  # with no momentum, the averages are the last batch's
                stack.enter_context(graph.replaced(norm, "momentum", 0.0))
            self.runner.evaluate(self.batches, callbacks=[reader], verbose=0)
        for variable, values in zip(self.statistics, zip(*seen, strict=True), strict=True):
            variable.assign(np.mean(values, axis=0))


class _Nothing(keras.losses.Loss):
    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return y_pred


class _InTrainingMode(keras.Model):
    """Runs a model as in training, for the sake of its statistics alone."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__(name="statistics", dtype="float32")
        self.model, self.built = model, True

    def call(self, images: Tensor) -> Tensor:
        self.model(images, training=True)
        return keras.ops.zeros(keras.ops.shape(images)[:1])
