"""Claiming a folder for a new run, or checking that the run in it is this one."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ctx import data
from keras_ctx.recipes import _format1, _run
from keras_ctx.recipes._feeds import Feed
from keras_ctx.recipes._recipe import Recipe


@dataclasses.dataclass(frozen=True)
class Earlier:
    """What a folder holds. A run with no finished epoch counts as none."""

    checkpoint: _run.Checkpoint = _run.START
    record: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def in_folder(cls, folder: Path | None) -> "Earlier":
        if folder is None:
            return cls()
        record = _run.recorded(folder, _run.SETTINGS, [_run.CHECKPOINT, *_run.RESULTS])
        checkpoint = _run.read_checkpoint(folder)
        if not checkpoint.finished:
            _run.refuse_existing(folder, _run.RESULTS)
        return cls(checkpoint, record) if record and checkpoint.epoch else cls()

    @property
    def is_format_1(self) -> bool:
        return self.record.get("keras_ctx_format") == 1

    def recipe(self) -> Recipe:
        fields = self.record["settings"]["recipe"]
        drops = None if fields["drops"] is None else tuple(fields["drops"])
        augmentation = data.Augmentation(**fields["augmentation"])
        return Recipe(**fields | {"augmentation": augmentation, "drops": drops})

    def require_same(
        self, folder: Path, settings: dict[str, Any], model: keras.Model, feed: Feed
    ) -> None:
        before = self.record["settings"]
        if self.is_format_1:
            before = _format1.settings(before, model, self.checkpoint.model)
        now = dict(settings)
        if self._holds_weights_of(model):  # an interrupted call left them, or the run's file did
            del now["trained_weights"]
        elif self.is_format_1 and now["trained_weights"]:
            warnings.warn(
                f"The run in {folder} is too old to have recorded its starting weights. Its "
                "checkpoint replaces this model's trained weights, unchecked.",
                stacklevel=1,
            )
        checksums = [side["data"].get("checksum") for side in (before, now)]
        if checksums[0] not in (None, checksums[1]) and feed.is_random():
            now["data"] = {k: v for k, v in now["data"].items() if k != "checksum"}
            warnings.warn(
                "The tf.data.Dataset gives other images on each pass, so only its shape and labels "
                f"are checked against the run in {folder}.",
                stacklevel=1,
            )
        _run.require_same(folder, before, now)

    def _holds_weights_of(self, model: keras.Model) -> bool:
        saved, weights = self.checkpoint.model, set(map(id, model.weights))
        return len(saved) == len(model.variables) and all(
            np.array_equal(keras.ops.convert_to_numpy(variable), array)
            for variable, array in zip(model.variables, saved, strict=True)
            if id(variable) in weights
        )
