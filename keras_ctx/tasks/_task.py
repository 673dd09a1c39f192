"""What `data` and `recipes` ask of a task. They name none, so a new one is one subclass."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import keras
import numpy as np

from keras_ctx import _checks
from keras_ctx.surgery import ends
from keras_ctx.surgery.card import Card
from keras_ctx.tasks._evaluation import Evaluation

type Box = tuple[float, float, float, float]  # left, top, right, bottom
type Size = tuple[int, int]

TASKS: dict[str, type["Task"]] = {}
"""Each task by its name, which is that of its class in lower case."""


class Frame(NamedTuple):
    """How an image of a batch was made: `box` of the source, resized, shifted and then flipped."""

    shape: Size
    box: Box
    """It may reach past the source, where the image is padded."""
    size: Size
    shift: tuple[int, int] = (0, 0)
    flipped: bool = False
    photo: Callable[[], np.ndarray] | None = None
    """Reads the source, if `predict` was given its file."""

    def placement(self, shape: Size) -> tuple[np.ndarray, np.ndarray]:
        """Return the image's corner and one pixel's size, both (down, across), before any flip.

        They are in the pixels of a label of `shape`, which covers the source.
        """
        left, top, right, bottom = self.box
        scale = np.divide(shape, self.shape)
        step = np.divide((bottom - top, right - left), self.size) * scale
        return np.multiply((top, left), scale) - np.multiply(self.shift, step), step


class Judged(NamedTuple):
    """A batch of a model's outputs, with the labels and the frames of its images."""

    outputs: Any
    labels: Any
    frames: Sequence[Frame]


