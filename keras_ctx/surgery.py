"""Insert context blocks into a trained model without changing its predictions."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import keras

from keras_ctx import _checks, _graph, _sites
from keras_ctx._copy import copy_model, from_config
from keras_ctx._graph import Call
from keras_ctx.layers import BLOCKS, Block

BlockLike: TypeAlias = str | keras.Layer
Sites: TypeAlias = str | Iterable[str] | Mapping[str, BlockLike] | Callable[[keras.Layer], bool]


def insert_blocks(
    model: keras.Model, block: BlockLike | None, after: Sites | None = None
) -> keras.Model:
    """Return an uncompiled copy of `model` with a new block after each site.

    The blocks start as the identity, so the predictions are unchanged. They are trainable, frozen
    layers stay frozen, and `model` is left as it was. Each block is named `<site>_<block>`.

    Args:
        model: A Functional or Sequential model, nested to any depth.
        block: `"c3"`, `"mscam"`, `"mssam"`, `"context_aware"`, `"se"` or `"cbam"`, or a layer
            whose settings each new block copies. It may be `None` if `after` is a dict.
        after: Layer names, `{name: block}`, or a predicate on layers. Where nested models repeat
            a name, give its path, as in `"backbone/conv1"`. `None` takes `find_sites(model)`.

    Raises:
        ValueError: If a site is unknown, ambiguous or not a feature map, if there are no sites,
            or if the model is subclassed.
    """
    return copy_model(model, after=new_blocks(model, block, after))


def new_blocks(
    model: keras.Model, block: BlockLike | None, after: Sites | None
) -> dict[_graph.Place, keras.Layer]:
    """Return a built block for each site. The arguments are those of `insert_blocks`."""
    traced = _graph.trace(model)
    calls = traced.calls
    if after is None:
        after = _default_sites(model, traced)
    if isinstance(after, Mapping):
        wanted = [(name, template(block if b is None else b)) for name, b in after.items()]
    else:
        shared = template(block)
        wanted = [(name, shared) for name in _names(calls, after)]
    if not wanted:
        _checks.reject("after", "a selection of at least one layer", after)

    times_called = _graph.times_called(model)
    taken = {call.operation.name for call in calls}
    blocks: dict[_graph.Place, keras.Layer] = {}
    for name, layer in wanted:
        if not isinstance(name, str):
            _checks.reject("after", "layer names, a dict of them or a predicate", after)
        site = _sites.named(calls, name)
        if times_called[site.place] > 1:
            raise ValueError(
                f"The site {name!r} is ambiguous: that layer is called {times_called[site.place]} "
                "times. Name a layer that is called once."
            )
        if site.place in blocks:
            raise ValueError(f"The site {name!r} is listed twice.")
        blocks[site.place] = _new_block(layer, site, _sites.data_format(site, calls), taken)
    return blocks


def find_sites(model: keras.Model) -> list[str]:
    """Return the sites that `insert_blocks` picks by itself.

    They are the last feature map of each resolution on the main path. That leaves out the input,
    1x1 maps, the inside of residual branches, and a dense model's class scores.
    """
    return _default_sites(model, _graph.trace(model))


def template(block: BlockLike | None) -> keras.Layer:
    """Return the layer that a block's name, or a layer, stands for."""
    if isinstance(block, keras.Layer):
        return block
    if not isinstance(block, str) or block not in BLOCKS:
        _checks.reject("block", f"a layer instance or one of {', '.join(map(repr, BLOCKS))}", block)
    return BLOCKS[block]()


def _default_sites(model: keras.Model, traced: _graph.Trace) -> list[str]:
    for call in traced.calls:
        is_opaque = isinstance(call.operation, keras.Model) and not _graph.has_graph(call.operation)
        if is_opaque and any(len(parent.shape) == 4 for parent in call.parents):
            raise ValueError(
                f"Cannot look for sites inside {call.path!r}, a subclassed model. "
                "Name the sites outside it with `after`."
            )
    ends = _sites.resolution_ends(model, traced)
    if not ends:
        raise ValueError(f"The model {model.name!r} has no feature map larger than 1x1.")
    return [_sites.shortest_name(traced.calls, call) for call in ends]


def _names(calls: list[Call], after: Sites) -> list[str]:
    if isinstance(after, keras.Layer) or not (callable(after) or isinstance(after, Iterable)):
        _checks.reject("after", "layer names, a dict of them or a predicate", after)
    if not callable(after):
        return [after] if isinstance(after, str) else list(after)
    return [
        _sites.shortest_name(calls, call)
        for call in {call.place: call for call in calls}.values()
        if isinstance(call.operation, keras.Layer)
        and not isinstance(call.operation, keras.layers.InputLayer)
        and not _graph.has_graph(call.operation)
        and after(call.operation)
    ]


def _new_block(layer: keras.Layer, site: Call, data_format: str, taken: set[str]) -> keras.Layer:
    """Return a block like `layer`, built for the site, under a name that it adds to `taken`."""
    takes_leading_axes = isinstance(layer, Block) and layer.takes_leading_axes
    is_map = len(site.shape) == 4 or (len(site.shape) > 4 and takes_leading_axes)
    if not is_map or "float" not in site.output.dtype:
        raise ValueError(
            f"Expected the site {site.path!r} to give one float feature map, with a batch, height, "
            f"width and channels. Received: {site.output}"
        )
    stem = f"{site.operation.name}_{getattr(layer, 'key', type(layer).__name__.lower())}"
    names = (f"{stem}_{number}" if number > 1 else stem for number in itertools.count(1))
    name = next(name for name in names if name not in taken)
    taken.add(name)
    dtype = site.output.dtype
    config = layer.get_config()
    config |= {
        "name": name,
        "trainable": True,
        "dtype": f"mixed_{dtype}" if "16" in dtype else dtype,
    }
    if "data_format" in config:
        config["data_format"] = data_format
    block = from_config(layer, config)
    if isinstance(block, Block):
        block.build(site.shape)  # a nested model may not know the size that it is called on
    elif (shape := block(keras.Input(batch_shape=site.shape, dtype=dtype)).shape) != site.shape:
        raise ValueError(
            f"Expected the block to keep the shape {site.shape} at {site.path!r}. Received: {shape}"
        )
    return block
