"""Classify images with a trained model."""

import argparse

import _arguments

from keras_ctx import recipes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a .keras file")
    parser.add_argument("images", nargs="+", help="image files, or folders of them")
    parser.add_argument("--top", type=int, default=3, help="classes to list (default: %(default)s)")
    parser.add_argument("--image-size", type=int, help="needed only if the model takes any size")
    parser.add_argument("--bit-depth", type=int, help="needed only if the model carries none")
    options = parser.parse_args()

    results = recipes.predict(
        options.model,
        options.images,
        options.top,
        image_size=options.image_size,
        bit_depth=options.bit_depth,
    )
    for path, best in results.items():
        print(f"{path}: {', '.join(f'{name} {score:.1%}' for name, score in best)}")


if __name__ == "__main__":
    _arguments.run(main)
