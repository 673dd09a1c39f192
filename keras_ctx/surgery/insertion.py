"""Insert context blocks into a trained model without changing its predictions."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras

from keras_ctx import _checks
from keras_ctx.layers import BLOCKS, Block, Gated, WideMSCAM
from keras_ctx.surgery import graph, sites
from keras_ctx.surgery.budget import within_budget
from keras_ctx.surgery.copying import copy_model, like, set_policy
from keras_ctx.surgery.graph import Call
from keras_ctx.surgery.paper_sites import OWN_NAME, paper_sites

type BlockLike = str | keras.Layer
type Sites = str | Iterable[str] | Mapping[str, BlockLike] | Callable[[keras.Layer], bool]


def insert_blocks(
    model: keras.Model, block: BlockLike | None, after: Sites | None = None
) -> keras.Model:
    """Return an uncompiled copy of `model` with a new block after each site.

    The blocks start as the identity, so the predictions are unchanged. They are trainable, frozen
    layers stay frozen, and `model` is left as it was. Each block is named `<site>_<block>`.

    Args:
        model: A Functional or Sequential model, nested to any depth.
        block: `"mscam_wide"`, `"c3"`, `"mscam"`, `"mssam"`, `"context_aware"`, `"se"` or
            `"cbam"`, or any layer that keeps a map's shape. Each new block copies its settings,
            not its weights. It may be `None` if `after` is a dict.
        after: Layer names, `{name: block}`, or a predicate on layers. Where nested models repeat
            a name, give its path, as in `"backbone/conv1"`. The default is `find_sites`.

    Raises:
        ValueError: If a site is unknown, ambiguous or not a feature map, if there are no sites,
            if the model is subclassed, or if a layer cannot be copied exactly.

    Example:

    >>> model = applications.ResNet20(classes=10)
    >>> aware = insert_blocks(model, "mscam", after=["stage3_out"])
    >>> images = keras.random.uniform((2, 32, 32, 3), 0, 255)
    >>> bool(keras.ops.all(aware(images) == model(images)))
    True
    """
    copy = copy_model(model, after=new_blocks(model, block, after))
    if hasattr(copy, "preprocess_samples") and model.compiled:  # a KerasHub task comes compiled
        copy.compile(**keras.saving.deserialize_keras_object(model.get_compile_config()))
    return copy


def new_blocks(
    model: keras.Model, block: BlockLike | None, after: Sites | None
) -> dict[graph.Place, keras.Layer]:
    """Return a built block for each site. The arguments are those of `insert_blocks`."""
    traced = graph.trace(model)
    calls = traced.calls
    if after is None:
        after = default_blocks(model, traced, block)
    if isinstance(after, Mapping):
        asked = [(name, block if own is None else own) for name, own in after.items()]
    else:
        template(block)
        asked = [(name, block) for name in _names(calls, after)]
    if not asked:
        _checks.reject("after", "a selection of at least one layer", after)
    if not all(isinstance(name, str) for name, _ in asked):
        _checks.reject("after", "layer names, a dict of them or a predicate", after)
    wide = [name for name, own in asked if own == WideMSCAM.key]
    narrowed = within_budget(model, wide) if wide else {}
    wanted = [(name, narrowed.get(name) or template(own)) for name, own in asked]

    times_called = graph.times_called(model)
    taken = {call.operation.name for call in calls}
    blocks: dict[graph.Place, keras.Layer] = {}
    for name, layer in wanted:
        site = sites.named(calls, name)
        if times_called[site.place] > 1:
            raise ValueError(
                f"The site {name!r} is ambiguous: that layer is called {times_called[site.place]} "
                "times. Name a layer that is called once."
            )
        if site.place in blocks:
            raise ValueError(f"The site {name!r} is listed twice.")
        blocks[site.place] = _new_block(layer, site, sites.data_format(site, calls), taken)
    return blocks


def find_sites(model: keras.Model, block: BlockLike | None = None) -> list[str]:
    """Return the sites that `insert_blocks` picks by itself.

    In this package's networks they are the papers' sites for `block`, as with `context=`. In any
    other they are the last feature map of each stay at a resolution, on the main path. That leaves
    out the input, 1x1 maps, residual branches, expansions and a dense model's class scores.
    `"mscam_wide"` also goes after each residual unit.

    Example:

    >>> find_sites(applications.ResNet20(), "c3")
    ['stem_out', 'stage1_out', 'stage2_out']
    """
    return list(
        _default_sites(model, graph.trace(model), None if block is None else template(block))
    )


def template(block: BlockLike | None) -> Block:
    """Return the block that a name or a layer stands for."""
    if isinstance(block, keras.Layer):
        return block if isinstance(block, Block) else Gated(block)
    if not isinstance(block, str) or block not in BLOCKS:
        _checks.reject("block", f"a layer instance or one of {', '.join(map(repr, BLOCKS))}", block)
    return BLOCKS[block]()


def default_blocks(
    model: keras.Model, traced: graph.Trace, block: BlockLike | None
) -> dict[str, keras.Layer]:
    """Return the template for each default site. `traced` is the model's trace."""
    layer = template(block)
    found = _default_sites(model, traced, layer)
    if block == WideMSCAM.key:
        return within_budget(model, list(found))

    def at(options: dict[str, Any]) -> keras.Layer:
        # A template keeps what it sets. A block given by name takes all the site's options.
        unset = {
            k: v for k, v in options.items() if isinstance(block, str) or getattr(layer, k) is None
        }
        return like(layer, **unset) if unset else layer

    return {name: at(options) for name, options in found.items()}


