"""Did the block help? The plain model against each block, with paired seeds."""

import copy
import dataclasses
import inspect
import os
import re
import statistics
import timeit
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ctx import _checks, _files, analysis, applications, data
from keras_ctx._backend import SMALLEST_BATCH
from keras_ctx.data.loading import as_dataset
from keras_ctx.layers import Block
from keras_ctx.recipes import _run
from keras_ctx.recipes._evaluate import evaluate
from keras_ctx.recipes._fit import fit
from keras_ctx.recipes._inputs import Inputs
from keras_ctx.recipes._recipe import Recipe, get
from keras_ctx.recipes._report import Report, Result
from keras_ctx.surgery import graph, insert_blocks, origins, subclasses
from keras_ctx.surgery.copying import copy_model
from keras_ctx.surgery.insertion import BlockLike, Sites, template

_RECORD, _TABLE, _PLOT = "comparison.json", "comparison.md", "comparison.png"


def compare(
    model: str | Callable[..., keras.Model] | keras.Model,
    dataset: Any,
    recipe: str | Recipe | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    *,
    blocks: Sequence[BlockLike] | Mapping[str, BlockLike] = ("c3", "mscam", "se", "cbam"),
    after: Sites | None = None,
    seeds: int | Sequence[int] = 3,
    weights: str | os.PathLike[str] | None = "auto",
    **fit_options: Any,
) -> Report:
    """Train the plain model and one with each block, and report how they differ.

    For each seed, every variant starts from the same backbone weights and sees the same batches.
    Each figure is that of `evaluate` on the validation split, for the model that the run saved.

    Args:
        model: A model, which is copied and left as it is. Or a name in `applications.CLASSIFIERS`,
            or a function that takes `input_shape`, `classes`, `weights` and `context` as they do.
        dataset: The result of `data.load`, or a source for it.
        recipe: As in `fit`.
        output_dir: Receives one run's folder for each variant and seed, and the report. The same
            call resumes it, and may add blocks or seeds.
        blocks: Names or template layers, or a dict of them by label.
        after: The sites of every block, as in `insert_blocks`. The default is each block's own.
        seeds: A count, or the seeds themselves.
        weights: Passed to the constructor. The default is `"imagenet"` for a recipe that
            fine-tunes, and `None` otherwise.
        **fit_options: Passed to `fit`.

    Example:

    >>> model, recipe = applications.CifarResNet(8, classes=2), recipes.get("fast", epochs=1)
    >>> report = recipes.compare(model, "photos", recipe, blocks=["se"], seeds=1, verbose=0)
    >>> report.verdict("se")
    'one seed: cannot be told from noise'
    """
    recipe, variants, seeds = recipe and get(recipe), _variants(blocks), _seeds(seeds)
    dataset = as_dataset(
        dataset, fit_options.pop("task", None), fit_options.pop("class_names", None)
    )
    if isinstance(model, keras.Model):
        _checks.choice("weights", weights, ["auto"])
    elif weights == "auto":
        fine_tunes = isinstance(recipe, Recipe) and recipe.fine_tunes
        weights = "imagenet" if fine_tunes else None
    source = None if weights is None else os.fspath(weights)
    build = _builder(model, dataset, source, after)
    folder = None if output_dir is None else Path(output_dir).expanduser()
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        earlier = _run.recorded(folder, _RECORD, [_TABLE, _PLOT])
        if earlier and any(folder.glob(f"*/{_run.CHECKPOINT}")):
            _run.require_same(folder, {"weights": earlier["weights"]}, {"weights": source})
        else:
            _run.record(folder, _RECORD, {"weights": source})

    results: dict[str, Result] = {}
    callbacks = fit_options.pop("callbacks", ())
    without_test = dataclasses.replace(dataset, test=None)
    for seed in seeds:
        networks = {}
        for name, block in variants.items():  # a block that does not fit fails before any training
            keras.utils.set_random_seed(seed)
            networks[name] = build(block)
        start, own_blocks = _start(networks["plain"], source), _sites(networks["plain"])
        for name in variants:
            network, run = networks.pop(name), folder and folder / f"{_slug(name)}-seed{seed}"
            if fit_options.get("verbose", 1):
                print(f"{name}, seed {seed}", flush=True)
            # A callback that tracks a best value would carry it from one run into the next.
            fresh = [copy.copy(c) if hasattr(c, "best") else c for c in callbacks]
            fit(network, dataset, recipe, run, seed=seed, callbacks=fresh, **fit_options)
            if name not in results:
                sites = [s for block, s in _sites(network).items() if block not in own_blocks]
                results[name] = Result(name, {}, *_costs(network, dataset), sites)
            for key, value in evaluate(network, without_test).metrics.items():
                results[name].metrics.setdefault(key, []).append(value)

    report = Report(
        list(results.values()), seeds, len(dataset.validation), dataset.task.titles, start
    )
    if folder:
        content = dataclasses.asdict(report)
        content["results"] = [entry | entry.pop("metrics") for entry in content["results"]]
        _run.record(folder, _RECORD, {"weights": source, **content})
        _files.write_text(folder / _TABLE, report.table())
        with _files.atomic(folder / _PLOT) as partial:
            report.plot().savefig(partial)
    return report


