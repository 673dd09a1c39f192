"""A recipe as one or two phases, each with its own trainable layers, optimizer and loss."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from keras_ctx import _graph
from keras_ctx.layers import Block
from keras_ctx.layers._tensors import Tensor
from keras_ctx.recipes._optimizers import SGD, Muon, RelativeAdam, Schedule
from keras_ctx.recipes._recipe import Recipe


@dataclasses.dataclass(frozen=True)
class Phase:
    recipe: Recipe
    start: int
    end: int
    head_only: bool

    def optimizer(self, steps_per_epoch: int) -> keras.optimizers.Optimizer:
        recipe, steps = self.recipe, (self.end - self.start) * steps_per_epoch
        peak = recipe.head_learning_rate if self.head_only else recipe.learning_rate
        drops = recipe.drops and [(epoch - self.start) * steps_per_epoch for epoch in recipe.drops]
        rate = Schedule(peak, steps, round(recipe.warmup * steps), drops)
        if recipe.optimizer == "adam":
            adam = keras.optimizers.Adam if self.head_only else RelativeAdam
            return adam(rate, recipe.momentum, weight_decay=recipe.weight_decay or None)
        shared = rate, recipe.momentum, recipe.nesterov, recipe.weight_decay
        if recipe.optimizer == "muon":
            return Muon(
                *shared,
                kernel_rate=recipe.muon_learning_rate / recipe.learning_rate,
                kernel_momentum=recipe.muon_momentum,
                kernels=recipe.muon_kernels,
            )
        return SGD(*shared)

    @contextlib.contextmanager
    def freezing(self, model: keras.Model) -> Iterator[None]:
        """Freeze what this phase does not train. It never opens a layer that is already frozen."""
        head = _head(model) if self.head_only else set()
        frozen = [
            layer
            for layer in _graph.all_layers(model)
            if layer.trainable and layer.weights and len(_graph.all_layers(layer)) == 1
            if (self.recipe.freeze_norm and isinstance(layer, keras.layers.BatchNormalization))
            or (self.head_only and id(layer) not in head and not isinstance(layer, Block))
        ]
        flags = [(variable, variable.trainable) for layer in frozen for variable in layer.weights]
        for layer in frozen:
            layer.trainable = False
        try:
            yield
        finally:
            for layer in frozen:
                layer.trainable = True
            for variable, trainable in flags:
                variable.trainable = trainable


def phases(recipe: Recipe) -> list[Phase]:
    both = (
        Phase(recipe, 0, recipe.head_epochs, True),
        Phase(recipe, recipe.head_epochs, recipe.epochs, False),
    )
    return [phase for phase in both if phase.start < phase.end]


def objective(from_logits: bool, classes: int, smoothing: float) -> dict[str, Any]:
    """Return the loss and the metrics, as arguments of `compile`."""
    return {
        "loss": CrossEntropy(from_logits, smoothing),
        "weighted_metrics": [
            keras.metrics.SparseCategoricalAccuracy(name="top1"),
            keras.metrics.SparseTopKCategoricalAccuracy(min(5, classes), name="top5"),
        ],
    }


@keras.saving.register_keras_serializable(package="keras_ctx")
class CrossEntropy(keras.losses.Loss):
    """Cross-entropy on integer labels, with label smoothing, which Keras's sparse loss lacks."""

    def __init__(self, from_logits: bool, smoothing: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.from_logits, self.smoothing = from_logits, smoothing

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        # Keras's floor of 1e-7 would stop the gradient of the worst mistakes.
        logs = ops.log_softmax(y_pred) if self.from_logits else ops.log(y_pred + 1e-30)
        classes = y_pred.shape[-1]
        labels = ops.one_hot(ops.cast(ops.reshape(y_true, (-1,)), "int32"), classes)
        return -ops.sum(((1 - self.smoothing) * labels + self.smoothing / classes) * logs, axis=-1)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "from_logits": self.from_logits,
            "smoothing": self.smoothing,
        }


def _head(model: keras.Model) -> set[int]:
    """Return the `id` of each layer after the last feature map, and of the last with weights."""

    def is_flat(call: _graph.Call) -> bool:
        return len(call.shape) < 3

    outputs = _graph.trace(model).outputs
    calls = [call for call in _graph.walk_back(outputs, is_flat) if is_flat(call)]
    calls += _graph.walk_back(outputs, lambda call: not _graph.has_weights(call))
    layers = [
        c.operation for c in calls if _graph.has_weights(c) and not _graph.has_graph(c.operation)
    ]
    return {id(part) for layer in layers for part in _graph.all_layers(layer)}
