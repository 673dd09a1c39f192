"""Train an image classifier. With no arguments: ResNet-20 with C3, on a sample of Fashion-MNIST.

The same command resumes a run that was interrupted.
"""

import _accelerate  # noqa: F401
import _arguments
import keras

from keras_ctx import applications, layers, recipes


def main() -> None:
    parser = _arguments.training_parser(__doc__)
    parser.add_argument("--context", default="c3", choices=["none", *layers.BLOCKS])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", default="runs/train", help="default: %(default)s")
    options = parser.parse_args()

    recipe, dataset = _arguments.recipe(options), _arguments.dataset(options)
    context = None if options.context == "none" else options.context
    keras.utils.set_random_seed(options.seed)
    model = applications.CLASSIFIERS[options.model](
        weights=_arguments.weights(options),
        input_shape=dataset.image_shape,
        classes=len(dataset.class_names),
        context=context,
    )
    print(
        f"Training {model.name} with context={context} on {len(dataset.train):,} images.",
        flush=True,
    )
    history = recipes.fit(
        model,
        dataset,
        recipe,
        options.output,
        seed=options.seed,
        precision=options.precision,
        verbose=_arguments.verbosity(),
    )
    accuracy = history.history["val_top1"][-1]
    print(f"Accuracy on {len(dataset.validation):,} held-out images: {accuracy:.1%}")
    print(f"Saved model.keras and curves.png in {options.output}")


if __name__ == "__main__":
    _arguments.run(main)