def _builder(
    model: Any, dataset: data.Dataset, weights: str | None, after: Sites | None
) -> Callable[[BlockLike | None], keras.Model]:
    """Return a function from a block, or None, to a new network with it."""
    if isinstance(model, keras.Model):
        return lambda block: (
            copy_model(model) if block is None else insert_blocks(model, block, after)
        )
    if not callable(model):
        model = applications.CLASSIFIERS[_checks.choice("model", model, applications.CLASSIFIERS)]
    height, width, channels = dataset.image_shape
    is_last = keras.config.image_data_format() == "channels_last"
    shape = dataset.image_shape if is_last else (channels, height, width)
    options = {"input_shape": shape, "classes": len(dataset.class_names), "weights": weights}
    if dataset.task.activation != "softmax" and _takes(model, "classifier_activation"):
        options["classifier_activation"] = dataset.task.activation

    def build(block: BlockLike | None) -> keras.Model:
        # With a block, the CIFAR-100 weights would be those of another backbone.
        if block is None or (after is None and weights != "cifar100"):
            return model(**options, context=block)
        return insert_blocks(model(**options, context=None), block, after)

    return build


def _takes(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _start(model: keras.Model, source: str | None) -> str:
    if not origins.is_pretrained(model):
        return "random"
    return f"those of the model {model.name}, trained" if source in (None, "auto") else str(source)


def _sites(model: keras.Model) -> dict[str, str]:
    """Return the name of the layer before each block, by the block's path."""
    calls = graph.trace(model).calls if graph.has_graph(model) else []
    return {c.path: c.parents[0].operation.name for c in calls if isinstance(c.operation, Block)}


def _costs(model: keras.Model, dataset: data.Dataset) -> tuple[int, int, float]:
    model = subclasses.with_preprocessor(model)
    images = Inputs.of(model)(np.full((SMALLEST_BATCH, *dataset.image_shape), 128, "float32"))
    cost = analysis.cost(model, images.shape[1:])
    times = timeit.repeat(lambda: model.predict_on_batch(images), number=1, repeat=16)
    latency_ms = 1000 * statistics.median(times[1:])  # the first call compiles
    return cost.parameters, cost.multiply_adds, latency_ms


def _variants(blocks: Any) -> dict[str, BlockLike | None]:
    if isinstance(blocks, Mapping):
        labelled = [(str(label), block) for label, block in blocks.items()]
    else:
        listed = [blocks] if isinstance(blocks, str | keras.Layer) else blocks
        labelled = [(template(b).key, b) for b in listed]
    for _, block in labelled:
        template(block)
    slugs = {"plain", *(_slug(label) for label, _ in labelled)}
    if not labelled or len(slugs) <= len(labelled):
        expected = (
            "one or more blocks whose labels differ from each other and from 'plain'; use a dict"
        )
        _checks.reject("blocks", expected, blocks)
    return {"plain": None, **dict(labelled)}


def _seeds(seeds: Any) -> list[int]:
    if not isinstance(seeds, Sequence):
        return list(range(_checks.integer("seeds", seeds)))
    if not seeds or len(set(seeds)) < len(seeds):
        _checks.reject("seeds", "a count, or different seeds", seeds)
    return [_checks.integer("seeds", seed, least=0) for seed in seeds]


def _slug(label: str) -> str:
    return re.sub(r"\W+", "_", label.lower())
