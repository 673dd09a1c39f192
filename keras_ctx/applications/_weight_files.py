"""Reading a user's own file for the network that it holds, and loading it.

Keras matches a file's layers to a model's by class and order alone, so it would load a block into
one of the same shape at another site, or a kernel into one with other strides. The file also
records each layer's name and each block's config, which tell.
"""

import contextlib
import io
import json
import math
import os
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import keras

from keras_ctx import _checks
from keras_ctx.applications._parts import HEAD, weighted_layers
from keras_ctx.layers import BLOCKS, C3
from keras_ctx.surgery.card import Card
from keras_ctx.surgery.copying import custom_objects, like
from keras_ctx.surgery.insertion import BlockLike, Sites, new_blocks, template

STEM_MARKS = {"small": "scaling_for_small_stem", "imagenet": "scaling_for_imagenet_stem"}
"""The name of the first layer, in a network whose two stems have the same weights."""

_CLASS_AND_CONFIG = ("module", "class_name", "registered_name", "config")
_NOT_SETTINGS = ("name", "trainable", "dtype", "data_format")


class _SavedBlock(NamedTuple):
    shapes: list[tuple[int, ...]]
    config: dict[str, Any] | None
    """As Keras serialises it. A `.weights.h5` file of format 1 has none."""


class WeightFile:
    """A `.weights.h5` or `.keras` file, and the layers that it holds."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        if not isinstance(path, str | os.PathLike) or not Path(path).is_file():
            _checks.reject("weights", "'imagenet', 'cifar100', None or an existing file", path)
        self.path = Path(path)
        self.shapes: dict[str, list[tuple[int, ...]]] = {}
        self.weighted: set[str] = set()
        self.blocks: dict[str, _SavedBlock] = {}
        with self._errors():
            source, self.configs = self._read()
            with h5py.File(source, "r") as file:
                for kind, group in file["layers"].items():
                    self._add(kind, group)
        heads = (shapes for name, shapes in self.shapes.items() if name.startswith(HEAD) and shapes)
        self.classes = next((shapes[0][-1] for shapes in heads), None)

    @property
    def card(self) -> Card:
        for config in self.configs.values():
            if config.get("registered_name") == "keras_ctx>Metadata":
                return Card(
                    class_names=config["config"]["class_names"], crop=config["config"]["crop"]
                )
        return next((c for c in map(Card.from_name, self.shapes) if c != Card()), Card())

    def stem(self, is_in_weights: bool, asked: str | None, usual: str) -> str:
        """Return the stem that was saved, having checked the one that was `asked` for."""
        first = "stem_conv" if "stem_conv" in self.shapes else "stem_conv1"
        saved = next((stem for stem, mark in STEM_MARKS.items() if mark in self.shapes), None)
        if is_in_weights and self.shapes.get(first):
            saved = "small" if self.shapes[first][0][0] == 3 else "imagenet"
        elif first in self.configs:
            saved = "small" if max(self.configs[first]["config"]["strides"]) == 1 else "imagenet"
        if saved and asked not in (None, saved):
            _checks.reject("stem", f"{saved!r}, which {self.path} was saved with", asked)
        if not saved and not asked and first in self.shapes:
            warnings.warn(
                f"{self.path} is too old to have recorded its stem. It is taken to be {usual!r}, "
                "the default at this size. Pass `stem=` as it was when the file was saved.",
                stacklevel=1,
            )
        return saved or asked or usual

    def templates(
        self, model: keras.Model, context: BlockLike | None, after: Sites | None
    ) -> dict[str, keras.Layer]:
        """Return the saved blocks by site, having checked any that were asked for against them."""
        asked = {}
        if context is not None or after is not None:
            asked = {block.name: block for block in new_blocks(model, context, after).values()}
            self._require_same(set(asked), set(self.blocks))
        layers, found = [layer.name for layer in model.layers], {}
        for name, saved in self.blocks.items():
            site = max((n for n in layers if name.startswith(f"{n}_")), key=len, default=None)
            if site is None or site in found or (saved.config is None and not asked):
                raise ValueError(
                    f"Cannot rebuild the block {name!r} of {self.path}. Pass the `context` that it "
                    "was built with, or open a .keras file with `keras.saving.load_model`."
                )
            found[site] = self._template(saved, asked.get(name), context)
        return found

    def load_into(self, model: keras.Model) -> None:
        names = {layer.name for layer in weighted_layers(model)}
        self._require_same(
            names, {n for n in self.weighted if n in names or not n.startswith(HEAD)}
        )
        with self._errors():
            model.load_weights(self.path)

    def _template(self, saved: _SavedBlock, asked: Any, context: BlockLike | None) -> keras.Layer:
        if saved.config is None:
            return _fitted(asked, saved.shapes, context)
        with custom_objects(asked):
            config = {key: saved.config[key] for key in _CLASS_AND_CONFIG}
            try:
                block = keras.saving.deserialize_keras_object(config)
            except TypeError as error:
                raise ValueError(
                    f"{self.path} has a block of an unknown class. Pass one as `context`."
                ) from error
        if isinstance(context, keras.Layer) and type(context) in BLOCKS.values():
            own, usual, theirs = (x.get_config() for x in (context, type(context)(), block))
            for key in own.keys() - set(_NOT_SETTINGS):
                if usual[key] != own[key] != theirs[key]:
                    raise ValueError(
                        f"{self.path} has blocks with {key}={theirs[key]}, not {own[key]}."
                    )
        return block

    def _add(self, kind: str, group: h5py.Group) -> None:
        variables = group["vars"]
        name = variables.attrs["name"]
        self.shapes[name] = [
            variables[str(i)].shape for i in range(len(variables)) if str(i) in variables
        ]
        if group.visititems(
            lambda path, item: (
                (isinstance(item, h5py.Dataset) and not path.endswith("config")) or None
            )
        ):
            self.weighted.add(name)
        if "config" in variables:
            self.blocks[name] = _SavedBlock(
                self.shapes[name], json.loads(variables["config"][()].tobytes())
            )
        elif kind.replace("_", "").startswith(tuple(b.__name__.lower() for b in BLOCKS.values())):
            self.blocks[name] = _SavedBlock(self.shapes[name], self.configs.get(name))

    def _require_same(self, in_model: set[str], in_file: set[str]) -> None:
        if in_model != in_file:
            raise ValueError(
                f"{self.path} is for another architecture or other sites. Only in the model: "
                f"{_few(in_model - in_file)}. Only in the file: {_few(in_file - in_model)}."
            )

    def _read(self) -> tuple[Path | io.BytesIO, dict[str, Any]]:
        """Return the weights, and each layer's config by name if the file has them."""
        if self.path.suffix != ".keras":
            return self.path, {}
        with zipfile.ZipFile(self.path) as archive:
            layers = json.loads(archive.read("config.json"))["config"].get("layers", ())
            configs = {layer["config"].get("name"): layer for layer in layers}
            return io.BytesIO(archive.read("model.weights.h5")), configs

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


def _fitted(asked: Any, shapes: list[tuple[int, ...]], context: BlockLike | None) -> keras.Layer:
    """Return a block of format 1, which has the papers' widths, from the shapes of its weights."""
    changes: dict[str, Any] = {"min_hidden": 1} if hasattr(asked, "min_hidden") else {}
    sets_grid = getattr(context and template(context), "grid", None) is not None
    if isinstance(asked, C3) and shapes and len(shapes[0]) == 2 and not sets_grid:
        cells, (height, width) = shapes[0][0], asked.grid
        side = math.isqrt(
            cells * height // width
        )  # the image's proportions are taken to be the same
        if side and side * side * width == cells * height:
            changes["grid"] = side, cells // side
    return like(asked, **changes)


def _few(names: set[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return (", ".join(sorted(names)[:5]) or "none") + more
