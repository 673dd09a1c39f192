"""One function for each command."""

import argparse
import sys
from pathlib import Path
from typing import Any

import keras
from PIL import Image

import keras_ctx.export
from keras_ctx import _checks, _display, _files, recipes
from keras_ctx.cli import _results
from keras_ctx.cli._plan import plan
from keras_ctx.recipes.inference import Runner, listed

_MOST_PRINTED = 10


def train(options: argparse.Namespace) -> None:
    chosen = plan(options)
    dataset, context = chosen.dataset, options.context or chosen.context
    print(f"Block: {context}", flush=True)
    keras.utils.set_random_seed(options.seed)
    height, width, channels = dataset.image_shape
    is_last = keras.config.image_data_format() == "channels_last"
    model = chosen.network(
        input_shape=dataset.image_shape if is_last else (channels, height, width),
        classes=len(dataset.class_names),
        weights=chosen.weights,
        context=None if context == "none" else context,
    )
    fitting = _fitting(options)
    recipes.fit(model, dataset, chosen.recipe, options.output, seed=options.seed, **fitting)
    print(f"Saved model.keras and curves.png in {options.output}", flush=True)
    print(f"\n{recipes.evaluate(model, dataset)}", end="")


def compare(options: argparse.Namespace) -> None:
    chosen = plan(options)
    report = recipes.compare(
        chosen.network,
        chosen.dataset,
        chosen.recipe,
        options.output,
        blocks=options.blocks,
        seeds=options.seeds,
        weights=chosen.weights,
        **_fitting(options),
    )
    print(f"\n{report}\nSaved comparison.md and comparison.png in {options.output}")


def evaluate(options: argparse.Namespace) -> None:
    path = _results.destination(options.output, (".json", ".csv", ".png"), options.overwrite)
    names = "image_size", "task", "outputs", "input_range", "bit_depth", "precision"
    result = recipes.evaluate(
        options.model, options.data, **{n: getattr(options, n) for n in names}
    )
    print(result, end="")
    if path and path.suffix.lower() == ".json":
        parts = "split", "count", "metrics", "per_class"
        _results.write_json(path, {part: getattr(result, part) for part in parts})
    elif path and path.suffix.lower() == ".csv":
        _results.write_csv(path, [{"class": name, **own} for name, own in result.per_class.items()])
    elif path:
        with _files.atomic(path) as partial:
            result.plot().savefig(partial)


def predict(options: argparse.Namespace) -> None:
    path = _results.destination(options.output, (".csv", ".json"), options.overwrite)
    files, top = listed(options.images), _checks.integer("--top", options.top)
    runner = Runner(
        options.model, options.image_size, options.input_range, options.bit_depth, options.precision
    )
    task = runner.task(options.task, options.outputs)
    if options.draw and not task.picture_names:
        raise ValueError(f"--draw is for masks and boxes, and the model's task is {task.name}.")
    places = dict(zip(files, _results.places(files, options.draw or "."), strict=True))
    drawn = {
        file: [Path(f"{place}.{name}.png") for name in task.picture_names if options.draw]
        for file, place in places.items()
    }
    _results.require_free((path for own in drawn.values() for path in own), options.overwrite)

    records = {}
    for file, answer in zip(files, runner.answers(files, task, top), strict=True):
        records[file] = task.records(answer)
        if not path:
            _display.print_line(f"{file}: {_summary(records[file], max(top, _MOST_PRINTED))}")
        for place, picture in zip(drawn[file], task.pictures(answer), strict=False):
            place.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture).save(place)
    if path and path.suffix.lower() == ".json":
        _results.write_json(path, records)
    elif path:  # a file with no answer keeps a row
        rows = [{"file": file, **row} for file, own in records.items() for row in own or [{}]]
        _results.write_csv(path, rows)
    for place in filter(None, (path, options.draw)):
        print(f"Saved {place}", file=sys.stderr)


def export(options: argparse.Namespace) -> None:
    print(f"Converting {options.model}", flush=True)
    path = keras_ctx.export.export(
        options.model,
        options.file,
        images=options.data,
        quantize=options.quantize,
        overwrite=options.overwrite,
    )
    print(f"Saved {path}, and how to use it in {path}.json")


def _fitting(options: argparse.Namespace) -> dict[str, Any]:
    return {
        "class_weight": "balanced" if options.balanced else None,
        "precision": options.precision,
        "verbose": 1 if sys.stdout.isatty() else 2,  # a bar on a terminal, and lines in a log
    }


def _summary(records: list[dict[str, Any]], most: int) -> str:
    """Each record starts with a class and its figure."""
    shown = ["{} {:.1%}".format(*record.values()) for record in records[:most]]
    rest = f" and {len(records) - most} more" if len(records) > most else ""
    return ", ".join(shown) + rest or "nothing"
