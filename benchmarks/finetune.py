"""Do blocks help a pretrained network? ImageNet ResNet-18 under `"finetune"`, by paired seeds.

    python -m benchmarks.finetune DATA [--frozen] [--every N] [--images N] [--seeds N]

DATA is in any form that `data.load` takes, with images to test on.
"""

import argparse
import dataclasses
import itertools

import keras
import numpy as np

from benchmarks.timing import heading, row, summary
from keras_ctx import applications, data, layers, recipes

_VALIDATION_IMAGES = 320


def load(options: argparse.Namespace) -> data.Dataset:
    """Return some of the classes and training images. Training's rest can stand for validation."""
    dataset = data.load(options.data, options.image_size)

    def thinned(split: data.Split) -> data.Split:
        kept = split.subset(np.flatnonzero(split.labels % options.every == 0))
        return dataclasses.replace(kept, labels=kept.labels // options.every)

    train, validation = thinned(dataset.train), thinned(dataset.validation)
    chosen, rest = np.split(np.random.default_rng(0).permutation(len(train)), [options.images])
    return dataclasses.replace(
        dataset,
        class_names=dataset.class_names[:: options.every],
        train=train.subset(chosen),
        validation=validation if dataset.test else train.subset(rest[:_VALIDATION_IMAGES]),
        test=thinned(dataset.test) if dataset.test else validation,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--images", type=int, default=1000, help="how many to train on")
    parser.add_argument("--every", type=int, default=1, help="keep one class in this many")
    parser.add_argument("--image-size", type=int, default=96)
    parser.add_argument("--blocks", nargs="*", default=["mscam_wide"], choices=layers.BLOCKS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--frozen", action="store_true", help="never train the body")
    options = parser.parse_args()
    dataset, recipe = load(options), recipes.get("finetune")
    recipe = recipes.get(recipe, head_epochs=recipe.epochs) if options.frozen else recipe

    heading("Top-1 %", "block", "seed", "validation", "test")
    tests: dict[str | None, list[float]] = {context: [] for context in (None, *options.blocks)}
    for seed, context in itertools.product(range(options.seeds), tests):
        keras.utils.set_random_seed(seed)
        model = applications.ResNet18(
            input_shape=dataset.image_shape, classes=len(dataset.class_names), context=context
        )
        curve = recipes.fit(model, dataset, recipe, seed=seed, verbose=0).history["val_top1"]
        tests[context].append(100 * recipes.evaluate(model, dataset).metrics["top1"])
        row(context, seed, f"{100 * curve[-1]:.1f}", f"{tests[context][-1]:.1f}")

    heading("Test top-1 %", "block", "mean", "gain")
    for context, scores in tests.items():
        gains = np.subtract(scores, tests[None]).tolist() if context else []
        row(context, summary(scores), summary(gains))


if __name__ == "__main__":
    main()
