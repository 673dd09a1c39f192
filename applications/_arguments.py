"""The arguments that the programs share. Import it first: it sets TensorFlow's options."""

import argparse
import os
import sys
from collections.abc import Callable

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from keras_ctx import applications, data, recipes, tasks

# Sized so that a first run on the packaged sample ends within two minutes on two cores.
_SAMPLE_RECIPE = {"epochs": 2, "batch_size": 32}


def training_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add(
        "--data",
        default="sample",
        help="a folder, a .csv or .npz file, or a TFDS name (default: the sample)",
    )
    add("--image-size", type=int, help="the side that images are scaled and cropped to")
    add("--task", choices=tasks.TASKS, help="default: what the form of the labels implies")
    add("--bit-depth", type=int, help="the bits in use in 16-bit images")
    add("--balanced", action="store_true", help="weigh every class alike, however rare")
    add("--skip-unreadable", action="store_true", help="leave out damaged images")
    add("--model", default="resnet20", choices=applications.CLASSIFIERS)
    add("--weights", help="imagenet (the default to fine-tune), cifar100 or a file")
    add("--recipe", choices=recipes.RECIPES, help="default: finetune with --weights, or else fast")
    add("--epochs", type=int)
    add("--batch-size", type=int)
    add("--learning-rate", type=float)
    add("--precision", help="float32, mixed_bfloat16 or mixed_float16 (default: the fastest)")
    return parser


def dataset(options: argparse.Namespace) -> data.Dataset:
    return data.load(
        options.data,
        options.image_size,
        options.task,
        options.bit_depth,
        skip_unreadable=options.skip_unreadable,
    )


def recipe(options: argparse.Namespace, dataset: data.Dataset) -> recipes.Recipe:
    given = {name: getattr(options, name) for name in ("epochs", "batch_size", "learning_rate")}
    changes = {name: value for name, value in given.items() if value is not None}
    name = options.recipe or dataset.task.recipe(is_pretrained=options.weights is not None)
    print(f"Recipe {name!r}, for {dataset.task.name}.", flush=True)
    is_first_run = (options.data, name) == ("sample", "fast")
    return recipes.get(name, **(_SAMPLE_RECIPE | changes if is_first_run else changes))


def weights(options: argparse.Namespace) -> str | None:
    default = "imagenet" if options.recipe == "finetune" else None
    return options.weights or default


def verbosity() -> int:
    """A progress bar on a terminal, and a line for each epoch in a log."""
    return 1 if sys.stdout.isatty() else 2


def run(main: Callable[[], None]) -> None:
    """Report a mistake in the input as a message, without a traceback."""
    try:
        main()
    except (ValueError, OSError, RuntimeError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
