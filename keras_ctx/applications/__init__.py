"""Every network in the papers, each with any block through `context=`."""

from collections.abc import Callable

import keras

from keras_ctx.applications._decode import class_names, decode_predictions, default_names
from keras_ctx.applications._deeplab import DeepLabV2
from keras_ctx.applications._faster_rcnn import FasterRCNN
from keras_ctx.applications._mobilenet import MobileNet
from keras_ctx.applications._resnet import (
    CifarResNet,
    ResNet18,
    ResNet20,
    ResNet34,
    ResNet50,
    ResNet56,
    ResNet101,
    ResNet110,
    WideResNet,
)
from keras_ctx.applications._squeezenet import SqueezeNet
from keras_ctx.applications._xception import Xception

CLASSIFIERS: dict[str, Callable[..., keras.Model]] = {
    "resnet18": ResNet18,
    "resnet34": ResNet34,
    "resnet50": ResNet50,
    "resnet101": ResNet101,
    "resnet20": ResNet20,
    "resnet56": ResNet56,
    "resnet110": ResNet110,
    "wide_resnet": WideResNet,
    "mobilenet": MobileNet,
    "xception": Xception,
    "squeezenet": SqueezeNet,
}
"""Each image classifier by the name that `recipes.compare` and the programs take."""

__all__ = [
    "CLASSIFIERS",
    "CifarResNet",
    "DeepLabV2",
    "FasterRCNN",
    "MobileNet",
    "ResNet18",
    "ResNet20",
    "ResNet34",
    "ResNet50",
    "ResNet56",
    "ResNet101",
    "ResNet110",
    "SqueezeNet",
    "WideResNet",
    "Xception",
    "class_names",
    "decode_predictions",
    "default_names",
]
