"""The calls of `model.fit`, and the callback that checkpoints them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ctx.recipes import _run
from keras_ctx.recipes._feeds import Feed
from keras_ctx.recipes._hardware import Choices
from keras_ctx.recipes._phases import objective, phases
from keras_ctx.recipes._recipe import Recipe
from keras_ctx.recipes._run import Checkpoint


def train(
    model: keras.Model,
    recipe: Recipe,
    feed: Feed,
    choices: Choices,
    from_logits: bool,
    keeper: "Keeper",
    callbacks: Sequence[keras.callbacks.Callback],
    verbose: int | str,
) -> None:
    """Run what is left of the recipe after the keeper's checkpoint."""
    assign(model.variables, keeper.checkpoint.model)
    for phase in phases(recipe):
        start = keeper.checkpoint.epoch
        if start >= phase.end:
            continue
        with phase.freezing(model):
            optimizer = phase.optimizer(feed.steps)
            if choices.precision == "mixed_float16":
                optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
            model.compile(
                optimizer,
                jit_compile=choices.jit_compile,
                steps_per_execution=choices.steps_per_execution,
                **objective(from_logits, feed.classes, recipe.label_smoothing),
            )
            optimizer.build(model.trainable_variables)
            if start > phase.start:
                assign(optimizer.variables, keeper.checkpoint.optimizer)
            model.fit(
                feed.training(start * feed.steps),
                validation_data=feed.validation(),
                initial_epoch=start,
                epochs=phase.end,
                steps_per_epoch=feed.steps,
                shuffle=False,
                callbacks=[*callbacks, keeper],
                verbose=verbose,
            )
        keeper.raise_if_diverged()
        if model.stop_training:
            break
    keeper.finish(model)


def assign(variables: Sequence[keras.Variable], arrays: Sequence[np.ndarray]) -> None:
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array)


class Keeper(keras.callbacks.Callback):
    """Keeps the state after each good epoch, in memory and in `folder`, and stops a bad one."""

    def __init__(self, folder: Path | None, checkpoint: Checkpoint, model: keras.Model) -> None:
        super().__init__()
        self.folder = folder
        self.checkpoint = checkpoint._replace(model=checkpoint.model or _arrays(model.variables))
        self.diverged = False

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not math.isfinite(logs["loss"]):
            self.diverged = self.model.stop_training = True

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
