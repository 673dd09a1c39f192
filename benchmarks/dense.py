"""Segmentation and detection from ImageNet weights, with and without blocks.

    python -m benchmarks.dense DATA --size 240 320 --epochs 10 --blocks c3 mscam --seeds 0 1

DATA is in any layout that `data.load` takes, with a test split to judge on. Runs resume.
"""

import argparse
import dataclasses
import itertools
import time
from pathlib import Path

import keras
import numpy as np

from benchmarks.timing import heading, row
from keras_ctx import applications, data, layers, recipes, tasks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("data", type=Path)
    add("--size", nargs=2, type=int, help="height and width")
    add("--depth", type=int, default=18)
    add("--epochs", type=int, help="default: the recipe's")
    add("--blocks", nargs="+", default=["plain"], choices=["plain", *layers.BLOCKS])
    add("--seeds", nargs="+", type=int, default=[0])
    add("--trainval", action="store_true", help="train on the validation split too")
    add("--output", type=Path, default=Path("runs/dense"))
    options = parser.parse_args()

    dataset = data.load(options.data, options.size)
    train = dataset.train.joined(dataset.validation) if options.trainval else dataset.train
    recipe = recipes.get(dataset.task.recipe(is_pretrained=True))
    recipe = recipes.get(recipe, epochs=options.epochs or recipe.epochs)
    # The test split is read once, at the end. Each epoch is checked on a batch of training images.
    dataset = dataclasses.replace(dataset, train=train, validation=train.subset(np.arange(4)))
    is_detection = isinstance(dataset.task, tasks.Detection)
    network = applications.FasterRCNN if is_detection else applications.DeepLabV2
    shape, classes = dataset.image_shape, len(dataset.class_names)

    heading(options.data.name, "block", "seed", *dataset.task.titles.values(), "minutes")
    for seed, block in itertools.product(options.seeds, options.blocks):
        start, context = time.perf_counter(), None if block == "plain" else block
        keras.utils.set_random_seed(seed)
        model = network(depth=options.depth, input_shape=shape, classes=classes, context=context)
        name = f"{model.name}-{shape[0]}x{shape[1]}-{recipe.epochs}epochs-{block}-seed{seed}"
        recipes.fit(model, dataset, recipe, options.output / name, seed=seed, verbose=0)
        scores = recipes.evaluate(model, dataset).metrics.values()
        row(block, seed, *(f"{100 * x:.2f}" for x in scores), (time.perf_counter() - start) / 60)


if __name__ == "__main__":
    main()
