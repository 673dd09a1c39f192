"""Between images, which are (N, H, W, C) in 0-255, and what one model takes and gives."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ctx import _backend, _checks
from keras_ctx.surgery import ends, graph
from keras_ctx.surgery.card import PIXELS, Card

type ModelLike = keras.Model | str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Calling it puts images in a model's layout and range."""

    is_channels_first: bool
    range: tuple[Any, Any] = PIXELS

    @classmethod
    def of(cls, model: keras.Model, input_range: Any = None) -> "Inputs":
        return cls(
            graph.data_format(model) == "channels_first", known_range(model, input_range) or PIXELS
        )

    def __call__(self, images: np.ndarray) -> np.ndarray:
        if self.range != PIXELS:
            black, white = (np.asarray(end, "float32") for end in self.range)
            images = images * ((white - black) / 255) + black
        return images.transpose(0, 3, 1, 2) if self.is_channels_first else images

    def image_shape(self, batch_shape: tuple[Any, ...]) -> tuple[Any, Any, Any]:
        """Return the (H, W, C) of a batch in the model's layout."""
        _, a, b, c = batch_shape
        return (b, c, a) if self.is_channels_first else (a, b, c)


def opened(model: ModelLike) -> keras.Model:
    if isinstance(model, keras.Model):
        return model
    if not isinstance(model, str | os.PathLike):
        _checks.reject("model", "a Keras model or its file", model)
    if not Path(model).expanduser().exists():
        raise FileNotFoundError(f"There is no model at {model}.")
    return keras.saving.load_model(Path(model).expanduser(), compile=False)


def known_range(model: keras.Model, given: Any) -> tuple[Any, Any] | None:
    """Return the range of pixels that `model` takes, if its graph, its card or the user says."""
    if given is not None:
        try:
            black, white = np.broadcast_arrays(*(np.asarray(end, float) for end in given))
            is_valid = black.ndim < 2 and (black < white).all() and np.isfinite(white - black).all()
        except (TypeError, ValueError):
            is_valid = False
        if not is_valid:
            _checks.reject("input_range", "(black, white): numbers, or one for each channel", given)
        given = black.tolist(), white.tolist()
    scales = ends.scales_pixels(model)
    if scales and given is not None and np.max(given[1]) < 16:
        _checks.reject("input_range", "(0, 255), as the model scales its input itself", given)
    card = Card.of(model)
    return given or (card.input_range if card.task or scales else None)


def output_shapes(model: keras.Model, sample: np.ndarray) -> Any:
    """Return the shape of each of the model's outputs, having checked that it takes `sample`.

    One output gives one shape. None has a batch axis.
    """
    shape = sample.shape
    declared = [x.shape for x in model.inputs] if graph.has_graph(model) else [shape]
    fits = len(declared) == 1 and len(declared[0]) == len(shape)
    if not fits or any(a not in (None, b) for a, b in zip(declared[0][1:], shape[1:], strict=True)):
        raise ValueError(
            f"Expected the model to take the data's images, of shape {shape[1:]}: build it with "
            "`input_shape=dataset.image_shape`, or load the data with `image_size`. "
            f"Received a model that takes {declared}."
        )
    if graph.has_graph(model):
        outputs = graph.trace(model, lambda _: shape).outputs
        shapes = [
            x.shape[1:] for call in dict.fromkeys(outputs) for x in keras.tree.flatten(call.output)
        ]
    else:
        shapes = [output.shape[1:] for output in _backend.predict_once(model, sample)]
    return shapes[0] if len(shapes) == 1 else shapes
