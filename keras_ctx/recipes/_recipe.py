"""Recipes: how to train, as plain data."""

import dataclasses
from typing import Any

from keras_ctx import _checks
from keras_ctx.data import Augmentation
from keras_ctx.recipes._optimizers import MUON_KERNELS


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A training schedule. Copy and change one with `recipes.get(name, **changes)`.

    Attributes:
        epochs: The length of the run, `head_epochs` included.
        batch_size: Images per step, over all devices.
        optimizer: `"sgd"` (PyTorch's), `"muon"` (on kernels, with SGD on the rest) or `"adam"`.
        learning_rate: The peak rate. Adam takes it as a fraction of each kernel's size.
        momentum: SGD's momentum, or Adam's first decay.
        nesterov: Whether SGD looks ahead.
        weight_decay: Added to the gradient by SGD, and decoupled by Adam.
        muon_learning_rate: The peak rate of the kernels that Muon trains. By default it follows
            `learning_rate`, at `muon_ratio` times that.
        drops: Epochs after which the rate is divided by 10. `None` lets it fall linearly to zero.
        warmup: The share of the steps over which the rate first rises.
        label_smoothing: The probability spread evenly over all classes.
        augmentation: Random changes to each training image.
        validation_crop: The central fraction of each side that validation and prediction see.
        head_epochs: Epochs at the start in which only the head and the blocks train. The rest of
            the run then has a schedule of its own.
        head_learning_rate: The peak rate in those epochs, always an absolute one.
        freeze_norm: Whether batch norm keeps its statistics, scale and offset throughout.
        muon_momentum: The Nesterov momentum of the kernels that Muon trains.
        muon_kernels: Which those are: `"3x3"`, or `"all"` in convolutions and blocks. See `Muon`.
        muon_ratio: Their rate, as a multiple of `learning_rate`.
        head_throughout: Whether, under Adam, the head keeps `head_learning_rate` and gates go on
            opening while the body trains. It takes the place of a phase for the head.
        balance: The power of the balanced class weights to use, if `fit` is given none.
    """

    epochs: int
    batch_size: int = 128
    optimizer: str = "sgd"
    learning_rate: float = 0.1
    momentum: float = 0.9
    nesterov: bool = False
    weight_decay: float = 0.0
    muon_learning_rate: float | None = None
    drops: tuple[int, ...] | None = None
    warmup: float = 0.0
    label_smoothing: float = 0.0
    augmentation: Augmentation = dataclasses.field(default_factory=Augmentation)
    validation_crop: float = 1.0
    head_epochs: int = 0
    head_learning_rate: float = 3e-3
    freeze_norm: bool = False
    muon_momentum: float = 0.8
    muon_kernels: str = "3x3"
    muon_ratio: float = 0.6
    head_throughout: bool = False
    balance: float = 0.0

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            "epochs": _checks.integer("epochs", self.epochs),
            "batch_size": _checks.integer("batch_size", self.batch_size),
            "head_epochs": _checks.integer("head_epochs", self.head_epochs, least=0),
            "nesterov": _checks.flag("nesterov", self.nesterov),
            "head_throughout": _checks.flag("head_throughout", self.head_throughout),
            "freeze_norm": _checks.flag("freeze_norm", self.freeze_norm),
            **{name: _checks.number(name, getattr(self, name), r) for name, r in _RANGES.items()},
        }
        if self.muon_learning_rate is not None:
            _checks.number("muon_learning_rate", self.muon_learning_rate, "(0, inf)")
        if self.drops is not None:
            checked["drops"] = _checks.integers("drops", self.drops) if self.drops != () else ()
        _checks.choice("optimizer", self.optimizer, ("sgd", "muon", "adam"))
        _checks.choice("muon_kernels", self.muon_kernels, MUON_KERNELS)
        if not isinstance(self.augmentation, Augmentation):
            _checks.reject("augmentation", "a `data.Augmentation`", self.augmentation)
        if self.head_epochs > self.epochs:
            _checks.reject("head_epochs", f"at most `epochs`, {self.epochs}", self.head_epochs)
        vars(self).update(checked)

    @property
    def fine_tunes(self) -> bool:
        """Whether it treats the body as trained already."""
        return bool(self.head_epochs or self.freeze_norm or self.head_throughout)

    @property
    def kernel_rate(self) -> float:
        """The peak rate of the kernels that Muon trains."""
        return float(self.muon_learning_rate or f"{self.muon_ratio * self.learning_rate:.12g}")


_RANGES = {
    "learning_rate": "(0, inf)",
    "momentum": "[0, 1)",
    "weight_decay": "[0, inf)",
    "muon_ratio": "(0, inf)",
    "muon_momentum": "[0, 1)",
    "warmup": "[0, 1)",
    "balance": "[0, 1]",
    "label_smoothing": "[0, 1)",
    "validation_crop": "(0, 1]",
    "head_learning_rate": "(0, inf)",
}
_PAD_AND_FLIP = Augmentation(shift=4, flip="random")
_IMAGENET: dict[str, Any] = {
    "augmentation": Augmentation(flip="random", min_area=0.08),
    "validation_crop": 0.875,
}
_DENSE: dict[str, Any] = {"optimizer": "adam", "warmup": 0.05, "head_throughout": True}

RECIPES: dict[str, Recipe] = {
    "fast": Recipe(
        32,
        optimizer="muon",
        learning_rate=0.5,
        nesterov=True,
        weight_decay=1e-4,
        muon_ratio=0.05,
        muon_momentum=0.92,
        muon_kernels="all",
        warmup=0.1,
        label_smoothing=0.1,
        augmentation=Augmentation(shift=3, fill="reflect", flip="alternate"),
    ),
    "finetune": Recipe(
        10,
        batch_size=32,
        optimizer="adam",
        learning_rate=5e-3,
        warmup=0.1,
        label_smoothing=0.1,
        augmentation=Augmentation(flip="random", min_area=0.6),
        head_epochs=3,
        freeze_norm=True,
    ),
    "segment": Recipe(
        30,
        batch_size=4,
        learning_rate=1e-2,
        head_learning_rate=1e-3,
        balance=0.5,
        augmentation=Augmentation(flip="random", scale=(0.75, 1.5)),
        **_DENSE,
    ),
    "detect": Recipe(
        20,
        batch_size=4,
        learning_rate=3e-3,
        head_learning_rate=5e-4,
        augmentation=Augmentation(flip="random", scale=(0.8, 1.25)),
        freeze_norm=True,
        **_DENSE,
    ),
    "dense_from_scratch": Recipe(
        100,
        batch_size=8,
        learning_rate=3e-2,
        head_learning_rate=1e-3,
        augmentation=Augmentation(flip="random", scale=(0.75, 1.5)),
        **_DENSE,
    ),
    "c3_cifar": Recipe(160, weight_decay=1e-4, drops=(100, 140), augmentation=_PAD_AND_FLIP),
    "c3_imagenet": Recipe(90, 512, weight_decay=1e-4, drops=(30, 60), **_IMAGENET),
    "mscam_cifar10": Recipe(100, weight_decay=5e-4, drops=(30, 60, 90), augmentation=_PAD_AND_FLIP),
    "mscam_cifar100": Recipe(
        200, weight_decay=5e-4, drops=(60, 120, 180), augmentation=_PAD_AND_FLIP
    ),
    "mscam_tiny_imagenet": Recipe(
        100, 256, weight_decay=5e-4, drops=(30, 60, 90), augmentation=_PAD_AND_FLIP
    ),
    "mscam_imagenet": Recipe(100, 256, weight_decay=5e-4, drops=(30, 60, 90), **_IMAGENET),
}


def get(recipe: str | Recipe, **changes: Any) -> Recipe:
    """Return a recipe, given by name or as it is, with some fields changed.

    A change of `epochs` alone moves `drops` and `head_epochs` in proportion.

    Example:

    >>> recipes.get("c3_cifar", epochs=16).drops
    (10, 14)
    """
    if not isinstance(recipe, Recipe):
        recipe = RECIPES[_checks.choice("recipe", recipe, RECIPES)]
    ratio = _checks.integer("epochs", changes.get("epochs", recipe.epochs)) / recipe.epochs
    stretched: dict[str, Any] = {
        "drops": recipe.drops and tuple(max(1, round(ratio * epoch)) for epoch in recipe.drops),
        "head_epochs": recipe.head_epochs and max(1, round(ratio * recipe.head_epochs)),
    }
    return dataclasses.replace(recipe, **(stretched | changes))
