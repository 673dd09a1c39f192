"""Configs of layers whose constructors do not pass Keras's own arguments on."""

import inspect
from typing import Any

_OF_EVERY_LAYER = ("name", "trainable", "dtype")


def accepted(kind: type, config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` without those of Keras's own entries that the class would refuse."""
    parameters = inspect.signature(kind.__init__).parameters  # type: ignore[misc]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return config
    return {k: v for k, v in config.items() if k in parameters or k not in _OF_EVERY_LAYER}
