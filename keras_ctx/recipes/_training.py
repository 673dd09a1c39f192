"""The calls of `model.fit`, and the callback that checkpoints them."""

import math
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ctx import _backend
from keras_ctx.recipes import _format1, _run, _statistics
from keras_ctx.recipes._callbacks import OneRun
from keras_ctx.recipes._feeds import Feed
from keras_ctx.recipes._hardware import Choices
from keras_ctx.recipes._optimizers import LossScale
from keras_ctx.recipes._phases import phases
from keras_ctx.recipes._recipe import Recipe
from keras_ctx.recipes._run import Checkpoint

_MOST_QUEUED, _PATIENCE = 3, 10  # calls whose batches wait on the device, and seconds


def train(
    model: keras.Model,
    recipe: Recipe,
    feed: Feed,
    choices: Choices,
    objective: Callable[[], dict[str, Any]],
    keeper: "Keeper",
    callbacks: Sequence[keras.callbacks.Callback],
    verbose: int | str,
) -> None:
    """Run what is left of the recipe after the keeper's checkpoint."""
    assign(model.variables, keeper.checkpoint.model)
    trainer = feed.task.trainer(model)
    relay = OneRun(callbacks, recipe.epochs, resumes=keeper.checkpoint.epoch > 0)
    measured = (
        _statistics.batches_to_measure(feed) if _statistics.lagging(model, feed.steps) else None
    )
    for phase in phases(recipe):
        start = keeper.checkpoint.epoch
        if start >= phase.end:
            continue
        relay.is_last_phase = phase.end == recipe.epochs
        with phase.freezing(model):
            optimizer = own = phase.optimizer(feed.steps, model)
            if choices.precision == "mixed_float16":
                optimizer = LossScale(own)
            trainer.compile(
                optimizer,
                jit_compile=choices.jit_compile,
                steps_per_execution=choices.steps_per_execution,
                **objective(),
            )
            optimizer.build(trainer.trainable_variables)
            if start > phase.start:
                # A loss scale's variables come first. Other hardware may have had one, or none.
                saved = keeper.checkpoint.optimizer
                kept = optimizer if len(saved) == len(optimizer.variables) else own
                assign(kept.variables, saved[-len(kept.variables) :])
            norms = _statistics.lagging(model, feed.steps)
            first = (
                [_statistics.Refresher(model, norms, measured, choices.jit_compile)]
                if norms
                else []
            )
            trainer.fit(
                feed.training(start * feed.steps),
                validation_data=feed.validation(),
                initial_epoch=start,
                epochs=phase.end,
                steps_per_epoch=feed.steps,
                shuffle=False,
                callbacks=[*first, relay, keeper],
                verbose=verbose,
            )
        keeper.raise_if_diverged()
    relay.finish()
    keeper.finish(model)


def assign(variables: Sequence[keras.Variable], arrays: Sequence[np.ndarray]) -> None:
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(_format1.widened(array, variable).astype(variable.dtype))


class Keeper(keras.callbacks.Callback):
    """Keeps the state after each good epoch, in memory and in `folder`, and stops a bad one."""

    def __init__(self, folder: Path | None, checkpoint: Checkpoint, model: keras.Model) -> None:
        super().__init__()
        self.folder = folder
        self.checkpoint = checkpoint._replace(model=checkpoint.model or _arrays(model.variables))
        self.diverged = False
        # Keras then reads the loss on another thread, so that no step waits for the one before.
        self.async_safe = _backend.on_accelerator()
        self._queue = threading.Semaphore(_MOST_QUEUED)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._queue.acquire(timeout=_PATIENCE)  # a step that raises never ends

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._queue.release()
        if not math.isfinite(logs["loss"]):
            self.diverged = self._model.stop_training = True  # `self.model` would copy JAX's state

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        model = self.model
        state = [_arrays(model.variables), _arrays(model.optimizer.variables)]
        if self.diverged or not all(np.isfinite(array).all() for array in state[0]):
            self.diverged = model.stop_training = True
            return
        before = self.checkpoint.history
        history = {name: [*before.get(name, ()), float(value)] for name, value in logs.items()}
        self._keep(Checkpoint(epoch + 1, False, before | history, *state))

    def finish(self, model: keras.Model) -> None:
        """Mark the run as over. A callback may have ended it early, or restored other weights."""
        self._keep(
            self.checkpoint._replace(finished=True, model=_arrays(model.variables), optimizer=[])
        )

    def raise_if_diverged(self) -> None:
        if self.diverged:
            epoch = self.checkpoint.epoch
            kept = (
                f" The checkpoint of epoch {epoch} stays in {self.folder}."
                if self.folder and epoch
                else ""
            )
            raise FloatingPointError(
                f"The loss or the weights stopped being finite in epoch {epoch + 1}.{kept} Check "
                "the images for NaN, or start a new run with a lower learning rate."
            )

    def _keep(self, checkpoint: Checkpoint) -> None:
        if self.folder:
            _run.write_checkpoint(self.folder, checkpoint)
        self.checkpoint = checkpoint


def _arrays(variables: Sequence[keras.Variable]) -> list[np.ndarray]:
    return [np.array(keras.ops.convert_to_numpy(variable)) for variable in variables]
