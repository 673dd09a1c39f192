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

    dataset = _arguments.dataset(options)
    recipe = _arguments.recipe(options, dataset)
    context = None if options.context == "none" else options.context
    keras.utils.set_random_seed(options.seed)
    model = applications.CLASSIFIERS[options.model](
        weights=_arguments.weights(options),
        input_shape=dataset.image_shape,
        classes=len(dataset.class_names),
        context=context,
        classifier_activation=dataset.task.activation,
    )
    print(
        f"Training {model.name} with context={context} on {len(dataset.train):,} images.",
        flush=True,
    )
    recipes.fit(
        model,
        dataset,
        recipe,
        options.output,
        seed=options.seed,
        class_weight="balanced" if options.balanced else None,
        precision=options.precision,
        verbose=_arguments.verbosity(),
    )
    print(f"\n{recipes.evaluate(model, dataset)}")
    print(f"Saved model.keras and curves.png in {options.output}")


if __name__ == "__main__":
    _arguments.run(main)
