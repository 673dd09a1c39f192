"""Do inserted blocks train under `"finetune"`? ImageNet ResNet-18 on a folder of photos.

python -m benchmarks.finetune FOLDER [--images N] [--image-size N] [--seeds N] [--frozen]
"""

import argparse
import dataclasses
import itertools

import keras
import numpy as np

from benchmarks.timing import heading, row
from keras_ctx import applications, data, layers, recipes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--images", type=int, default=1000, help="how many to train on")
    parser.add_argument("--image-size", type=int, default=96)
    parser.add_argument("--blocks", nargs="*", default=["mscam_wide"], choices=layers.BLOCKS)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--frozen", action="store_true", help="never train the body")
    options = parser.parse_args()
    dataset = data.load(options.folder, options.image_size)
    chosen = np.random.default_rng(0).permutation(len(dataset.train))[: options.images]
    dataset = dataclasses.replace(dataset, train=dataset.train.subset(chosen))

    recipe = recipes.get("finetune")
    recipe = recipes.get(recipe, head_epochs=recipe.epochs) if options.frozen else recipe

    columns = "block", "seed", "validation after the head phase", "validation", "test", "gates"
    heading("Top-1", *columns)
    for seed, context in itertools.product(range(options.seeds), [None, *options.blocks]):
        keras.utils.set_random_seed(seed)
        model = applications.ResNet18(
            input_shape=dataset.image_shape, classes=len(dataset.class_names), context=context
        )
        curve = recipes.fit(model, dataset, recipe, seed=seed, verbose=0).history["val_top1"]
        head, test = (
            curve[recipe.head_epochs - 1],
            recipes.evaluate(model, dataset),
        )
        gates = [x.identity_gate.numpy() for x in model.layers if isinstance(x, layers.Block)]
        scores = (f"{score:.1%}" for score in (head, curve[-1], test.metrics["top1"]))
        row(context, seed, *scores, ", ".join(f"{gate:.2f}" for gate in gates))


if __name__ == "__main__":
    main()
