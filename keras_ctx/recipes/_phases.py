"""A recipe as one or two phases, each with its own trainable layers and optimizer."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator

import keras

from keras_ctx.layers import MSCAM, MSSAM, Block, ContextAwareResidual
from keras_ctx.recipes._optimizers import SGD, Muon, Schedule
from keras_ctx.recipes._recipe import Recipe
from keras_ctx.recipes._relative_adam import RelativeAdam
from keras_ctx.surgery import graph

_FULL_RATE_DEPTH = 4
_NARROWABLE = (MSCAM, MSSAM, ContextAwareResidual)


@dataclasses.dataclass(frozen=True)
class Phase:
    recipe: Recipe
    start: int
    end: int
    head_only: bool

    def optimizer(self, steps_per_epoch: int, model: keras.Model) -> keras.optimizers.Optimizer:
        """Return the optimizer for the variables of `model` that are trainable now."""
        recipe, steps = self.recipe, (self.end - self.start) * steps_per_epoch
        peak = recipe.head_learning_rate if self.head_only else recipe.learning_rate
        drops = recipe.drops and [(epoch - self.start) * steps_per_epoch for epoch in recipe.drops]
        rate = Schedule(peak, steps, round(recipe.warmup * steps), drops)
        if recipe.optimizer == "adam":
            return self._adam(rate, model)
        shared = rate, recipe.momentum, recipe.nesterov, recipe.weight_decay
        if recipe.optimizer == "muon":
            return Muon(
                *shared,
                kernel_rate=recipe.kernel_rate / recipe.learning_rate,
                kernel_momentum=recipe.muon_momentum,
                kernels=recipe.muon_kernels,
            )
        return SGD(*shared)

    def _adam(self, rate: Schedule, model: keras.Model) -> RelativeAdam:
        recipe, blocks = self.recipe, _blocks(model)
        opens_gates = self.head_only or recipe.head_throughout
        keeps_head_rate = recipe.head_throughout and not self.head_only and graph.has_graph(model)
        head = _head(model) if keeps_head_rate else set()

        # Changes to maps in series compound. A narrowed block has three such maps.
        depth = sum(
            3 if isinstance(block, _NARROWABLE) and block.width < 1 else 1 for block in blocks
        )

        def places(variables: Iterable[keras.Variable]) -> list[int]:
            wanted = set(map(id, variables))
            return [i for i, v in enumerate(model.trainable_variables) if id(v) in wanted]

        return RelativeAdam(
            rate,
            recipe.momentum,
            weight_decay=recipe.weight_decay or None,
            head_only=self.head_only,
            in_blocks=places(v for block in blocks for v in block.weights),
            gates=places(b.identity_gate for b in blocks if b.identity_start and opens_gates),
            head=places(v for x in graph.all_layers(model) if id(x) in head for v in x.weights),
            head_ratio=recipe.head_learning_rate / recipe.learning_rate,
            block_share=_FULL_RATE_DEPTH / max(depth, _FULL_RATE_DEPTH),
        )

    @contextlib.contextmanager
    def freezing(self, model: keras.Model) -> Iterator[None]:
        """Freeze what this phase does not train. It never opens a layer that is already frozen."""
        head = _head(model) if self.head_only else set()
        in_blocks = {id(part) for block in _blocks(model) for part in graph.all_layers(block)}
        frozen = [
            layer
            for layer in graph.all_layers(model)
            if layer.trainable and layer.weights and id(layer) not in in_blocks
            if (self.recipe.freeze_norm and isinstance(layer, keras.layers.BatchNormalization))
            or (self.head_only and id(layer) not in head and len(graph.all_layers(layer)) == 1)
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


def _blocks(model: keras.Model) -> list[Block]:
    return [layer for layer in graph.all_layers(model) if isinstance(layer, Block)]


def _head(model: keras.Model) -> set[int]:
    """Return the `id` of each layer after the last feature map, and of the last with weights.

    Our own networks name their heads' layers.
    """

    def is_flat(call: graph.Call) -> bool:
        return len(call.shape) < 3

    every, outputs = graph.trace(model)
    calls = [call for call in graph.walk_back(outputs, is_flat) if is_flat(call)]
    calls += graph.walk_back(outputs, lambda call: not graph.has_weights(call))
    calls += [call for call in every if call.operation.name.startswith("predictions_")]
    layers = [
        c.operation for c in calls if graph.has_weights(c) and not graph.has_graph(c.operation)
    ]
    return {id(part) for layer in layers for part in graph.all_layers(layer)}
