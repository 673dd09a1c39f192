"""Training by recipe, on `model.fit`, with checkpoints that survive a kill."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ctx import _backend, _checks, data, tasks
from keras_ctx.data import pipelines
from keras_ctx.data.dataset import ClassNames
from keras_ctx.data.loading import as_dataset
from keras_ctx.recipes import _callbacks, _hardware, _identity, _inputs, _run
from keras_ctx.recipes._devices import Devices
from keras_ctx.recipes._feeds import Feed, make_feed
from keras_ctx.recipes._phases import phases
from keras_ctx.recipes._recipe import Recipe, get
from keras_ctx.recipes._resuming import Earlier
from keras_ctx.recipes._training import Keeper, assign, train
from keras_ctx.recipes._training_copy import training_copy
from keras_ctx.surgery import graph, origins, subclasses
from keras_ctx.surgery.card import Card


def fit(
    model: keras.Model,
    dataset: Any,
    recipe: str | Recipe | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    *,
    seed: int = 0,
    class_weight: Mapping[Any, float] | str | None = None,
    class_names: ClassNames = None,
    task: str | None = None,
    outputs: str | None = None,
    input_range: tuple[Any, Any] | None = None,
    precision: str | None = None,
    distribution: Any = "auto",
    callbacks: Sequence[keras.callbacks.Callback] = (),
    verbose: int | str = "auto",
) -> keras.callbacks.History:
    """Train a model on the data's task, and return the history of the whole run.

    A copy is trained, in the precision and on the devices chosen for it. `model` receives the
    weights of its last good epoch, even if the run is interrupted. It is left compiled, and it
    and any file saved from it carry the task, the class names and how images are read.

    Args:
        model: Takes a batch of images, and gives what the task needs.
        dataset: The result of `data.load`, or a source for it. Or a `tf.data.Dataset` of
            (image, label), or a training and a validation one: these are not augmented further.
        recipe: A `Recipe`, or the name of one in `RECIPES`. The default is that of the run in
            `output_dir`, or else the task's, which depends on whether the model is pretrained.
        output_dir: Receives a checkpoint after each epoch, and at the end `model.keras`,
            `history.json` and `curves.png`. The same call resumes the run. `None` saves nothing.
        seed: Fixes the order and the augmentation of the images.
        class_weight: A dict by class name or number, or `"balanced"`. It weighs the loss.
        class_names: As in `data.load`.
        task: As in `data.load`.
        outputs: `"logits"`, `"softmax"` or `"sigmoid"`, if the model's graph cannot say.
        input_range: The values of black and white that the model takes, if not 0 and 255.
        precision: A Keras dtype policy, in place of the fastest for the hardware.
        distribution: A `tf.distribute.MirroredStrategy`, a `keras.distribution.DataParallel`,
            `None` for one device, or `"auto"`: whichever is in force, or else every accelerator.
        callbacks: They see one run, across its phases. Their own state is not checkpointed.
        verbose: Passed to `model.fit`. At 0 nothing is printed.

    Raises:
        FloatingPointError: If the loss stops being finite. The last good checkpoint stays.
        ValueError: If `output_dir` holds a run with other settings, data or trained weights.
        FileExistsError: If the run would overwrite a file that it did not write.

    Example:

    >>> dataset = data.load("photos", image_size=32)
    >>> model = applications.CifarResNet(8, classes=len(dataset.class_names), context="c3")
    >>> history = recipes.fit(model, dataset, recipes.get("fast", epochs=1), verbose=0)
    >>> applications.class_names(model)
    ['cat', 'dog']
    """
    if not isinstance(model, keras.Model):
        _checks.reject("model", "a Keras model", model)
    asked, seed = recipe and get(recipe), _checks.integer("seed", seed, least=0)
    _checks.choice("precision", precision, (None, *_hardware.PRECISIONS))
    network = subclasses.with_preprocessor(model)
    devices = Devices(distribution, network)
    folder = None if output_dir is None else Path(output_dir).expanduser()
    writable = folder if devices.process == 0 else None
    say = functools.partial(_say, bool(verbose) and devices.process == 0)
    source = _read(dataset, network, task, class_names, input_range, say)

    with _run.exclusive(writable) if writable else contextlib.nullcontext():
        earlier = Earlier.in_folder(folder)
        recipe = asked or earlier.recipe() or _suited(network, source.task, say)
        recipe, source = earlier.as_it_was(recipe, source)
        feed = make_feed(source, recipe, devices, seed, _inputs.Inputs.of(network, input_range))
        done = _task_as_done_by(network, feed, outputs)
        weights = done.class_weights(class_weight, feed.labels, recipe.balance)
        objective = functools.partial(done.objective, recipe.label_smoothing, weights)
        _callbacks.check(callbacks, _logged(objective(), feed), folder)
        card = dataclasses.replace(feed.card, outputs=done.outputs)
        choices = _hardware.choose(network, feed.steps, devices.replicas, precision)
        if folder:
            settings = _identity.of_run(network, feed, card, recipe, seed, weights)
            if earlier.record:
                earlier.require_same(folder, settings, network, feed)
                say(earlier.announcement(folder, recipe, choices))
            if writable:
                earlier.claim(folder, settings, choices, devices.replicas)
        devices.require_same_epoch(earlier.checkpoint.epoch)

        keeper = Keeper(writable, earlier.checkpoint, network)
        try:
            if not keeper.checkpoint.finished:
                with devices.scope():
                    copy = training_copy(network, choices.precision, devices, savable=bool(folder))
                    if copy is not network:  # a callback may save it
                        card.give(copy)
                    train(copy, recipe, feed, choices, objective, keeper, callbacks, verbose)
        finally:
            checkpoint = keeper.checkpoint
            assign(network.variables, checkpoint.model)
            if checkpoint.epoch:
                card.give(model)
                if done.trainer(model) is model:
                    model.compile(phases(recipe)[-1].optimizer(feed.steps, model), **objective())
        if writable:
            _run.write_results(writable, _to_save(network, feed, card), checkpoint.history)

    history = keras.callbacks.History()
    history.set_model(model)
    history.history, history.epoch = checkpoint.history, list(range(checkpoint.epoch))
    return history


def _say(is_verbose: bool, text: str) -> None:
    if is_verbose:
        print(text, flush=True)


def _read(
    dataset: Any,
    model: keras.Model,
    task: str | None,
    class_names: ClassNames,
    input_range: Any,
    say: Callable[[str], None],
) -> data.Dataset | pipelines.Pipelines:
    taken = _inputs.known_range(model, input_range)
    if pipelines.is_pipeline(dataset):
        return pipelines.read_pipelines(dataset, task, class_names, taken)
    if taken is None and origins.is_pretrained(model):
        say(
            "The model is trained, and its graph shows no scaling. It gets pixels in 0-255: pass "
            "`input_range` if it was trained on others."
        )
    return as_dataset(dataset, task, class_names)


def _suited(model: keras.Model, task: tasks.Task, say: Callable[[str], None]) -> Recipe:
    is_pretrained = origins.is_pretrained(model)
    name = task.recipe(is_pretrained)
    say(f"Recipe {name!r}: {task.name}, from {'trained' if is_pretrained else 'random'} weights.")
    return get(name) if graph.has_graph(model) else get(name, head_epochs=0)  # no head can be found


def _task_as_done_by(model: keras.Model, feed: Feed, outputs: str | None) -> tasks.Task:
    shapes = _inputs.output_shapes(model, feed.sample)
    task = feed.task.for_model(model, feed.sample, shapes, outputs)
    if not model.trainable_weights:
        raise ValueError(f"The model {model.name!r} is frozen: it has no trainable weights.")
    if not all(np.isfinite(y).all() for y in _backend.predict_once(model, feed.sample)):
        raise FloatingPointError("The model's output is not finite, before any training.")
    return task


def _logged(objective: dict[str, Any], feed: Feed) -> list[str]:
    names = ["loss", *(metric.name for metric in objective.get("weighted_metrics", ()))]
    return names + [f"val_{name}" for name in names if feed.validation_steps]


def _to_save(model: keras.Model, feed: Feed, card: Card) -> keras.Model:
    """Return an uncompiled model of the same layers, so that its file needs no optimizer."""
    if graph.has_graph(model):
        plain = keras.Model(graph.inputs_of(model), graph.outputs_of(model), name=model.name)
    else:
        inputs = keras.Input(feed.sample.shape[1:])
        plain = keras.Model(inputs, model(inputs), name=model.name)
    card.give(plain)
    return plain
