"""The C3 paper's measure of how alike a map's channels are."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_ctx._ops.tensors import Tensor, swap
from keras_ctx.layers import Block
from keras_ctx.surgery import graph, probe, sites, subclasses

_MOST_PAIRS = 2**25  # of channels, held at once over a batch


class Correlation(NamedTuple):
    before: float
    after: float


def channel_correlation(
    model: keras.Model,
    images: Any,
    layers: Sequence[str] | None = None,
    batch_size: int | None = None,
) -> dict[str, Correlation]:
    """Return the mean absolute Pearson correlation between channels, before and after each layer.

    It is taken over the pixels of each image, for every pair of different channels, and averaged
    over the images. A channel that is constant on an image is left out of that image's pairs. An
    image with no pair left counts as zero.

    Args:
        model: Any Keras model.
        images: A batch of inputs for it.
        layers: Layer names. The default is every block or, with none, the last feature map of
            each resolution.
        batch_size: How many images to run at once. The default is 16, or up to 128 small ones.
    """
    model = subclasses.with_preprocessor(model)
    names, layout = probe.operations(model), graph.data_format(model)
    if layers is not None:
        listed = [layers] if isinstance(layers, str) else layers
        chosen = [probe.find(model, name) for name in listed]
    else:
        chosen = [operation for operation in names if isinstance(operation, Block)]
        chosen = chosen or [call.operation for call in sites.resolution_ends(model)]
    if not chosen:
        raise ValueError(f"The model {model.name!r} has no block or feature map to measure.")

    def measure(batch: Any) -> dict[str, Tensor]:
        found: dict[str, list[Tensor]] = {names[operation]: [] for operation in chosen}

        def tap(operation: keras.Operation, call: Any, *args: Any, **kwargs: Any) -> Any:
            output = call(*args, **kwargs)
            if operation in chosen:
                maps = probe.first_tensor((args, kwargs)), output
                if any(len(getattr(x, "shape", ())) < 4 for x in maps):
                    raise ValueError(f"Expected {operation.name!r} to take and give a feature map.")
                own = getattr(operation, "data_format", layout)
                pair = [_mean_correlation(probe.channels_last(x, own)) for x in maps]
                found[names[operation]].append(ops.stack(pair, axis=1))
            return output

        probe.run(model, batch, tap)
        return {name: ops.concatenate(calls) for name, calls in found.items()}

    values = probe.in_batches(model, measure, probe.as_batch(images), batch_size)
    return {names[op]: Correlation(*np.mean(values[names[op]], axis=0).tolist()) for op in chosen}


class ChannelCorrelation(keras.callbacks.Callback):
    """Adds `<layer>_correlation_before` and `_after` to the logs at the end of each epoch.

    The arguments are those of `channel_correlation`.
    """

    def __init__(
        self, images: Any, layers: Sequence[str] | None = None, batch_size: int | None = None
    ) -> None:
        super().__init__()
        self.images, self.layers, self.batch_size = probe.as_batch(images), layers, batch_size

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        measured = channel_correlation(self.model, self.images, self.layers, self.batch_size)
        for name, (before, after) in measured.items():
            logs.update({f"{name}_correlation_before": before, f"{name}_correlation_after": after})


def _mean_correlation(maps: Tensor) -> Tensor:
    """(..., H, W, C) to one figure for each map."""
    x = ops.reshape(maps, (-1, maps.shape[-3] * maps.shape[-2], maps.shape[-1]))
    alive = ops.cast(ops.max(x, axis=1, keepdims=True) > ops.min(x, axis=1, keepdims=True), x.dtype)
    x = (x - ops.mean(x, axis=1, keepdims=True)) * alive
    x = x / ops.maximum(ops.sqrt(ops.sum(ops.square(x), axis=1, keepdims=True)), 1e-18)
    others, step = 1 - ops.eye(x.shape[2]), max(1, _MOST_PAIRS // x.shape[2] ** 2)
    parts = (x[start : start + step] for start in range(0, x.shape[0], step))
    totals = [ops.sum(ops.abs(ops.matmul(swap(p), p)) * others, axis=(1, 2)) for p in parts]
    count = ops.sum(alive, axis=(1, 2))
    return ops.concatenate(totals) / ops.maximum(count * (count - 1), 1.0)
