"""The steps that every constructor shares: inputs, scaling, head, weights and blocks."""

import dataclasses
import inspect
import os
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_ctx import _checks
from keras_ctx._ops.tensors import Shape, Tensor
from keras_ctx.applications import _cifar100, _weight_files
from keras_ctx.applications._architecture import Architecture
from keras_ctx.applications._parts import channel_axis
from keras_ctx.surgery.card import Card
from keras_ctx.surgery.copying import rewire
from keras_ctx.surgery.insertion import BlockLike, Sites, new_blocks, template

_IMAGENET_MEAN = 255 * np.array([0.485, 0.456, 0.406])
_IMAGENET_DEVIATION = 255 * np.array([0.229, 0.224, 0.225])
_SMALL_IMAGE = 64
_PUBLISHED = {"imagenet": ("ImageNet", "imagenet"), "cifar100": ("CIFAR-100", "small")}  # and stem
_POOLING = {"avg": layers.GlobalAveragePooling2D, "max": layers.GlobalMaxPooling2D}


def assemble(
    architecture: Architecture,
    include_top: bool = True,
    weights: str | os.PathLike[str] | None = "default",
    input_tensor: Tensor | None = None,
    input_shape: Shape | None = None,
    pooling: str | None = None,
    classes: int | None = None,
    classifier_activation: Any = "softmax",
    name: str | None = None,
    *,
    context: BlockLike | None = None,
    context_after: Sites | None = None,
    stem: str | None = None,
) -> keras.Model:
    """The model takes RGB in 0-255 and scales it inside.

    Args:
        include_top: Whether to end in the classifier.
        weights: `"imagenet"`, `"cifar100"`, `None`, or the path of a `.weights.h5` or `.keras`
            file. The default is `"imagenet"` where such weights exist. They leave the blocks as
            the identity. The CIFAR-100 weights are in the package, and their blocks are trained.
            A file gives the network that was saved, with its stem and its blocks.
        input_tensor: A Keras tensor to take the images from.
        input_shape: Without the batch axis. Any channel count works without published weights.
        pooling: `"avg"`, `"max"` or `None`, applied when `include_top` is false.
        classes: Defaults to the count that the weights have, or 1000. Another count puts a new
            head on the pretrained body.
        classifier_activation: `None` gives logits.
        name: The model's name.
        context: A block's name, or any layer that keeps a map's shape, to put at the paper's sites.
        context_after: Other sites, in any form that `insert_blocks` takes.
        stem: `"imagenet"` or `"small"`. Small is the default for inputs of 64 pixels or less,
            unless ImageNet weights are asked for.

    Example:

    >>> model = applications.ResNet20(classes=10, context="c3")
    >>> model.output_shape
    (None, 10)
    """
    _checks.flag("include_top", include_top)
    _checks.choice("pooling", pooling, (None, *_POOLING))
    _checks.choice("stem", stem, (None, "imagenet", "small"))
    if context is not None or not (context_after is None or isinstance(context_after, dict)):
        template(context)  # refuse a mistyped block before any download
    if weights == "default":
        weights = "imagenet" if architecture.load_imagenet else None
    packaged = None
    if weights == "cifar100":
        packaged = _cifar100.find(architecture.name, context, context_after)
        architecture = dataclasses.replace(
            architecture, size=_cifar100.SIDE, classes=_cifar100.CLASSES
        )
    file = None if weights in (None, *_PUBLISHED) else _weight_files.WeightFile(weights)
    if classes is None:
        classes = (file and file.classes) or architecture.classes
    classes = _checks.integer("classes", classes)

    images = _images(architecture, input_tensor, input_shape, include_top)
    sides = images.shape[1:3] if channel_axis() == -1 else images.shape[2:]
    if isinstance(weights, str) and weights in _PUBLISHED:
        stem = _published_stem(architecture, weights, images, stem)
    is_small = max(side or architecture.size for side in sides) <= _SMALL_IMAGE
    usual = "small" if is_small else "imagenet"
    stem = file.stem(architecture.stem_is_in_weights, stem, usual) if file else stem or usual

    # The model is first built on an input of its own, so that loading and insertion reach only it.
    inputs = (
        images if input_tensor is None else keras.Input(batch_shape=images.shape, name="images")
    )
    x = architecture.body(_scale(inputs, architecture, stem), stem == "small")
    if include_top:
        x = architecture.head(x, inputs, classes, classifier_activation)
    elif pooling:
        x = _POOLING[pooling](name=f"{pooling}_pool")(x)
    model = keras.Model(inputs, x, name=name or architecture.name)

    card = Card()
    if weights == "imagenet" and architecture.load_imagenet:
        with_head = include_top and classes == 1000 and architecture.has_imagenet_head
        architecture.load_imagenet(model, with_head)
        card = architecture.imagenet_card if with_head else card
    if file and not file.blocks:
        file.load_into(model)
    if file and file.blocks:
        context_after = file.templates(model, context, context_after)
    if packaged and context:
        context_after = _cifar100.templates(packaged, model, context)
    if context is not None or context_after is not None:
        model = rewire(model, new_blocks(model, context, context_after))
    if file and file.blocks:
        file.load_into(model)
    if file and include_top:
        card = file.card
    if packaged:
        with_head = include_top and classes == _cifar100.CLASSES
        names = _cifar100.load(packaged, model, with_head)
        card = Card("classification", names) if with_head else card
    model = model if input_tensor is None else rewire(model, source=images)
    if input_tensor is None or model.inputs[0] is images:  # other layers may change the pixels
        card.give(model)
    elif card.class_names:
        Card(class_names=card.class_names).give(model)
    return model


