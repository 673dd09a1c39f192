"""Every use of Keras's private API. Nothing imports `keras.src`."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import keras

from keras_ctx import _backend

TRAINING_STATE = frozenset(
    [
        "optimizer",
        "stop_training",
        "stop_evaluating",
        "stop_predicting",
        "history",
        "_compile_loss",
        "_compile_metrics",
        "_compile_config",
        "_loss_tracker",
        "_compiled_trainable_state",
        "_eval_epoch_iterator",
        "_jax_state",
        "_jax_state_synced",
        "_initial_step",
        "_default_save_signature",
    ]
)
"""The attributes that compiling and running add to a model."""


def function_of(model: keras.Model) -> Any:
    """Return the object that holds a model's graph, if it has one."""
    return model._functional if isinstance(model, keras.Sequential) else model


def inputs_of(model: keras.Model) -> Any:
    """Return the model's symbolic inputs, in the structure that it takes them."""
    return function_of(model)._inputs_struct


def outputs_of(model: keras.Model) -> Any:
    return function_of(model)._outputs_struct


def nodes_of(model: keras.Model) -> Iterator[Any]:
    """Yield the calls in a model's own graph, in the order they run."""
    by_depth = function_of(model)._nodes_by_depth
    for depth in sorted(by_depth, reverse=True):
        yield from (node for node in by_depth[depth] if not node.is_input)


def source_of(tensor: keras.KerasTensor) -> keras.Operation:
    return tensor._keras_history.operation


def detach(operation: keras.Operation) -> keras.Operation:
    """Make `operation` forget its calls, so that `.output` will be that of its next one."""
    operation._inbound_nodes.clear()
    operation._outbound_nodes.clear()
    return operation


def all_layers(layer: keras.Layer, recursive: bool = True) -> list[keras.Layer]:
    """Return `layer` and every layer inside it, outermost first."""
    return list(layer._flatten_layers(recursive=recursive))


def lambda_output_shape(layer: keras.layers.Lambda) -> Any:
    return layer._output_shape


def keeps_automatic_config(get_config: Callable[..., Any]) -> Callable[..., Any]:
    """Let Keras go on saving a subclass's constructor arguments, though its base adds to them."""
    get_config._is_default = True  # type: ignore[attr-defined]
    return get_config


def mark_as_rising(metric: keras.metrics.Metric) -> None:
    """Tell callbacks with `mode="auto"` that more is better."""
    metric._direction = "up"


def adam_moments(optimizer: keras.optimizers.Adam, index: int) -> tuple[Any, Any]:
    return optimizer._momentums[index], optimizer._velocities[index]


class GroupedUpdates:
    """Lets an optimizer update several variables in one call. `update_step` must take them too."""

    def group_of(self, variable: keras.Variable) -> Hashable | None:
        raise NotImplementedError

    def update_group(self, gradients: Any, variables: Any, learning_rate: Any) -> None:
        raise NotImplementedError

    def _backend_update_step(self, grads: Any, variables: Any, learning_rate: Any) -> None:
        groups: dict[Hashable, tuple[list[Any], list[Any]]] = {None: ([], [])}
        for gradient, variable in zip(grads, variables, strict=True):
            # A TensorFlow strategy sums the replicas' gradients later, and updates one by one.
            key = None if _backend.in_strategy() else self.group_of(variable)
            gradients, members = groups.setdefault(key, ([], []))
            gradients.append(gradient)
            members.append(variable)
        super()._backend_update_step(*groups.pop(None), learning_rate)  # type: ignore[misc]
        for group in groups.values():
            self.update_group(*group, learning_rate)
