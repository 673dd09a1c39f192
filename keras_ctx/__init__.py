"""Context blocks for Keras CNNs: C3, MSCAM and MSSAM, and what it takes to train and ship them."""

from keras_ctx import analysis, applications, data, export, layers, recipes, tasks
from keras_ctx.surgery import find_sites, insert_blocks

__version__ = "0.4.0"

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
