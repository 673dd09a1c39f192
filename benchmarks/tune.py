"""Try a block's options or a recipe's on CIFAR-100, without reading its test set.

    python -m benchmarks.tune DATA --context mscam_wide --options '{"min_hidden": 8}' --epochs 5

ResNet-20 trains on 40,000 of the training images and is judged on the other 10,000.
"""

import argparse
import dataclasses
import json
import time

import keras
import numpy as np

from benchmarks.timing import heading, row
from keras_ctx import analysis, applications, data, layers, recipes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("data")
    add("--context", choices=layers.BLOCKS)
    add("--options", nargs="+", type=json.loads, default=[{}], help="the block's, as JSON")
    add("--changes", type=json.loads, default={}, help='to the "fast" recipe, as JSON')
    add("--epochs", type=int, default=5)
    add("--images", type=int, default=40_000, help="to train on. Fewer show overfitting sooner")
    options = parser.parse_args()
    dataset = data.load(options.data)
    order = np.random.default_rng(0).permutation(len(dataset.train))
    train, held_out = map(dataset.train.subset, np.split(order, [len(order) * 4 // 5]))
    train = train.subset(np.arange(options.images))
    dataset = dataclasses.replace(dataset, train=train, validation=held_out.subset(np.arange(128)))
    recipe = recipes.get("fast", epochs=options.epochs, **options.changes)

    heading("Last epoch", "options", "multiply-adds, M", "held-out top-1 %", "minutes")
    for settings in options.options:
        keras.utils.set_random_seed(0)
        start, block = time.perf_counter(), layers.BLOCKS.get(options.context)
        model = applications.ResNet20(classes=100, context=block and block(**settings))
        recipes.fit(model, dataset, recipe, verbose=0)
        top1 = recipes.evaluate(model, dataclasses.replace(dataset, test=held_out)).metrics["top1"]
        cost = analysis.cost(model).multiply_adds
        row(settings, cost / 1e6, f"{100 * top1:.2f}", (time.perf_counter() - start) / 60)


if __name__ == "__main__":
    main()
