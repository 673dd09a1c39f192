"""Try changes to the "fast" recipe on a small stand-in for ResNet-20 on CIFAR-100.

    python -m benchmarks.tune DATA '{}' '{"muon_learning_rate": 0.04}' [--context c3]

The stand-in is ResNet-8 on images halved to 16 pixels. It trains on 40,000 of the training images
and is judged on the other 10,000. The test set is never read.
"""

import argparse
import json

import keras
import numpy as np

from benchmarks.timing import heading, row
from keras_ctx import applications, data, layers, recipes

HALF_SHIFT = data.Augmentation(shift=1, fill="reflect", flip="alternate")


def stand_in_data(source: str) -> data.Dataset:
    train = data.load(source).train
    order = np.random.default_rng(0).permutation(len(train))
    whole = data.plain_batch(train, order, (32, 32))
    x = whole.reshape(-1, 16, 2, 16, 2, 3).mean(axis=(2, 4)).round().astype("uint8")
    y, cut = train.labels[order], len(train) * 4 // 5
    return data.load(((x[:cut], y[:cut]), (x[cut:], y[cut:])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("changes", nargs="+", type=json.loads, help="recipe fields, as JSON")
    parser.add_argument("--context", choices=layers.BLOCKS)
    options = parser.parse_args()
    dataset = stand_in_data(options.data)
    heading("Last epoch", "changes", "held-out top-1 %", "held-out loss")
    for changes in options.changes:
        keras.utils.set_random_seed(0)
        model = applications.CifarResNet(
            8, input_shape=dataset.image_shape, classes=100, context=options.context
        )
        recipe = recipes.get("fast", **({"epochs": 8, "augmentation": HALF_SHIFT} | changes))
        history = recipes.fit(model, dataset, recipe, verbose=0).history
        row(changes, f"{100 * history['val_top1'][-1]:.2f}", f"{history['val_loss'][-1]:.3f}")


if __name__ == "__main__":
    main()
