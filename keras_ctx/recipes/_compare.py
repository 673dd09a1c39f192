"""Did the block help? The plain model against each block, with paired seeds."""

import dataclasses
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
from keras_ctx.layers._runtime import SMALLEST_BATCH
from keras_ctx.recipes import _run
from keras_ctx.recipes._fit import fit
from keras_ctx.recipes._recipe import Recipe, get
from keras_ctx.recipes._report import Report, Result
from keras_ctx.surgery import BlockLike, template

_RECORD, _TABLE, _PLOT = "comparison.json", "comparison.md", "comparison.png"


def compare(
    model: str | Callable[..., keras.Model],
    dataset: Any,
    recipe: str | Recipe = "fast",
    output_dir: str | os.PathLike[str] | None = None,
    *,
    blocks: Sequence[BlockLike] | Mapping[str, BlockLike] = ("c3", "mscam", "se", "cbam"),
    seeds: int | Sequence[int] = 3,
    weights: str | None = None,
    **fit_options: Any,
) -> Report:
    """Train the plain model and one with each block, and report how they differ.

    For each seed, every variant starts from the same backbone weights and sees the same batches.

    Args:
        model: A name in `applications.CLASSIFIERS`, or a function that takes `input_shape`,
            `classes`, `weights` and `context` as those constructors do.
        dataset: The result of `data.load`, or a source for it.
        recipe: As in `fit`.
        output_dir: Receives one run's folder for each variant and seed, and the report. The same
            call resumes it, and may add blocks or seeds.
        blocks: Names or template layers, or a dict of them by label.
        seeds: A count, or the seeds themselves.
        weights: Passed to the constructor.
        **fit_options: Passed to `fit`.
    """
    if not callable(model):
        model = applications.CLASSIFIERS[_checks.choice("model", model, applications.CLASSIFIERS)]
    recipe, variants, seeds = get(recipe), _variants(blocks), _seeds(seeds)
    dataset = dataset if isinstance(dataset, data.Dataset) else data.load(dataset)
    height, width, channels = dataset.image_shape
    is_last = keras.config.image_data_format() == "channels_last"
    shape = dataset.image_shape if is_last else (channels, height, width)
    folder = None if output_dir is None else Path(output_dir).expanduser()
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        earlier = _run.recorded(folder, _RECORD, [_TABLE, _PLOT])
        if earlier and any(folder.glob(f"*/{_run.CHECKPOINT}")):
            _run.require_same(folder, {"weights": earlier["weights"]}, {"weights": weights})
        else:
            _run.record(folder, _RECORD, {"weights": weights})

    results: dict[str, Result] = {}
    for seed in seeds:
        for name, block in variants.items():
            keras.utils.set_random_seed(seed)
            network = model(
                input_shape=shape, classes=len(dataset.class_names), weights=weights, context=block
            )
            if fit_options.get("verbose", 1):
                print(f"{name}, seed {seed}", flush=True)
            run = folder and folder / f"{_slug(name)}-seed{seed}"
            history = fit(network, dataset, recipe, run, seed=seed, **fit_options).history
            if name not in results:
                cost = analysis.cost(network, shape)
                latency = _latency_ms(network, shape)
                results[name] = Result(name, [], [], cost.parameters, cost.multiply_adds, latency)
            results[name].top1.append(history["val_top1"][-1])
            results[name].top5.append(history["val_top5"][-1])

    report = Report(list(results.values()), seeds, len(dataset.validation))
    if folder:
        _run.record(folder, _RECORD, {"weights": weights, **dataclasses.asdict(report)})
        _files.write_text(folder / _TABLE, report.table())
        with _files.atomic(folder / _PLOT) as partial:
            report.plot().savefig(partial)
    return report


def _variants(blocks: Any) -> dict[str, BlockLike | None]:
    if isinstance(blocks, Mapping):
        labelled = [(str(label), block) for label, block in blocks.items()]
    else:
        listed = [blocks] if isinstance(blocks, str | keras.Layer) else blocks
        labelled = [(getattr(template(b), "key", type(b).__name__), b) for b in listed]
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


def _latency_ms(model: keras.Model, shape: tuple[int, ...]) -> float:
    images = np.full((SMALLEST_BATCH, *shape), 128, "float32")
    times = timeit.repeat(lambda: model.predict_on_batch(images), number=1, repeat=16)
    return 1000 * statistics.median(times[1:])  # the first call compiles
