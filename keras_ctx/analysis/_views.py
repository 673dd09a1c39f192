"""What each block attends to."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_ctx.layers import Block
from keras_ctx.surgery import probe, subclasses


def block_views(
    model: keras.Model, images: Any, batch_size: int | None = None
) -> dict[str, dict[str, np.ndarray]]:
    """Return each block's own view of `images`, by the block's name.

    | Block | Entries |
    |---|---|
    | C3 | `attention` (batch, C, C), `means` (batch, C) and their `spread` (batch,) |
    | MSCAM | `channel_weights` (batch, scales, C): the full map, then each grid |
    | MSSAM | `mask` (batch, H, W, C) |
    | ContextAwareResidual | those of MSCAM and MSSAM |
    | SqueezeExcite | `channel_weights` (batch, C) |
    | CBAM | `channel_weights` (batch, C) and `mask` (batch, H, W, 1) |
    | Any other | `change` (batch, H, W, C), which it would add with its gate open |

    A block that is called more than once shows its last call.
    """
    model = subclasses.with_preprocessor(model)
    names = {op: name for op, name in probe.operations(model).items() if isinstance(op, Block)}
    if not names:
        raise ValueError(f"The model {model.name!r} has no keras_ctx block.")

    def measure(batch: Any) -> dict[str, Any]:
        views = {}

        def tap(operation: keras.Operation, call: Any, *args: Any, **kwargs: Any) -> Any:
            if operation in names:
                view = operation.view(probe.first_tensor((args, kwargs)))
                views[names[operation]] = {k: ops.cast(v, "float32") for k, v in view.items()}
            return call(*args, **kwargs)

        probe.run(model, batch, tap)
        return views

    views = probe.in_batches(model, measure, probe.as_batch(images), batch_size)
    return {name: dict(views[name]) for name in names.values() if name in views}
