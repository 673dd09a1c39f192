"""What int8 costs in accuracy, and gains in size and speed, in each runtime.

    python -m benchmarks.int8 CIFAR100           # the networks in the package
    python -m benchmarks.int8 DATA MODEL.keras   # a classifier of your own

Files are calibrated on the training split, and judged on the test split, or else on validation.
"""

import argparse
import contextlib
import functools
import io
import tempfile
from pathlib import Path

import keras
import numpy as np

from benchmarks.timing import heading, race, row
from keras_ctx import applications, data, export
from keras_ctx.applications import _cifar100


def measure(name: str, model: keras.Model, dataset: data.Dataset) -> None:
    split = dataset.test or dataset.validation
    images = data.plain_batch(split, np.arange(len(split)), dataset.image_shape[:2])
    exact = model.predict(images, 100, verbose=0).argmax(axis=1)
    for format in ("litert", "onnx"):
        target = export.TARGETS[format]
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            large, small = (
                export.export(
                    model, Path(folder, f"{kind}{target.suffix}"), images=dataset, quantize=kind
                )
                for kind in (None, "int8")
            )
            runs = [target.load(path, ["images"]) for path in (large, small)]
            parts = np.array_split(images, len(images) // 10)
            found = np.concatenate([runs[1]([part])[0] for part in parts]).argmax(axis=1)
            times = race(
                {str(i): [functools.partial(run, [images[:1]])] for i, run in enumerate(runs)}, 0.3
            )
            size = small.stat().st_size / large.stat().st_size
        shares = (
            np.mean(a == b)
            for a, b in ((exact, split.labels), (found, split.labels), (found, exact))
        )
        row(
            name,
            format,
            *(f"{100 * share:.2f}" for share in shares),
            size,
            times["0"][0] / times["1"][0],
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("model", nargs="?")
    options = parser.parse_args()
    heading("int8", "model", "runtime", "float32 %", "int8 %", "agreement %", "size", "speed")
    if options.model:
        model = keras.saving.load_model(options.model)
        measure(model.name, model, data.load(options.data, model.input_shape[1:3]))
        return
    dataset = data.load(options.data)
    for network, build in applications.CLASSIFIERS.items():
        for context in _cifar100.files(network):
            measure(f"{network}, {context}", build(weights="cifar100", context=context), dataset)


if __name__ == "__main__":
    main()
