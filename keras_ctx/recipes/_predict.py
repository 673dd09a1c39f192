"""Classifying image files with a trained model."""

import os
from collections.abc import Iterable
from pathlib import Path

import keras
import numpy as np

from keras_ctx import _checks, applications, data
from keras_ctx.layers import Metadata
from keras_ctx.recipes._models import is_channels_first, is_probabilities

_LARGEST_BATCH = 32


def predict(
    model: keras.Model | str | os.PathLike[str],
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    top: int = 5,
    *,
    image_size: int | tuple[int, int] | None = None,
) -> dict[str, list[tuple[str, float]]]:
    """Return each file's likeliest (class name, probability), read as it was in training.

    Args:
        model: A model or its `.keras` file. Without saved class names, 1000 classes are taken to
            be ImageNet's, and any other count is numbered.
        paths: Image files, or folders of them.
        top: How many classes to list.
        image_size: Needed only if the model takes any size.
    """
    _checks.integer("top", top)
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    files = [
        f for p in given for f in (data.image_files(p) if Path(p).is_dir() else [os.fspath(p)])
    ]
    if not files:
        raise FileNotFoundError(f"There are no images in {list(map(str, given))}.")
    network: keras.Model = (
        model if isinstance(model, keras.Model) else keras.saving.load_model(model)
    )
    axes = (0, 3, 1, 2) if is_channels_first(network) else (0, 1, 2, 3)
    _, height, width, channels = (network.input_shape[axis] for axis in np.argsort(axes))
    if image_size is None and None in (height, width):
        _checks.reject("image_size", "given, because the model takes any size", image_size)
    metadata, classes = Metadata.of(network), network.output_shape[-1]
    numbers = None if classes == 1000 else list(map(str, range(classes)))
    names, crop = (metadata.class_names, metadata.crop) if metadata else (numbers, 1.0)

    # Every batch has one size, so that the model compiles once.
    batches = np.array_split(np.array(files, object), -(-len(files) // _LARGEST_BATCH))
    results = []
    for batch in batches:
        images = data.read_images(
            batch, image_size or (height, width), channels=channels, crop=crop
        )
        filled = np.resize(images, (len(batches[0]), *images.shape[1:])).transpose(axes)
        scores = np.asarray(network.predict_on_batch(filled), "float32")[: len(batch)]
        scores = scores if is_probabilities(scores) else keras.ops.softmax(scores)
        results += applications.decode_predictions(scores, top, names)
    return {file: [entry[1:] for entry in best] for file, best in zip(files, results, strict=True)}
