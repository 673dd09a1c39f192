"""What to train, where the arguments do not say. No choice depends on the hardware."""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_ctx import _checks, applications, data, layers, recipes, tasks

_DENSE: dict[type, Callable[..., keras.Model]] = {
    tasks.Segmentation: applications.DeepLabV2,
    tasks.Detection: applications.FasterRCNN,
}
_BACKBONES = ("resnet18", "resnet34", "resnet50", "resnet101")
_HAVE_IMAGENET_WEIGHTS = (*_BACKBONES, "mobilenet", "xception")
# A small network learns from scratch on this many images of this side, and a pretrained one needs
# that side at least.
_ENOUGH_IMAGES, _SMALL_SIDE = 10_000, 64
# Sized so that a first run on the packaged sample ends within two minutes on two cores.
_SAMPLE_RECIPE = {"epochs": 2, "batch_size": 32}


@dataclasses.dataclass(frozen=True)
class Plan:
    """`network` takes `input_shape`, `classes`, `weights` and `context`."""

    dataset: data.Dataset
    network: Callable[..., keras.Model]
    weights: str | None
    recipe: recipes.Recipe
    context: str
    """The block that suits it."""


def plan(options: argparse.Namespace) -> Plan:
    """Read the data, choose, and print the choices."""
    known: dict[str, Any] = {
        "model": applications.CLASSIFIERS,
        "recipe": recipes.RECIPES,
        "context": ["none", *layers.BLOCKS],
    }
    for key, names in known.items():
        if getattr(options, key, None) is not None:
            _checks.choice(f"--{key}", getattr(options, key), names)
    for block in getattr(options, "blocks", ()):
        _checks.choice("--blocks", block, layers.BLOCKS)
    print(f"Reading {options.data}", flush=True)
    reading = options.image_size, options.task, options.bit_depth
    dataset = data.load(options.data, *reading, skip_unreadable=options.skip_unreadable)
    task, (height, width, channels) = dataset.task, dataset.image_shape
    dense, is_small = _DENSE.get(type(task)), max(height, width) <= _SMALL_SIDE

    is_rich = is_small and len(dataset.train) >= _ENOUGH_IMAGES and not dense
    fine_tunes = recipes.get(options.recipe).fine_tunes if options.recipe else not is_rich
    if options.weights:
        weights = None if options.weights == "none" else options.weights
    else:
        may = channels == 3 and options.model in (None, *_HAVE_IMAGENET_WEIGHTS)
        weights = "imagenet" if fine_tunes and (may or options.recipe == "finetune") else None
    suits_cifar = not dense and (weights == "cifar100" or (is_small and weights != "imagenet"))
    model = options.model or ("resnet20" if suits_cifar else "resnet18")
    if weights == "imagenet" and is_small and not (options.image_size or dense):
        height, width = (round(n * _SMALL_SIDE / max(height, width)) for n in (height, width))
        dataset = dataclasses.replace(dataset, image_shape=(height, width, channels))

    network: Any = functools.partial(
        applications.CLASSIFIERS[model], classifier_activation=task.activation
    )
    if dense:
        depth = int(_checks.choice("--model", model, _BACKBONES).removeprefix("resnet"))
        network, model = functools.partial(dense, depth=depth), f"{dense.__name__} on {model}"
    name = options.recipe or task.recipe(is_pretrained=weights is not None)
    given = {key: getattr(options, key) for key in ("epochs", "batch_size", "learning_rate")}
    changes = _SAMPLE_RECIPE if (options.data, name) == ("sample", "fast") else {}
    recipe = recipes.get(name, **changes | {k: v for k, v in given.items() if v is not None})

    counts = (
        f"{len(dataset.train):,} images to train on and {len(dataset.validation):,} to validate"
    )
    print(f"Data: {task.name}, {len(dataset.class_names):,} classes, {counts}")
    print(f"Model: {model} at {height}x{width}, from {weights or 'random'} weights")
    print(f"Recipe: {name}, {recipe.epochs} epochs at batch {recipe.batch_size}", flush=True)
    return Plan(dataset, network, weights, recipe, "c3" if dense or weights else "mscam_wide")
