"""What a backbone tells the shared assembly about itself."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras

from keras_ctx._ops.tensors import Tensor
from keras_ctx.applications._parts import classifier
from keras_ctx.surgery.card import Card


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A plain network and the source of its weights."""

    name: str
    body: Callable[[Tensor, bool], Tensor]
    """Takes the scaled images and whether the stem is small. Gives the last feature map."""
    head: Callable[[Tensor, Tensor, int, Any], Tensor] = lambda x, _, *rest: classifier(x, *rest)
    """Takes the last feature map, the images, the class count and the activation."""
    size: int = 224
    classes: int = 1000
    standardizes: bool = True
    """Whether RGB is standardised with ImageNet's statistics, rather than scaled to [-1, 1]."""
    load_imagenet: Callable[[keras.Model, bool], None] | None = None
    """Loads the published weights into the plain model: the body, and the head if asked."""
    has_imagenet_head: bool = True
    imagenet_card: Card = dataclasses.field(default_factory=Card)
    """How the publisher of those weights reads images."""
    stem_is_in_weights: bool = True
    """Whether the two stems' kernels differ, at 7 and 3 wide. If not, a name tells them apart."""
