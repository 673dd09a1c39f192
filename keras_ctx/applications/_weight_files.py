"""Loading a user's own weights, after checking that they belong to the model.

Keras matches a file's layers to a model's by class and order alone, so it would load a block into
one of the same shape at another site. The file also records each layer's name, which tells.
"""

import contextlib
import io
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

import h5py
import keras
from keras.src.utils.naming import to_snake_case

from keras_ctx import _checks
from keras_ctx.applications._parts import HEAD, weighted_layers
from keras_ctx.layers import BLOCKS


class WeightFile:
    """A `.weights.h5` or `.keras` file, and the layers with weights that it holds."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        if not isinstance(path, str | os.PathLike) or not Path(path).is_file():
            _checks.reject("weights", "'imagenet', 'cifar100', None or an existing file", path)
        self.path = Path(path)
        self.names: set[str] = set()
        self.has_blocks = False
        self.classes: int | None = None
        kinds = tuple(to_snake_case(block.__name__) for block in BLOCKS.values())
        with self._errors(), h5py.File(self._source(), "r") as file:
            for kind, group in file["layers"].items():
                variables = group["vars"]
                if len(variables):
                    self.names.add(variables.attrs["name"])
                    self.has_blocks |= kind.startswith(kinds)
                    if variables.attrs["name"].startswith(HEAD):
                        self.classes = variables["0"].shape[-1]

    def load_into(self, model: keras.Model) -> None:
        names = {layer.name for layer in weighted_layers(model)}
        missing, extra = names - self.names, self.names - names
        if missing or any(not name.startswith(HEAD) for name in extra):
            raise ValueError(
                f"{self.path} is for another architecture or other sites. Only in the model: "
                f"{_few(missing)}. Only in the file: {_few(extra)}."
            )
        with self._errors():
            model.load_weights(self.path)

    def _source(self) -> Path | io.BytesIO:
        if self.path.suffix != ".keras":
            return self.path
        with zipfile.ZipFile(self.path) as archive:
            return io.BytesIO(archive.read("model.weights.h5"))

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyError, zipfile.BadZipFile) as error:
            raise ValueError(
                f"{self.path} is damaged, or is not a Keras 3 file: {error}"
            ) from error
        except ValueError as error:
            raise ValueError(f"{self.path} does not fit this model: {error}") from error


def _few(names: set[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return (", ".join(sorted(names)[:5]) or "none") + more
