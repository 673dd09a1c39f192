"""Labelled images from TFDS, folders, `.npz` files and arrays, and their augmentation."""

from keras_ctx.data._batches import Augmentation, plain_batch, training_batch
from keras_ctx.data._dataset import Dataset, Split
from keras_ctx.data._folders import image_files
from keras_ctx.data._images import UnreadableImage, read_images
from keras_ctx.data._load import load

__all__ = [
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
