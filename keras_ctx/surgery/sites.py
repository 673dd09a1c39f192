"""Finding places in a model: by name, and the last feature map of each resolution."""

import collections
import math
from collections.abc import Hashable, Iterable
from typing import Any

import keras
from keras import layers
from keras.activations import linear

from keras_ctx import _checks
from keras_ctx.layers import Block
from keras_ctx.surgery import graph
from keras_ctx.surgery.graph import Call

_PROBE_SIDE = 512  # stands in for an unknown height or width
_BORDERS = (layers.ZeroPadding2D, layers.Cropping2D)
_LINEAR = (layers.BatchNormalization, layers.Add, layers.Dropout, layers.Identity, Block)
_ACTIVATIONS = (layers.Activation, layers.ReLU, layers.LeakyReLU)
_PREDICTING = {"linear", "softmax", "sigmoid", "log_softmax"}


def lookup[Key: Hashable](paths: Iterable[tuple[Key, str]], name: str) -> Key:
    """Return the one key whose path a layer name, or a path such as "backbone/conv1", refers to."""
    known = [(key, f"/{path}") for key, path in paths]
    is_from_top = name.startswith("/")
    matches = [(k, p) for k, p in known if (p == name if is_from_top else p.endswith(f"/{name}"))]
    if not matches:
        near = dict.fromkeys(p[1:] if "/" in name else p.rpartition("/")[2] for _, p in known)
        raise ValueError(f"The model has no layer named {name!r}.{_checks.suggestion(name, near)}")
    if len({key for key, _ in matches}) > 1:
        listed = ", ".join(dict.fromkeys(repr(path) for _, path in matches))
        raise ValueError(f"The name {name!r} is ambiguous. Use one of the paths {listed}.")
    return matches[0][0]


def named(calls: list[Call], name: str) -> Call:
    """Return the first call of the layer that `name` refers to."""
    if all(call.operation.name != name for call in calls):
        _refuse_hidden(calls, name)
    place = lookup(((call.place, call.path) for call in calls), name)
    return next(call for call in calls if call.place == place)


def shortest_name(calls: list[Call], call: Call) -> str:
    """Return the name by which `named` finds `call`."""
    alike = {other.place for other in calls if other.operation.name == call.operation.name}
    return str(call.operation.name) if len(alike) == 1 else "/" + call.path


def data_format(call: Call, calls: list[Call]) -> str:
    """Return the layout of a call's output: that of the nearest layer before it to have one."""
    while True:
        order = tuple(getattr(call.operation, "dims", None) or ())
        if order in ((2, 3, 1), (3, 1, 2)):  # a Permute between the two layouts
            return "channels_last" if order == (2, 3, 1) else "channels_first"
        if getattr(call.operation, "data_format", None):
            return str(call.operation.data_format)
        if not call.parents:
            return graph.data_format(*(other.operation for other in calls))
        call = call.parents[0]


def resolution_ends(
    model: keras.Model, traced: graph.Trace | None = None, with_units: bool = False
) -> list[Call]:
    """Return the last feature map of each stay at a resolution, in the order they run.

    `traced` is the model's trace, if the caller has it. It serves if the input's size is known.
    `with_units` adds the end of each residual unit on the main path.
    """
    if traced is None or any(None in x.shape[1:] for x in model.inputs):
        traced = graph.trace_at(model, _PROBE_SIDE)
    calls, outputs = traced
    flow, predictions = _flow(calls, outputs), _predictions(outputs)
    times_called, stays = graph.times_called(model), collections.defaultdict(list)
    for call, stay in _stays(calls).items():
        passes_through = isinstance(call.operation, (*_BORDERS, layers.InputLayer))
        if not passes_through and not graph.has_graph(call.operation):
            stays[stay].append(call)

    ends: list[Call] = []
    for (_, enlargements), maps in stays.items():
        # A residual branch carries half the flow of the path that it leaves, so it drops out.
        strongest = max(flow[call] for call in maps)
        main = {c for c in maps if flow[c] > 0.501 * strongest and times_called[c.place] == 1}
        main = main - predictions or (main if len(stays) == 1 else set())
        if enlargements and not any(_has_kernel(c.operation) for c in set(maps) - predictions):
            continue  # it is only a larger view of the stay before
        ends += _unit_ends(main) if with_units else []
        for end in main.difference(graph.walk_back(p for call in main for p in call.parents)):
            narrow = _before_expansion(end)
            ends.append(narrow if narrow and times_called[narrow.place] == 1 else end)
    return list({call.place: call for call in calls if call in ends}.values())


def _unit_ends(maps: set[Call]) -> list[Call]:
    """Return each sum of two maps of its own shape, or the activation that follows it."""
    activated = {c.parents[0]: c for c in maps if isinstance(c.operation, _ACTIVATIONS)}
    sums = (c for c in maps if type(c.operation).__name__ == "Add")
    return [activated.get(c, c) for c in sums if [p.shape for p in c.parents] == [c.shape] * 2]


