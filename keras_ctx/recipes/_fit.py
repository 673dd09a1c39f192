"""Training by recipe, on `model.fit`, with checkpoints that survive a kill."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from keras_ctx import _checks
from keras_ctx.layers import Metadata
from keras_ctx.recipes import _hardware, _models, _run
from keras_ctx.recipes._devices import Devices
from keras_ctx.recipes._feeds import Feed, make_feed
from keras_ctx.recipes._phases import objective, phases
from keras_ctx.recipes._recipe import Recipe, get
from keras_ctx.recipes._training import Keeper, assign, train


def fit(
    model: keras.Model,
    dataset: Any,
    recipe: str | Recipe = "fast",
    output_dir: str | os.PathLike[str] | None = None,
    *,
    seed: int = 0,
    class_names: Sequence[str] | None = None,
    precision: str | None = None,
    distribution: Any = "auto",
    callbacks: Sequence[keras.callbacks.Callback] = (),
    verbose: int | str = "auto",
) -> keras.callbacks.History:
    """Train an image classifier, and return the history of the whole run.

    A copy is trained, in the precision and on the devices chosen for it. `model` receives the
    weights of its last good epoch, even if the run is interrupted, and is left compiled.

    Args:
        model: Takes images in 0-255, and gives one logit or probability for each class.
        dataset: The result of `data.load`, or a source for it. Or a `tf.data.Dataset` of
            (image, label), or a training and a validation one: these are not augmented further.
        recipe: A `Recipe`, or the name of one in `RECIPES`.
        output_dir: Receives a checkpoint after each epoch, and at the end `model.keras`,
            `history.json` and `curves.png`. The same call resumes the run. `None` saves nothing.
        seed: Fixes the order and the augmentation of the images.
        class_names: The names to save with the model, in place of the data set's.
        precision: A Keras dtype policy, in place of the fastest for the hardware.
        distribution: A `tf.distribute.MirroredStrategy`, a `keras.distribution.DataParallel`,
            `None` for one device, or `"auto"`: whichever is in force, or else every accelerator.
        callbacks: Passed to `model.fit`. Their own state is not checkpointed.
        verbose: Passed to `model.fit`.

    Raises:
        FloatingPointError: If the loss stops being finite. The last good checkpoint stays.
        ValueError: If `output_dir` holds a run with other settings or data.
        FileExistsError: If the run would overwrite a file that it did not write.
    """
    if not isinstance(model, keras.Model):
        _checks.reject("model", "a Keras model", model)
    recipe, seed = get(recipe), _checks.integer("seed", seed, least=0)
    _checks.choice("precision", precision, (None, *_hardware.PRECISIONS))
    devices = Devices(distribution, model)
    feed = make_feed(dataset, recipe, devices, seed, _models.is_channels_first(model))
    from_logits = not _models.is_probabilities(_models.checked_scores(model, feed))
    names = feed.class_names if class_names is None else list(class_names)
    if names is not None and len(names) != feed.classes:
        _checks.reject("class_names", f"{feed.classes} names", class_names)
    if not model.trainable_weights:
        raise ValueError(f"The model {model.name!r} is frozen: it has no trainable weights.")
    choices = _hardware.choose(model, feed.steps, devices.replicas, precision)
    folder = None if output_dir is None else Path(output_dir).expanduser()
    writable = folder if devices.process == 0 else None

    with _run.exclusive(writable) if writable else contextlib.nullcontext():
        checkpoint = _run.START
        if folder:
            settings = _settings(model, feed, recipe, seed, devices)
            choices, checkpoint = _open(folder, settings, choices, precision, writes=bool(writable))
        devices.require_same_epoch(checkpoint.epoch)
        keeper = Keeper(writable, checkpoint, model)
        try:
            if not checkpoint.finished:
                with devices.scope():
                    copy = _models.training_copy(model, choices.precision, devices)
                    train(copy, recipe, feed, choices, from_logits, keeper, callbacks, verbose)
        finally:
            checkpoint = keeper.checkpoint
            assign(model.variables, checkpoint.model)
        if writable:
            metadata = Metadata(names, recipe.validation_crop) if names else None
            _run.write_results(
                writable, _models.with_metadata(model, feed, metadata), checkpoint.history
            )

    model.compile(
        phases(recipe)[-1].optimizer(feed.steps),
        **objective(from_logits, feed.classes, recipe.label_smoothing),
    )
    history = keras.callbacks.History()
    history.set_model(model)
    history.history, history.epoch = checkpoint.history, list(range(checkpoint.epoch))
    return history


def _settings(
    model: keras.Model, feed: Feed, recipe: Recipe, seed: int, devices: Devices
) -> dict[str, Any]:
    """Return what a resumed run must have in common with the saved one."""
    return {
        "recipe": dataclasses.asdict(recipe),
        "seed": seed,
        "data": feed.describe(),
        "model": _models.describe(model),
        "backend": keras.backend.backend(),
        "devices": devices.replicas,
    }


def _open(
    folder: Path,
    settings: dict[str, Any],
    choices: _hardware.Choices,
    precision: str | None,
    writes: bool,
) -> tuple[_hardware.Choices, _run.Checkpoint]:
    """Claim a new run's folder, or return the choices and the checkpoint of the run in it."""
    record = _run.recorded(folder, _run.SETTINGS, [_run.CHECKPOINT, *_run.RESULTS])
    checkpoint = _run.read_checkpoint(folder)
    if record and checkpoint.epoch:
        asked = {"precision": precision or record["choices"]["precision"]}
        before = {**record["settings"], "precision": record["choices"]["precision"]}
        _run.require_same(folder, before, settings | asked)
        choices = _hardware.Choices(**record["choices"])
    if not checkpoint.finished:
        _run.refuse_existing(folder, _run.RESULTS)
    if writes and not checkpoint.epoch:  # with no epoch finished, there is nothing to differ from
        _run.record(
            folder, _run.SETTINGS, {"settings": settings, "choices": dataclasses.asdict(choices)}
        )
    return choices, checkpoint
