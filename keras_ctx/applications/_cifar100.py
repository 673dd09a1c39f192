"""The CIFAR-100 weights in the package. Each file holds a whole network, with its blocks."""

import json
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ctx import _checks, _files
from keras_ctx.applications._parts import weighted_layers
from keras_ctx.surgery import graph
from keras_ctx.surgery.copying import like
from keras_ctx.surgery.insertion import default_blocks

FOLDER = Path(__file__).parent / "cifar100"
SIDE, CLASSES = 32, 100
_SUFFIX = ".safetensors"


def files(network: str) -> dict[str | None, Path]:
    """Return the files of the network with this name, by their `context`."""
    paths = sorted(FOLDER.glob(f"{network}-*{_SUFFIX}"))
    contexts = (path.stem.partition("-")[2] for path in paths)
    return {None if c == "plain" else c: path for c, path in zip(contexts, paths, strict=True)}


def find(network: str, context: Any, context_after: Any) -> Path:
    known = files(network)
    if not known:
        _checks.reject(
            "weights", f"another source, as {network} has no CIFAR-100 weights", "cifar100"
        )
    if context_after is not None:
        expected = "None with CIFAR-100 weights; `insert_blocks` adds blocks elsewhere"
        _checks.reject("context_after", expected, context_after)
    if context not in list(known):
        trained = " or ".join(map(repr, known))
        expected = f"{trained} with CIFAR-100 weights; `insert_blocks` adds other blocks"
        _checks.reject("context", expected, context)
    return known[context]


def templates(path: Path, model: keras.Model, context: Any) -> dict[str, keras.Layer]:
    """Return the blocks of a file by site, with the widths that they were trained at."""
    import safetensors

    with safetensors.safe_open(path, "numpy") as file:
        least = int(file.metadata().get("min_hidden", 1))
    blocks = default_blocks(model, graph.trace(model), context)
    return {site: like(block, min_hidden=least) for site, block in blocks.items()}


def load(path: Path, model: keras.Model, with_head: bool) -> list[str]:
    """Load a file into the network that it was saved from, and return its class names."""
    import safetensors

    with safetensors.safe_open(path, "numpy") as file:
        for key, variable in _variables(model, with_head).items():
            variable.assign(file.get_tensor(key))
        return list(json.loads(file.metadata()["class_names"]))


def save(model: keras.Model, context: str | None, class_names: list[str], run: Any) -> None:
    """Put a trained network in the package, with a record of its `run`.

    A network of over a million weights has its kernels rounded to float16, to keep the package
    small. `load` widens them again.
    """
    import safetensors.numpy

    path = FOLDER / f"{model.name}-{context or 'plain'}{_SUFFIX}"
    arrays = {key: np.array(variable.numpy()) for key, variable in _variables(model).items()}
    if model.count_params() > 1e6:
        arrays |= {key: array.astype("float16") for key, array in arrays.items() if array.ndim > 1}
    metadata = {"class_names": json.dumps(class_names), "run": json.dumps(run)}
    metadata["min_hidden"] = str(max(getattr(layer, "min_hidden", 1) for layer in model.layers))
    with _files.atomic(path) as partial:
        partial.write_bytes(safetensors.numpy.save(arrays, metadata))


def _variables(model: keras.Model, with_head: bool = True) -> dict[str, keras.Variable]:
    layers = weighted_layers(model, with_head)
    return {f"{layer.name}/{w.name}": w for layer in layers for w in layer.weights}
