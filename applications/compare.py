"""Train the plain model and each block with paired seeds, and report which differences are real.

The same command resumes a comparison that was interrupted.
"""

import _accelerate  # noqa: F401
import _arguments

from keras_ctx import layers, recipes


def main() -> None:
    parser = _arguments.training_parser(__doc__)
    parser.add_argument(
        "--blocks", nargs="+", default=["c3", "mscam", "se", "cbam"], choices=layers.BLOCKS
    )
    parser.add_argument("--seeds", type=int, default=3, help="how many (default: %(default)s)")
    parser.add_argument("--output", default="runs/compare", help="default: %(default)s")
    options = parser.parse_args()

    dataset = _arguments.dataset(options)
    report = recipes.compare(
        options.model,
        dataset,
        _arguments.recipe(options, dataset),
        options.output,
        blocks=options.blocks,
        seeds=options.seeds,
        weights=_arguments.weights(options),
        class_weight="balanced" if options.balanced else None,
        precision=options.precision,
        verbose=_arguments.verbosity(),
    )
    print(f"\n{report}\nSaved comparison.md and comparison.png in {options.output}")


if __name__ == "__main__":
    _arguments.run(main)