def _default_sites(
    model: keras.Model, traced: graph.Trace, block: keras.Layer | None
) -> dict[str, dict[str, Any]]:
    for call in traced.calls:
        is_opaque = isinstance(call.operation, keras.Model) and not graph.has_graph(call.operation)
        if is_opaque and any(len(parent.shape) == 4 for parent in call.parents):
            raise ValueError(
                f"Cannot look for sites inside {call.path!r}, a subclassed model. "
                "Name the sites outside it with `after`."
            )
    found = paper_sites(traced.calls, block)
    foreign = (
        c for c in traced.calls if len(c.shape) == 4 and graph.has_weights(c) and not _is_ours(c)
    )
    if not found or any(foreign):
        ends = sites.resolution_ends(model, traced, with_units=isinstance(block, WideMSCAM))
        found |= {call: {} for call in ends if not (found and _is_ours(call))}
    if not found:
        raise ValueError(f"The model {model.name!r} has no feature map larger than 1x1.")
    return {sites.shortest_name(traced.calls, call): options for call, options in found.items()}


def _is_ours(call: Call) -> bool:
    return bool(OWN_NAME.fullmatch(call.operation.name)) or graph.has_graph(call.operation)


def _names(calls: list[Call], after: Sites) -> list[str]:
    if isinstance(after, keras.Layer) or not (callable(after) or isinstance(after, Iterable)):
        _checks.reject("after", "layer names, a dict of them or a predicate", after)
    if not callable(after):
        return [after] if isinstance(after, str) else list(after)
    return [
        sites.shortest_name(calls, call)
        for call in {call.place: call for call in calls}.values()
        if isinstance(call.operation, keras.Layer)
        and not isinstance(call.operation, keras.layers.InputLayer)
        and not graph.has_graph(call.operation)
        and after(call.operation)
    ]


def _new_block(layer: Block, site: Call, data_format: str, taken: set[str]) -> Block:
    """Return a block like `layer`, built for the site, under a name that it adds to `taken`."""
    is_map = len(site.shape) == 4 or (len(site.shape) > 4 and layer.takes_leading_axes)
    if not is_map or "float" not in site.output.dtype:
        raise ValueError(
            f"Expected the site {site.path!r} to give one float feature map, with a batch, height, "
            f"width and channels. Received: {site.output}"
        )
    stem = f"{site.operation.name}_{layer.key}"
    names = (f"{stem}_{number}" if number > 1 else stem for number in itertools.count(1))
    name = next(name for name in names if name not in taken)
    taken.add(name)
    changes: dict[str, Any] = {"name": name, "data_format": data_format}
    try:
        if isinstance(layer, Gated) and "data_format" in layer.layer.get_config():
            changes["layer"] = like(layer.layer, data_format=data_format)
        block = like(layer, **changes)
    except (NotImplementedError, TypeError) as error:
        raise ValueError(
            f"Cannot make a block like {layer.key!r}: its `get_config` does not return all that "
            f"its constructor needs. {error}"
        ) from error
    policy = f"mixed_{site.output.dtype}" if "16" in site.output.dtype else site.output.dtype
    set_policy(block, policy)
    block.build(site.shape)  # a nested model may not know the size that it is called on
    set_policy(block, policy)  # and so do the sublayers that `build` made
    if not layer.trainable:
        block.trainable = True
    return block
