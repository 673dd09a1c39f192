"""Narrowing the recommended block until it costs little beside its host."""

from collections.abc import Sequence

import keras

from keras_ctx._ops.tensors import Shape
from keras_ctx.layers import WideMSCAM
from keras_ctx.surgery import graph, sites
from keras_ctx.surgery.arithmetic import multiply_adds

_SHARE = 0.25
_CHANNELS = (128, 96, 64, 48, 32, 24, 16, 12, 8, 4, 2, 1)
_USUAL_SIDE = 224  # stands in for an unknown height or width


def within_budget(model: keras.Model, names: Sequence[str]) -> dict[str, keras.Layer]:
    """Return a block for each site, with the widest branch at which all add a quarter or less."""
    calls = graph.trace_at(model, _USUAL_SIDE).calls
    host = sum(
        multiply_adds(call.operation, _for_one(call.parents[0].shape), _for_one(call.shape))
        for call in calls
        if graph.has_weights(call) and call.parents and not graph.has_graph(call.operation)
    )
    maps = {}
    for name in names:
        site = sites.named(calls, name)
        shape = _for_one(site.shape) if len(site.shape) == 4 else (1, 1, 1, 1)  # refused later
        is_last = sites.data_format(site, calls) == "channels_last"
        maps[name] = shape if is_last else (1, *shape[2:], shape[1])
    for most in _CHANNELS:
        blocks = {
            name: WideMSCAM(width=min(1.0, most / shape[3]), data_format="channels_last")
            for name, shape in maps.items()
        }
        if sum(blocks[name].multiply_adds(maps[name]) for name in maps) <= _SHARE * host:
            break
    return blocks


def _for_one(shape: Shape) -> Shape:
    return (1, *(size or 1 for size in shape[1:]))
