"""Time whole networks: building them, against their Keras twins, and with blocks.

python -m benchmarks.models [build twins blocks] [--batch N]
"""

import argparse
import functools
from typing import Any

import keras
import numpy as np

from benchmarks import literal
from benchmarks.timing import Step, heading, race, row
from keras_ctx import applications
from tests.helpers import images


def training_step(model: keras.Model, batch: int) -> Step:
    model.compile(keras.optimizers.SGD(1e-4), "sparse_categorical_crossentropy")
    return functools.partial(
        model.train_on_batch, images(batch, *model.input_shape[1:]), np.arange(batch)
    )


def milliseconds(steps: dict[str, Step], least: int) -> dict[str, float]:
    results = race({name: [step] for name, step in steps.items()}, budget=0, least=least)
    return {name: 1000 * seconds for name, (seconds, _) in results.items()}


def build(batch: int) -> None:
    heading("Building ResNet-50", "cached weights and C3, ms", "Keras's, no weights, ms", "ratio")
    ours, twin = milliseconds(
        {
            "ours": lambda: applications.ResNet50(context="c3").name,
            "twin": lambda: keras.applications.ResNet50(weights=None).name,
        },
        least=3,
    ).values()
    row(ours, twin, ours / twin)


def twins(batch: int) -> None:
    heading(
        f"Plain networks at batch {batch}",
        "network",
        "work",
        "ours ms",
        "Keras's ms",
        "Keras's / ours",
    )
    for name in ("ResNet50", "MobileNet", "Xception"):
        models = {
            str(home): getattr(home, name)(weights=None)
            for home in (applications, keras.applications)
        }
        x = images(batch, *next(iter(models.values())).input_shape[1:])
        works: dict[str, Any] = {
            "train": {key: training_step(model, batch) for key, model in models.items()},
            "predict": {key: functools.partial(m.predict_on_batch, x) for key, m in models.items()},
        }
        for work, steps in works.items():
            ours, twin = milliseconds(steps, least=5).values()
            row(name, work, ours, twin, twin / ours)


def blocks(batch: int) -> None:
    heading(f"ResNet-50's training step at batch {batch}", "context", "ms", "over plain")
    contexts = {
        "plain": None,
        "C3": "c3",
        "MSCAM": "mscam",
        "literal MSCAM": literal.Literal("mscam"),
    }
    models = {name: applications.ResNet50(weights=None, context=c) for name, c in contexts.items()}
    times = milliseconds({name: training_step(m, batch) for name, m in models.items()}, least=12)
    for name, time in times.items():
        row(name, time, time / times["plain"])


def main() -> None:
    parts = {part.__name__: part for part in (build, twins, blocks)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--batch", type=int, default=4)
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options.batch)


if __name__ == "__main__":
    main()