def constructor(name: str, summary: str, architecture: Architecture) -> Callable[..., keras.Model]:
    """Return `assemble` for one architecture, as a documented public function."""

    def build(*args: Any, **kwargs: Any) -> keras.Model:
        return assemble(architecture, *args, **kwargs)

    shared = list(inspect.signature(assemble).parameters.values())[1:]
    weights = "imagenet" if architecture.load_imagenet else None
    parameters = [p.replace(default=weights) if p.name == "weights" else p for p in shared]
    build.__signature__ = inspect.Signature(parameters, return_annotation=keras.Model)  # type: ignore[attr-defined]
    build.__name__ = build.__qualname__ = name
    build.__module__ = "keras_ctx.applications"
    build.__doc__ = f"{summary}\n\n{inspect.getdoc(assemble)}"
    return build


def _images(
    architecture: Architecture, tensor: Tensor | None, shape: Any, fixed_size: bool
) -> Tensor:
    if tensor is not None and not keras.backend.is_keras_tensor(tensor):
        _checks.reject(
            "input_tensor", "a symbolic Keras tensor, such as `keras.Input(...)`", tensor
        )
    if tensor is not None and shape is not None and tuple(shape) != tensor.shape[1:]:
        _checks.reject("input_shape", f"that of `input_tensor`, {tensor.shape[1:]}", shape)
    last = channel_axis() == -1
    if tensor is not None:
        shape = tensor.shape[1:]
    elif shape is None:
        side = architecture.size if fixed_size else None
        shape = (side, side, 3) if last else (3, side, side)
    if not isinstance(shape, list | tuple) or len(shape) != 3 or not shape[-1 if last else 0]:
        axes = "height, width, channels" if last else "channels, height, width"
        _checks.reject("input_shape", f"({axes}), with a known number of channels", shape)
    return keras.Input(shape, name="images") if tensor is None else tensor


def _published_stem(
    architecture: Architecture, weights: str, images: Tensor, stem: str | None
) -> str:
    """Return the stem that published weights need, having checked the request against them."""
    source, trained_stem = _PUBLISHED[weights]
    if weights == "imagenet" and architecture.load_imagenet is None:
        expected = f"None or a path, as no ImageNet weights exist for this {architecture.name}"
        _checks.reject("weights", expected, "imagenet")
    if images.shape[channel_axis()] != 3:
        _checks.reject("input_shape", f"an RGB shape with {source} weights", images.shape[1:])
    if stem not in (None, trained_stem):
        _checks.reject("stem", f"{trained_stem!r} with {source} weights", stem)
    return trained_stem


def _scale(images: Tensor, architecture: Architecture, stem: str) -> Tensor:
    name = "scaling" if architecture.stem_is_in_weights else _weight_files.STEM_MARKS[stem]
    if architecture.standardizes and images.shape[channel_axis()] == 3:
        # A Normalization layer's statistics would become extra inputs of an ONNX export.
        shape = (3,) if channel_axis() == -1 else (3, 1, 1)
        scale, offset = 1 / _IMAGENET_DEVIATION, -_IMAGENET_MEAN / _IMAGENET_DEVIATION
        return layers.Rescaling(*(x.reshape(shape).tolist() for x in (scale, offset)), name=name)(
            images
        )
    return layers.Rescaling(1 / 127.5, -1.0, name=name)(images)
