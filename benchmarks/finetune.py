"""Does `"finetune"` beat training only a new head? ImageNet ResNet-18 on a folder of photos.

python -m benchmarks.finetune FOLDER [--image-size N] [--seeds N]
"""

import argparse

import keras

from benchmarks.timing import heading, row
from keras_ctx import applications, data, recipes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--image-size", type=int, default=64)
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    dataset, finetune = data.load(options.folder, options.image_size), recipes.get("finetune")
    head_only = recipes.get(finetune, head_epochs=finetune.epochs)
    arms = {
        "new head only": (None, head_only),
        "new head only, at a rate of 0.02": (None, recipes.get(head_only, head_learning_rate=0.02)),
        "finetune, with C3": ("c3", finetune),
    }
    seeds = range(options.seeds)
    heading(f"Top-1 on {len(dataset.validation)} images", "training", *(f"seed {s}" for s in seeds))
    for name, (context, recipe) in arms.items():
        scores = []
        for seed in seeds:
            keras.utils.set_random_seed(seed)
            model = applications.ResNet18(
                input_shape=dataset.image_shape, classes=len(dataset.class_names), context=context
            )
            scores.append(
                recipes.fit(model, dataset, recipe, seed=seed, verbose=0).history["val_top1"][-1]
            )
        row(name, *(f"{score:.1%}" for score in scores))


if __name__ == "__main__":
    main()
