"""The papers' sites in this package's networks, which are known by the names of their layers."""

import collections
import re
from typing import Any

import keras

from keras_ctx.layers import C3, RoIAlign, SqueezeExcite, WideMSCAM
from keras_ctx.surgery.graph import Call

Options = dict[str, Any]

OWN_NAME = re.compile(r"(stem|stage\d|fire\d|predictions)_.*")


def paper_sites(calls: list[Call], block: keras.Layer | None) -> dict[Call, Options]:
    """Return a block's sites, and its options at each, in any of our networks among `calls`."""
    models: dict[int, dict[str, Call]] = collections.defaultdict(dict)
    for call in calls:
        models[call.place[0]].setdefault(call.operation.name, call)
    return {
        named[name]: options
        for named in models.values()
        if {"stem_out", "stage1_out"} <= named.keys() and {"stem_bn", "stem_bn1"} & named.keys()
        for name, options in _by_name(named, block).items()
    }


def _by_name(named: dict[str, Call], block: keras.Layer | None) -> dict[str, Options]:
    if isinstance(getattr(named.get("regions"), "operation", None), RoIAlign):
        return {"regions": {}}
    if isinstance(block, WideMSCAM):
        return {n: {} for n in named if re.fullmatch(r"(stage\d(_block\d+)?|fire\d)_out", n)}
    last = 2 if "fire2_out" in named else 4  # SqueezeNet has no block at its end
    ends = [name for stage in range(1, last + 1) if (name := f"stage{stage}_out") in named]
    branches = [name for name in named if re.fullmatch(r"stage\d_block\d+_branch", name)]
    is_dilated = any(max(getattr(c.operation, "dilation_rate", [1])) > 1 for c in named.values())
    if branches and isinstance(block, SqueezeExcite):
        return {name: {"reduction": 16 if len(ends) == 4 else 8} for name in branches}
    if branches and isinstance(block, C3) and len(ends) == 3:
        return {"stem_out": {"grid": 16}, "stage1_out": {"grid": 16}, "stage2_out": {"grid": 8}}
    if branches and isinstance(block, C3) and len(ends) == 4 and not is_dilated:
        grids = {f"stage{stage}_block1_out": grid for stage, grid in ((2, 28), (3, 14), (4, 7))}
        # These are the maps' own sizes at 224 pixels. At another known size, the maps' own serve.
        return {n: {"grid": g} if None in named[n].shape[1:] else {} for n, g in grids.items()}
    return {name: {} for name in ends}