@dataclasses.dataclass(frozen=True)
class Task:
    """A kind of label, and all that follows from it.

    Attributes:
        class_names: One for each class, in the order of their numbers.
        outputs: What the model gives, such as `"logits"` or `"softmax"`. `for_model` sets it.
    """

    class_names: list[str] = dataclasses.field(repr=False)
    outputs: str | None = None

    name: ClassVar[str]
    titles: ClassVar[dict[str, str]]
    """The heading of each metric. The first is the one that models are compared by."""
    takes: ClassVar[tuple[str, ...]] = ("logits", "softmax", "log_softmax")
    """The outputs that it can train and read."""
    needs_every_class: ClassVar[bool] = True
    """Whether a class with nothing to train on is an error."""
    activation: ClassVar[str] = "softmax"
    """What a new model for it should end in."""
    picture_names: ClassVar[tuple[str, ...]] = ()
    has_one_winner: ClassVar[bool] = False
    """Whether an image's answer is the best of a row of `log_probabilities`."""
    pads: ClassVar[bool] = False
    """Whether the model sees all of an image, padded, in place of its centre."""

    def __init_subclass__(cls) -> None:
        if not cls.__name__.startswith("_"):
            cls.name = cls.__name__.lower()
            TASKS[cls.name] = cls

    # Labels

    def counts(self, labels: Any) -> np.ndarray:
        """Return how many examples each class has."""
        raise NotImplementedError

    def strata(self, labels: Any) -> np.ndarray:
        """Return a number for each image. A hold-out takes the same share of each number."""
        return np.zeros(len(labels), int)

    def renumbered(self, labels: Any, numbers: np.ndarray, classes: int) -> Any:
        """Return the labels with class i as class `numbers[i]`, of `classes`."""
        raise NotImplementedError

    def box(self, shape: Size, size: Size, crop: float) -> Box | None:
        """Return the part of an image that the model sees, or None for its centre."""
        return whole(shape, size) if self.pads else None

    def targets(self, labels: Any, frames: Sequence[Frame], size: Size) -> np.ndarray:
        """Return what the loss takes for a batch. Every batch of a size has the same shape."""
        raise NotImplementedError

    # Models

    @classmethod
    def class_count(cls, model: keras.Model, shapes: Any) -> int:
        """Return how many classes a model with outputs of these shapes has."""
        if not isinstance(shapes, tuple) or len(shapes) != 1:
            raise ValueError(
                f"Expected one row of scores for each image. Received shapes {shapes}."
            )
        return int(shapes[0])

    @classmethod
    def is_implied(cls, model: keras.Model, sample: np.ndarray, shapes: Any) -> bool:
        """Whether the graph of a model that carries no task shows that it does this one."""
        return False

    def for_model(
        self, model: keras.Model, sample: np.ndarray, shapes: Any, outputs: str | None = None
    ) -> Self:
        """Return the task as `model` does it, having checked that it can.

        Args:
            sample: A batch of the model's inputs.
            shapes: Those of the model's outputs for it, without the batch axis.
            outputs: What the model gives, for when its graph cannot say.
        """
        _checks.choice("outputs", outputs, (None, *ends.KINDS))
        self._check_shapes(shapes, sample)
        read = ends.scores(model, sample.shape[1:]).kind
        if read and outputs and read != outputs:
            _checks.reject("outputs", f"{read!r}, which the model's graph ends in", outputs)
        kind = read or outputs or Card.of(model).outputs
        if kind is None:
            raise ValueError(
                f"Cannot tell from the graph of {model.name!r} what its outputs are. Pass "
                f"`outputs=` as one of {', '.join(map(repr, ends.KINDS))}."
            )
        return self._with_outputs(kind, shapes)

    def recipe(self, is_pretrained: bool) -> str:
        """Return the name of the recipe to take when none is given."""
        return "finetune" if is_pretrained else "fast"

    def trainer(self, model: keras.Model) -> keras.Model:
        """Return the model to compile and fit. It has the variables of `model`, in their order."""
        return model

    def objective(self, smoothing: float, class_weights: list[float] | None) -> dict[str, Any]:
        """Return the loss and the metrics, as arguments of `compile`."""
        raise NotImplementedError

    def class_weights(
        self, class_weight: Any, labels: Any, balance: float = 0.0
    ) -> list[float] | None:
        """Return the weight of each class, from `fit`'s argument and the training labels.

        With no argument, the balanced weights are raised to the power `balance`.
        """
        if class_weight is None:
            return list(map(float, self._balanced(labels) ** balance)) if balance else None
        if class_weight == "balanced":
            return list(map(float, self._balanced(labels)))
        if not isinstance(class_weight, Mapping):
            _checks.reject("class_weight", "'balanced', or a dict by class", class_weight)
        numbers: dict[Any, int] = {name: number for number, name in enumerate(self.class_names)}
        is_numbered = all(map(str.isdigit, numbers)) and any(
            int(n) != i for n, i in numbers.items()
        )
        if not is_numbered:  # or else 2 could be the class "2" or the third class
            numbers |= {number: number for number in range(len(self.class_names))}
        weights = [1.0] * len(self.class_names)
        for key, weight in class_weight.items():
            if key not in numbers:
                kinds = "names, as strings" if is_numbered else "names or numbers"
                raise ValueError(
                    f"Expected the keys of `class_weight` to be class {kinds}. Received: {key!r}."
                    + _checks.suggestion(str(key), self.class_names)
                )
            weights[numbers[key]] = _checks.number("class_weight", weight, "[0, inf)")
        return weights

    # Results

    def decode(self, outputs: Any, frames: Sequence[Frame], top: int) -> list[Any]:
        """Return what `predict` gives for each image of a batch."""
        raise NotImplementedError

    def log_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def agreement(self, first: np.ndarray, second: np.ndarray) -> float:
        """Return the share of the predictions that two batches of outputs have in common."""
        return float(np.mean(self._choices(first) == self._choices(second)))

    def records(self, answer: Any) -> list[dict[str, Any]]:
        """Return one of `decode`'s answers as rows of a table."""
        return [{"class": name, "probability": chance} for name, chance in answer]

    def pictures(self, answer: Any) -> Iterator[np.ndarray]:
        """Yield an image of one of `decode`'s answers for each of `picture_names`."""
        yield from ()

    def judge(self, batches: Iterable[Judged]) -> Evaluation:
        """Return the results on a whole split."""
        raise NotImplementedError

    def _choices(self, outputs: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _check_shapes(self, shapes: Any, sample: np.ndarray) -> None:
        raise NotImplementedError

    def _with_outputs(self, kind: str, shapes: Any) -> Self:
        if kind not in self.takes:
            others = [
                n for n, task in TASKS.items() if task is not type(self) and kind in task.takes
            ]
            other = "" if self.pads else f", or pass `task={others[0]!r}`"
            raise ValueError(
                f"Expected a model for {self.name} to end in logits or a {self.activation}. "
                f"Received one that ends in {kind}. Change its last activation, as with "
                f"`classifier_activation={self.activation!r}`{other}."
            )
        return dataclasses.replace(self, outputs=kind)

    def _balanced(self, labels: Any) -> np.ndarray:
        counts = self.counts(labels)
        return np.asarray(counts.sum() / len(counts) / np.maximum(counts, 1))


def named(task: str) -> type[Task]:
    """Return the class of the task with this name."""
    return TASKS[_checks.choice("task", task, TASKS)]


def implied(model: keras.Model, sample: np.ndarray, shapes: Any) -> str:
    """Return the name of the task that the graph implies, for a model that carries none."""
    shown = (name for name, task in TASKS.items() if task.is_implied(model, sample, shapes))
    return next(shown, "classification")


def whole(shape: Size, size: Size) -> Box:
    """Return the box that holds all of an image, padded below or to the right to suit `size`."""
    step = max(shape[0] / size[0], shape[1] / size[1])
    return 0, 0, step * size[1], step * size[0]
