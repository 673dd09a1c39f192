"""Context blocks for Keras CNNs: C3, MSCAM and MSSAM, and what it takes to train and ship them."""

import sys
from pathlib import PurePath

__version__ = "0.5.1"


def _is_the_command() -> bool:
    """Whether this import is the start of `keras-ctx` or of `python -m keras_ctx`."""
    if sys.argv[:1] == ["-m"]:
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == __name__
    return PurePath(*sys.argv[:1]).stem == "keras-ctx" and PurePath(sys.argv[0]).suffix != ".py"


# Importing registers the layers with Keras. The command must first answer `--help`, and set
# TensorFlow's options.
if not _is_the_command():
    from keras_ctx import analysis, applications, data, export, layers, recipes, tasks
    from keras_ctx.surgery import find_sites, insert_blocks

__all__ = [
    "analysis",
    "applications",
    "data",
    "export",
    "find_sites",
    "insert_blocks",
    "layers",
    "recipes",
    "tasks",
]
