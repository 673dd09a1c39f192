"""Do the blocks help? Runs on CIFAR-100, beside the papers' figures.

    python -m benchmarks.accuracy train DATA plain c3 --seeds 0 1 2 --hardware "one A100"
    python -m benchmarks.accuracy table
    python -m benchmarks.accuracy plot docs/accuracy.png
    python -m benchmarks.accuracy shipped DATA

`train` resumes its runs, records each in accuracy.json, and puts first seeds in the package.
`table` and `plot` show the recorded runs. `shipped` measures the weights in the package again.

DATA is CIFAR-100 in any form that `data.load` takes, such as `cifar100`.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from filelock import FileLock

from benchmarks.timing import heading, row, summary
from keras_ctx import _display, _files, analysis, applications, data, layers, recipes
from keras_ctx.applications import _cifar100

RESULTS = Path(__file__).with_name("accuracy.json")
CORRELATED_IMAGES = 500
NETWORKS = applications.CLASSIFIERS | {"resnet32": functools.partial(applications.CifarResNet, 32)}
TUNED = recipes.get("fast", label_smoothing=0.25, muon_learning_rate=0.018)  # on held-out images

PUBLISHED_PLAIN = {"resnet20": 67.73, "resnet56": 71.05, "resnet110": 72.01}
PLOTTED = {  # each label, and its offset in points
    "plain": ("ResNet-20", (-60, -3)),
    "c3": ("+ C3", (7, -3)),
    "se": ("+ SE", (-32, -3)),
    "mscam": ("+ MSCAM", (7, -1)),
    "mscam_wide": ("ResNet-20 + mscam_wide", (8, -3)),
    "resnet32_plain": ("ResNet-32", (7, 0)),
}


class Variant(NamedTuple):
    network: str
    context: Any
    published: float | None
    recipe: str | recipes.Recipe = "fast"
    is_shipped: bool = False


# In the order that they are worth running.
VARIANTS = {
    "mscam_wide": Variant("resnet20", "mscam_wide", None, is_shipped=True),
    "mscam_wide_tuned": Variant("resnet20", "mscam_wide", None, TUNED),
    "resnet32_plain": Variant("resnet32", None, None),
    "mscam_wide_12_epochs": Variant("resnet20", "mscam_wide", None, recipes.get("fast", epochs=12)),
    "mscam_wide_16_epochs": Variant("resnet20", "mscam_wide", None, recipes.get("fast", epochs=16)),
    "c3": Variant("resnet20", "c3", 69.34, is_shipped=True),
    "plain": Variant("resnet20", None, 67.73, is_shipped=True),
    "mscam": Variant("resnet20", "mscam", None, is_shipped=True),
    "c3_standardized": Variant("resnet20", layers.C3(standardize=True), None),
    "se": Variant("resnet20", "se", 68.57),
    "squeezenet_mscam": Variant("squeezenet", "mscam", 70.81, is_shipped=True),
    "squeezenet_plain": Variant("squeezenet", None, None),
    "squeezenet_mscam_wide": Variant("squeezenet", "mscam_wide", None),
    "mobilenet_plain": Variant("mobilenet", None, None),
    "mobilenet_mscam_wide": Variant("mobilenet", "mscam_wide", None),
    "c3_40_epochs": Variant("resnet20", "c3", 69.34, recipes.get("fast", epochs=40)),
    "c3_96_epochs": Variant("resnet20", "c3", 69.34, recipes.get("fast", epochs=96)),
    "paper_c3": Variant("resnet20", layers.C3(identity_start=False), 69.34, "c3_cifar"),
    "paper_plain": Variant("resnet20", None, 67.73, "c3_cifar"),
    "c3_no_messages": Variant("resnet20", layers.C3(message_passing=False), 68.70),
    "c3_no_encoder": Variant("resnet20", layers.C3(encoder_decoder=False), 69.13),
    "cbam": Variant("resnet20", "cbam", None),
    "context_aware": Variant("resnet20", "context_aware", None),
    "resnet56_c3": Variant("resnet56", "c3", 72.27),
    "resnet56_plain": Variant("resnet56", None, 71.05),
}


def load(source: str) -> data.Dataset:
    dataset = data.load(source)
    sizes = len(dataset.class_names), len(dataset.train), len(dataset.validation)
    if sizes != (_cifar100.CLASSES, 50_000, 10_000):
        raise ValueError(f"Expected all of CIFAR-100, with its test set. Received: {dataset}")
    return dataset


def measure(model: keras.Model, dataset: data.Dataset) -> dict[str, Any]:
    """Return the accuracy on the test set, and the channel correlation on its first images."""
    test = dataset.validation
    images = data.plain_batch(test, np.arange(len(test)), dataset.image_shape[:2])
    scores = model.predict(images, batch_size=100, verbose=0)
    hits = np.argsort(-scores, axis=1)[:, :5] == test.labels[:, None]
    return {
        "top1": round(100 * hits[:, 0].mean(), 2),
        "top5": round(100 * hits.any(axis=1).mean(), 2),
        "correlation": {
            name: np.round(pair, 4).tolist()
            for name, pair in analysis.channel_correlation(
                model, images[:CORRELATED_IMAGES], batch_size=100
            ).items()
        },
    }


def train(name: str, seed: int, dataset: data.Dataset, options: argparse.Namespace) -> None:
    variant = VARIANTS[name]
    keras.utils.set_random_seed(seed)
    model = NETWORKS[variant.network](
        weights=None,
        input_shape=dataset.image_shape,
        classes=len(dataset.class_names),
        context=variant.context,
    )
    # The test set is read once, at the end. Each epoch is checked on a batch of training images.
    blind = dataclasses.replace(dataset, validation=dataset.train.subset(np.arange(128)))
    folder = options.output / f"{name}-seed{seed}"
    history = recipes.fit(model, blind, variant.recipe, folder, seed=seed, verbose=2).history
    settings = json.loads((folder / "settings.json").read_text())
    run = {
        "variant": name,
        "seed": seed,
        **measure(model, dataset),
        "training_top1": round(100 * history["top1"][-1], 2),
        "recipe": settings["settings"]["recipe"],
        "backend": keras.backend.backend(),
        "precision": settings["choices"]["precision"],
        "hardware": options.hardware,
    }
    with FileLock(options.output / "results.lock"):  # several runs may end at once
        others = [r for r in recorded() if (r["variant"], r["seed"]) != (name, seed)]
        _files.write_text(RESULTS, json.dumps([*others, run], indent=1) + "\n")
    if variant.is_shipped and seed == 0:  # always the first seed, so that accuracy selects nothing
        _cifar100.save(model, variant.context, dataset.class_names, run)


def recorded() -> list[dict[str, Any]]:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else []


def table() -> None:
    runs = {name: {r["seed"]: r for r in recorded() if r["variant"] == name} for name in VARIANTS}
    heading("CIFAR-100", "variant", "seeds", "top-1 %", "gain over plain", "published", "top-5 %")
    for name, variant in VARIANTS.items():
        own, twin = runs[name], (variant.network, None, variant.recipe)
        plain = next((runs[n] for n, v in VARIANTS.items() if (*v[:2], v.recipe) == twin), {})
        paired = own.keys() & plain.keys() if variant.context else ()
        gains = [own[seed]["top1"] - plain[seed]["top1"] for seed in paired]
        top1, top5 = ([run[metric] for run in own.values()] for metric in ("top1", "top5"))
        published = f"{variant.published:.2f}" if variant.published else ""
        row(name, len(own), summary(top1), summary(gains), published, summary(top5))

    heading("Mean absolute channel correlation", "variant", "layer", "before", "after")
    for name, own in runs.items():
        correlations = [run["correlation"] for run in own.values()]
        for layer in next(iter(correlations), {}):
            sides = zip(*(correlation[layer] for correlation in correlations), strict=True)
            row(name, layer, *(f"{statistics.fmean(side):.3f}" for side in sides))


def plot(file: str) -> None:
    def cost(network: str, context: Any = None) -> float:
        return analysis.cost(NETWORKS[network](classes=100, context=context)).multiply_adds / 1e6

    figure, ((axis,),) = _display.new_figure(1, 1, (7, 3.1))
    costs = list(map(cost, PUBLISHED_PLAIN))
    axis.plot(costs, list(PUBLISHED_PLAIN.values()), "s--", color="grey")
    for x, (network, y) in zip(costs, PUBLISHED_PLAIN.items(), strict=True):
        label = f"ResNet-{network[6:]}, published"
        offset = (-16, 9) if x == costs[-1] else (40, -14)
        axis.annotate(label, (x, y), offset, textcoords="offset points", ha="center", color="grey")
    for name, (label, offset) in PLOTTED.items():
        if scores := [run["top1"] for run in recorded() if run["variant"] == name]:
            x, y = cost(*VARIANTS[name][:2]), statistics.fmean(scores)
            colour = "C3" if name == "mscam_wide" else "C0"
            axis.plot([x] * len(scores), scores, "_", [x], [y], "o", color=colour)
            axis.annotate(label, (x, y), offset, textcoords="offset points", color=colour)
    axis.set(xscale="log", xlim=(28, 350), ylim=(66.8, 73.8), ylabel="CIFAR-100 top-1, %")
    axis.set_xlabel("Multiply-adds, millions. Ours take 32 epochs, and the published runs 160")
    axis.set_xticks([40, 60, 100, 150, 250], ["40", "60", "100", "150", "250"])
    axis.minorticks_off()
    figure.savefig(file, dpi=100)


def shipped(dataset: data.Dataset) -> None:
    heading("The CIFAR-100 weights in the package", "network", "context", "top-1 %", "top-5 %")
    for network, build in applications.CLASSIFIERS.items():
        for context in _cifar100.files(network):
            model = build(weights="cifar100", context=context)
            if applications.class_names(model) != dataset.class_names:
                raise ValueError("Expected CIFAR-100, with its classes in alphabetical order.")
            figures = measure(model, dataset)
            row(network, context, f"{figures['top1']:.2f}", f"{figures['top5']:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("table")
    commands.add_parser("plot").add_argument("file")
    commands.add_parser("shipped").add_argument("data")
    add = commands.add_parser("train").add_argument
    add("data")
    add("variants", nargs="+", choices=VARIANTS)
    add("--seeds", nargs="+", type=int, default=[0])
    add("--hardware", required=True, help="a few words, recorded with each run")
    add("--output", type=Path, default=Path("runs/cifar100"))
    options = parser.parse_args()
    if options.command == "table":
        table()
    elif options.command == "plot":
        plot(options.file)
    elif options.command == "shipped":
        shipped(load(options.data))
    else:
        dataset = load(options.data)
        for seed, name in itertools.product(options.seeds, options.variants):
            train(name, seed, dataset, options)


if __name__ == "__main__":
    main()
