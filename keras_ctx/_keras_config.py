"""Configs of layers whose constructors do not pass Keras's own arguments on."""

import functools
import inspect
from typing import Any

_OF_EVERY_LAYER = ("name", "trainable", "dtype")


def accepted(kind: Any, config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` without those of Keras's own entries that the class would refuse."""
    return {key: value for key, value in config.items() if key not in _refused(kind)}


@functools.cache
def _refused(kind: Any) -> frozenset[str]:
    parameters = inspect.signature(kind.__init__).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return frozenset(() if takes_any else _OF_EVERY_LAYER) - set(parameters)
