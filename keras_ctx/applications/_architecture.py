"""What a backbone tells the shared assembly about itself."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from keras_ctx.applications._parts import classifier
from keras_ctx.layers._tensors import Tensor


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A plain network, the source of its weights, and the papers' sites in it."""

    name: str
    body: Callable[[Tensor, bool], Tensor]
    """Takes the scaled images and whether the stem is small. Gives the last feature map."""
    stage_ends: Sequence[str]
    sites: Mapping[str, Mapping[str, Mapping[str, Any]]] = dataclasses.field(default_factory=dict)
    """For each block that does not go at the stage ends: its sites, and its options at each."""
    grids_follow_maps: bool = False
    """Whether C3 takes each map's own size where that is known, in place of the site's grid."""
    head: Callable[[Tensor, Tensor, int, Any], Tensor] = lambda x, _, *rest: classifier(x, *rest)
    """Takes the last feature map, the images, the class count and the activation."""
    size: int = 224
    classes: int = 1000
    standardizes: bool = True
    """Whether RGB is standardised with ImageNet's statistics, rather than scaled to [-1, 1]."""
    load_imagenet: Callable[[keras.Model, bool], None] | None = None
    """Loads the published weights into the plain model: the body, and the head if asked."""
    has_imagenet_head: bool = True
