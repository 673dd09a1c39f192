"""A user's callbacks: refusing those that cannot work, and showing the rest one run."""

import importlib.util
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import keras
from keras import callbacks as stock

from keras_ctx import _checks
from keras_ctx.recipes import _run

_OWN_SCHEDULE = "the recipe sets the rate. Change its `learning_rate`, `drops` or `warmup`"
_UNWORKABLE = {
    stock.ReduceLROnPlateau: _OWN_SCHEDULE,
    stock.LearningRateScheduler: _OWN_SCHEDULE,
    stock.BackupAndRestore: "`fit` resumes by itself. Pass `output_dir`",
    stock.SwapEMAWeights: "no recipe keeps a moving average of the weights",
}


def check(
    callbacks: Sequence[stock.Callback], logged: Collection[str], folder: Path | None
) -> None:
    """Raise for a callback that would fail midway, or do nothing. `logged` names the metrics."""
    may_log_more = False
    for callback in callbacks:
        if not isinstance(callback, stock.Callback):
            _checks.reject("callbacks", "a list of Keras callbacks", callback)
        reason = next(
            (why for kind, why in _UNWORKABLE.items() if isinstance(callback, kind)), None
        )
        monitors = isinstance(callback, stock.EarlyStopping) or getattr(
            callback, "save_best_only", False
        )
        if monitors and not may_log_more and callback.monitor not in logged:
            reason = f"it monitors {callback.monitor!r}, and this run logs {', '.join(logged)}"
        if isinstance(callback, stock.TensorBoard) and not importlib.util.find_spec("tensorboard"):
            reason = "it needs `pip install tensorboard`"
        target = getattr(callback, "filepath", None) or getattr(callback, "filename", None)
        if (
            folder
            and target
            and Path(target).resolve() in [(folder / n).resolve() for n in _run.FILES]
        ):
            reason = f"the run writes {target} itself. Give the callback another file"
        if reason:
            raise ValueError(f"The callback {type(callback).__name__} cannot work here: {reason}.")
        is_stock = type(callback).__module__.startswith("keras.")
        may_log_more |= not is_stock or isinstance(callback, stock.LambdaCallback)


class OneRun(stock.CallbackList):
    """Passes the events of several calls of `model.fit` on as those of one.

    Attributes:
        is_last_phase: Until it is set, a request to stop is put off.
    """

    def __init__(self, callbacks: Sequence[stock.Callback], epochs: int, resumes: bool) -> None:
        self.epochs, self.is_last_phase, self._has_begun = epochs, False, False
        self._logs: Any = None
        super().__init__(list(callbacks))
        self.async_safe = not callbacks
        for callback in callbacks:
            if resumes and isinstance(callback, stock.CSVLogger):
                callback.append = True  # or it would erase the epochs before

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params and params | {"epochs": self.epochs})

    def on_train_begin(self, logs: Any = None) -> None:
        if not self._has_begun:
            self._has_begun = True
            super().on_train_begin(logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_end(batch, logs)
        self._put_off_stopping()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for callback in self.callbacks:  # each sees what those before it logged, and so does `fit`
            callback.on_epoch_end(epoch, logs)
        self._put_off_stopping()

    def on_train_end(self, logs: Any = None) -> None:
        self._logs = logs

    def finish(self) -> None:
        if self._has_begun:
            super().on_train_end(self._logs)

    def _put_off_stopping(self) -> None:
        model: keras.Model = self._model
        if model.stop_training and not self.is_last_phase:
            model.stop_training = False
            warnings.warn(
                "A callback asked to stop while only the head was training. The run goes on, so "
                "that the body trains too, and can stop from then on.",
                stacklevel=1,
            )
