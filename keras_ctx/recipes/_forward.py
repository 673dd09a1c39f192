"""The fastest way to run a model on the batches of one job."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_ctx import _backend, tasks
from keras_ctx._fast_layers import CALLS
from keras_ctx.surgery import graph
from keras_ctx.surgery.folding import folded

Forward = Callable[[np.ndarray], Any]

# A smaller job would not repay tracing the model again.
_FEWEST_IMAGES, _FEWEST_PIXELS = 64, 64 * 224 * 224
_TRIAL_IMAGES, _SAFETY = 16, 3.0


def choose(
    model: keras.Model, task: tasks.Task, count: int, pixels: int, is_exact: bool
) -> Forward:
    """Return what to call on each even batch of a job of `count` images, of `pixels` each."""
    is_large = count >= _FEWEST_IMAGES and count * pixels >= _FEWEST_PIXELS
    if not (is_large and graph.has_graph(model) and _backend.can_trace_for_cpu()):
        return functools.partial(_as_it_is, model)
    if is_exact or not (task.has_one_winner and _backend.cpu_is_faster_in_bfloat16()):
        return _traced(model, None)
    return _Screened(_traced(model, "bfloat16"), _traced(model, None, any_batch=True), task)


@contextlib.contextmanager
def fast_layers(model: keras.Model) -> Iterator[None]:
    """Let a model's stock layers take the faster forms for a while, with no copy of the model."""
    with contextlib.ExitStack() as stack:
        for layer in graph.all_layers(model):
            if type(layer) in CALLS and graph.is_stock(layer):
                call = functools.partial(CALLS[type(layer)], layer)
                stack.enter_context(graph.replaced(layer, "call", call))
        yield


def _as_it_is(model: keras.Model, images: np.ndarray) -> Any:
    with fast_layers(model):
        return model.predict_on_batch(images)


def _traced(model: keras.Model, dtype: str | None, any_batch: bool = False) -> Forward:
    @contextlib.contextmanager
    def while_tracing() -> Iterator[None]:
        with folded(model, dtype), fast_layers(model):
            yield

    return _backend.traced(functools.partial(model, training=False), while_tracing, any_batch)


class _Screened:
    """Runs images in bfloat16, and again in full those whose best two classes are close.

    Close is within three times the largest error that bfloat16 has made in such a lead. The job's
    first images run both ways to measure that, and so does each that is run again.
    """

    def __init__(self, rough: Forward, exact: Forward, task: tasks.Task) -> None:
        self.rough, self.exact, self.task = rough, exact, task
        self.error, self.seen, self.repeated = 0.0, 0, 0

    def __call__(self, images: np.ndarray) -> np.ndarray:
        if self.repeated > 2 * _TRIAL_IMAGES + self.seen / 2:  # it costs more than it saves
            return np.asarray(self.exact(images))
        outputs = np.array(self.rough(images), "float32")
        scores = self.task.log_probabilities(outputs)
        rows, best = np.arange(len(images)), np.argsort(-scores, axis=1)[:, :2]

        def leads(scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
            return -np.diff(np.take_along_axis(scores, best[rows], axis=1))[:, 0]

        rough, is_done = leads(scores, rows), np.zeros(len(images), bool)
        is_trial = self.seen + rows < _TRIAL_IMAGES
        while len(again := rows[~is_done & (is_trial | ~(rough > _SAFETY * self.error))]):
            filled = np.resize(again, max(len(again), _backend.SMALLEST_BATCH))
            outputs[again], is_done[again] = self.exact(images[filled])[: len(again)], True
            exact = leads(self.task.log_probabilities(outputs[again]), again)
            self.error = float(np.max(np.abs(exact - rough[again]), initial=self.error))
        self.seen, self.repeated = self.seen + len(images), self.repeated + int(is_done.sum())
        return outputs
