"""Labelled images from folders, tables, TFDS and arrays, and their augmentation."""

from keras_ctx.data._images import PADDING, UnreadableImage
from keras_ctx.data._listing import image_files
from keras_ctx.data.batches import Augmentation, plain_batch, training_batch
from keras_ctx.data.dataset import Dataset, Split
from keras_ctx.data.loading import load
from keras_ctx.data.reading import read_images

__all__ = [
    "PADDING",
    "Augmentation",
    "Dataset",
    "Split",
    "UnreadableImage",
    "image_files",
    "load",
    "plain_batch",
    "read_images",
    "training_batch",
]