def _before_expansion(call: Call) -> Call | None:
    """Return the output of an inverted residual block, if `call` only widens that."""

    def growth(call: Call) -> float:
        """Return the factor by which a 1x1 convolution changes the channels."""
        shape: Any = getattr(getattr(call.operation, "kernel", None), "shape", ())
        is_pointwise = isinstance(call.operation, layers.Conv2D) and tuple(shape[:2]) == (1, 1)
        return shape[3] / shape[2] if is_pointwise and max(call.operation.strides) == 1 else 1

    reached = graph.walk_back([call], lambda c: not _has_kernel(c.operation))
    kernels = [c for c in reached if _has_kernel(c.operation) and not graph.has_graph(c.operation)]
    if len(kernels) != 1 or growth(kernels[0]) <= 1:
        return None
    narrow = kernels[0].parents[0]
    while isinstance(narrow.operation, layers.InputLayer) and narrow.parents:
        narrow = narrow.parents[0]
    sources = graph.walk_back([narrow], lambda c: isinstance(c.operation, _LINEAR))
    is_projected = any(growth(c) < 1 and c.operation.activation is linear for c in sources)
    return narrow if is_projected else None


def _refuse_hidden(calls: list[Call], name: str) -> None:
    for call in calls:
        holder = call.operation
        is_opaque = isinstance(holder, keras.Layer) and not graph.has_graph(holder)
        if is_opaque and any(part.name == name for part in graph.all_layers(holder)):
            raise ValueError(
                f"The layer {name!r} is inside {call.path!r}, a subclassed {type(holder).__name__} "
                "whose graph cannot be read."
            )


def _stays(calls: list[Call]) -> dict[Call, tuple[int, int]]:
    """Return each feature map's halvings on balance, and how often it was enlarged on the way.

    The second tells a U-Net's two halves apart. Borders do not count.
    """
    sizes: dict[Call, Any] = {}
    halvings: dict[Call, int] = {}
    enlargements: dict[Call, int] = collections.Counter()
    learned: set[Call] = set()
    for call in calls:
        if _has_kernel(call.operation) or not learned.isdisjoint(call.parents):
            learned.add(call)
        enlargements[call] = max((enlargements[p] for p in call.parents), default=0)
        if len(call.shape) != 4 or "float" not in call.output.dtype:
            continue
        last = data_format(call, calls) == "channels_last"
        sides = call.shape[1:3] if last else call.shape[2:]
        if None in sides or min(sides) == 1:
            continue
        sizes[call] = math.prod(sides)
        parent = max((p for p in call.parents if p in sizes), key=sizes.__getitem__, default=None)
        if parent is None:
            halvings[call] = 0
            continue
        halvings[call] = halvings[parent] + _halves(call.operation, sizes[parent] / sizes[call])
        enlargements[call] += halvings[call] < halvings[parent]
    return {c: (level, enlargements[c]) for c, level in halvings.items() if c in learned}


def _halves(operation: keras.Operation, area_ratio: float) -> int:
    """Return how many times an operation halves a map: negative if it enlarges it."""
    if isinstance(operation, _BORDERS) or area_ratio == 1:
        return 0
    if strides := getattr(operation, "strides", None):
        steps = math.ceil(math.log2(max(keras.tree.flatten(strides))))
    else:
        steps = max(1, round(abs(math.log(area_ratio, 4))))
    return steps if area_ratio > 1 else -steps


def _has_kernel(operation: keras.Operation) -> bool:
    return any(len(weight.shape) > 1 for weight in getattr(operation, "weights", ()))


def _flow(calls: list[Call], outputs: list[Call]) -> dict[Call, float]:
    """Send one unit back from each output, split evenly at each merge."""
    flow: dict[Call, float] = collections.defaultdict(float, dict.fromkeys(outputs, 1.0))
    for call in reversed(calls):
        for parent in call.parents:
            flow[parent] += flow[call] / len(call.parents)
    return flow


def _predictions(outputs: list[Call]) -> set[Call]:
    """Return the calls that hold class scores: a last convolution and what follows it."""
    verdicts: dict[Call, bool] = {}

    def predicts(call: Call) -> bool:
        if call not in verdicts:
            operation = call.operation
            activation = getattr(getattr(operation, "activation", None), "__name__", "linear")
            if activation not in _PREDICTING or "relu" in type(operation).__name__.lower():
                verdicts[call] = False
            elif getattr(operation, "weights", None) and not graph.has_graph(operation):
                verdicts[call] = hasattr(operation, "filters")
            else:
                verdicts[call] = bool(call.parents) and all(list(map(predicts, call.parents)))
        return verdicts[call]

    for output in outputs:
        predicts(output)
    return {call for call, verdict in verdicts.items() if verdict}
