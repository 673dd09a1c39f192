"""Time each interface that users call, against the nearest way to do the same in stock Keras.

    python -m benchmarks.interfaces [start running files looking exporting programs]

`KERAS_BACKEND` picks the backend. A "twin" is the same network in stock layers and literal blocks.
"""

import argparse
import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from PIL import Image

from benchmarks import literal
from benchmarks.timing import BACKEND, Step, heading, race, row, seconds
from keras_ctx import analysis, applications, data, export, insert_blocks, recipes
from tests.helpers import images, open_gates

CASES = [("resnet20", "c3", 32, 1), ("resnet20", "c3", 32, 256), ("resnet18", "mscam", 512, 1)]


def report(work: str, other: str, ours: float, theirs: float) -> None:
    row(work, other, 1000 * ours, 1000 * theirs, theirs / ours)


def versus(work: str, other: str, ours: Step, theirs: Step, *, once: bool = False) -> None:
    """Report the medians of warm calls or, with `once`, the first call of each."""
    if once:
        report(work, other, seconds(ours), seconds(theirs))
    else:
        results = race({"ours": [ours], "theirs": [theirs]}, budget=0.3)
        report(work, other, *(median for median, _ in results.values()))


def pair(network: str, context: str, side: int) -> tuple[keras.Model, keras.Model]:
    shape = (side, side, 3)
    model = applications.CLASSIFIERS[network](weights=None, input_shape=shape, context=context)
    return open_gates(model), literal.twin(model)


def start() -> None:
    script = (
        "import time; a = time.time(); import keras; b = time.time(); import keras_ctx; "
        "print(time.time() - a, b - a)"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    report("`import keras_ctx`", "`import keras`", *map(float, output.stdout.split()))
    stock = functools.partial(keras.applications.ResNet50, weights=None)
    model = stock()

    def clone() -> None:
        keras.models.clone_model(model).set_weights(model.get_weights())

    for context in (None, "c3"):
        build = functools.partial(applications.ResNet50, weights=None, context=context)
        versus(f"`ResNet50(context={context!r})`", "Keras's, plain", build, stock)
    insert = functools.partial(insert_blocks, model, "c3")
    versus("`insert_blocks`, ResNet-50", "`clone_model` with weights", insert, clone)


def running() -> None:
    for network, context, side, batch in CASES:
        case = f"{network} + {context}, {batch} x {side} px"
        models, x = pair(network, context, side), images(batch, side, side, 3)
        for model in models:
            model.compile("sgd", "sparse_categorical_crossentropy")
        fits = [functools.partial(m.train_on_batch, x, np.arange(batch)) for m in models]
        versus(f"`model(x)`, {case}", "twin", *(functools.partial(m, x) for m in models))
        predicts = (functools.partial(m.predict_on_batch, x) for m in models)
        versus(f"`predict`, {case}", "twin", *predicts)
        versus(f"first step, {case}", "twin", *fits, once=True)
        versus(f"later steps, {case}", "twin", *fits)


def write_images(folder: Path, count: int, size: tuple[int, int], suffix: str) -> None:
    """Write ten different pictures, each many times over, one class for each."""
    for label in range(10):
        (folder / str(label)).mkdir(parents=True)
        first = folder / str(label) / f"0.{suffix}"
        Image.fromarray(images(32, 32, 3, seed=label).astype("uint8")).resize(size).save(first)
        for index in range(1, count // 10):
            first.with_stem(str(index)).hardlink_to(first)


def files() -> None:
    def stock(folder: Path, side: int) -> Any:
        return keras.utils.image_dataset_from_directory(
            folder, image_size=(side, side), crop_to_aspect_ratio=True, verbose=False
        )

    def read(folder: Path, side: int) -> None:
        for _ in stock(folder, side):
            pass

    def reread(dataset: data.Dataset) -> None:
        for split in (dataset.train, dataset.validation):
            for batch in np.array_split(np.arange(len(split)), -(-len(split) // 32)):
                data.plain_batch(split, batch, dataset.image_shape[:2])

    def classify(folder: Path) -> Any:
        return model.predict(stock(folder, 32), verbose=0)

    model = pair("resnet20", "c3", 32)[0]
    for count, size, suffix, side in (
        (100, (32, 32), "png", 32),
        (100_000, (32, 32), "png", 32),
        (100, (4000, 3000), "jpg", 224),
    ):
        with tempfile.TemporaryDirectory() as name:
            folder, case = Path(name), f"{count:,} files of {size[0]} px"
            write_images(folder, count, size, suffix)
            start = time.perf_counter()
            dataset = data.load(folder)
            loading, one_pass = (
                time.perf_counter() - start,
                seconds(functools.partial(read, folder, side)),
            )
            other = "one pass of `image_dataset_from_directory`"
            report(f"`data.load`, {case}", other, loading, one_pass)
            report(
                f"a pass after it, {case}",
                other,
                seconds(functools.partial(reread, dataset)),
                one_pass,
            )
            if count == 100:
                versus(
                    f"`recipes.predict`, {case}",
                    "`predict` on the same",
                    functools.partial(recipes.predict, model, folder),
                    functools.partial(classify, folder),
                    once=side > 32,
                )


def looking() -> None:
    tools: list[Callable[..., Any]] = [
        analysis.class_activation_map,
        analysis.channel_correlation,
        analysis.block_views,
    ]
    for network, context, side, batch in CASES[1:]:
        model, x = pair(network, context, side)[0], images(batch, side, side, 3)
        for tool in tools:
            model.predict_function = None
            versus(
                f"`{tool.__name__}`, {network}, {batch} x {side} px",
                "a first `predict`",
                functools.partial(tool, model, x),
                functools.partial(model.predict, x, verbose=0),
                once=True,
            )


def exporting() -> None:
    models = pair("resnet20", "c3", 32)
    formats = {"tensorflow": list(export.TARGETS), "jax": ["saved_model"]}.get(BACKEND, [])
    for format in formats:
        with tempfile.TemporaryDirectory() as folder:
            target = export.TARGETS[format]
            paths = [Path(folder, f"{index}{target.suffix}") for index in range(2)]
            writes = (
                functools.partial(export.export, m, p) for m, p in zip(models, paths, strict=True)
            )
            versus(f"`export` to {format}", "twin", *writes, once=True)
            runners = [target.load(path, ["images"]) for path in paths]
            for batch in (1, 256):
                runs = (functools.partial(run, [images(batch, 32, 32, 3)]) for run in runners)
                versus(f"the {format} file, {batch} x 32 px", "twin's", *runs)


def programs() -> None:
    def run(*arguments: Any) -> float:
        command = [sys.executable, *map(str, arguments)]
        return seconds(functools.partial(subprocess.run, command, capture_output=True, check=True))

    floor = run("-c", "import keras")
    with tempfile.TemporaryDirectory() as name:
        photos, output = Path(name, "photos"), Path(name, "run")
        write_images(photos, 100, (32, 32), "png")
        training = "--data", photos, "--epochs", 1, "--output"
        for program, *arguments in (
            ("train", *training, output),
            ("predict", output / "model.keras", photos),
            ("compare", "--blocks", "c3", "--seeds", 1, *training, Path(name, "comparison")),
        ):
            took = run(f"applications/{program}.py", *arguments)
            report(f"`{program}.py`, 100 files", "starting Keras", took, floor)


def main() -> None:
    parts = {p.__name__: p for p in (start, running, files, looking, exporting, programs)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts))
    heading("Interfaces", "work", "against", "ours ms", "other ms", "other / ours")
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
