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
from keras_ctx.recipes._hardware import Choices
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

    def recipe(self) -> Recipe | None:
        if not self.record:
            return None
        fields = self.record["settings"]["recipe"]
        drops = None if fields["drops"] is None else tuple(fields["drops"])
        augmentation = data.Augmentation(**fields["augmentation"])
        return Recipe(**fields | {"augmentation": augmentation, "drops": drops})

    def as_it_was(self, recipe: Recipe, source: Any) -> tuple[Recipe, Any]:
        """Return the recipe and the data as the release that began the run understood them."""
        if not self.is_format_1:
            return recipe, source
        return _format1.recipe(recipe, self.record["settings"]), _format1.dataset(source)

    def announcement(self, folder: Path, recipe: Recipe, choices: Choices) -> str:
        if self.checkpoint.finished:
            return (
                f"The run in {folder} is finished. Its weights are loaded, and nothing is trained."
            )
        return (
            f"Resuming the run in {folder} after epoch {self.checkpoint.epoch} of {recipe.epochs}, "
            f"in {choices.precision}."
        )

    def claim(self, folder: Path, settings: dict[str, Any], choices: Choices, devices: int) -> None:
        """Record the hardware of a run that will train, and its settings if it is new."""
        if not self.checkpoint.finished:
            hardware = {"backend": keras.backend.backend(), "devices": devices}
            first = self.record or {"settings": settings}
            _run.record(
                folder, _run.SETTINGS, first | {"choices": dataclasses.asdict(choices) | hardware}
            )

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
