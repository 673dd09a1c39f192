"""Data-parallel training, on `tf.distribute` or on `keras.distribution`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_ctx import _backend, _checks
from keras_ctx.surgery import graph


class Devices:
    """The devices and processes that share each batch.

    Args:
        distribution: A `tf.distribute.MirroredStrategy`, a `keras.distribution.DataParallel`,
            `None` for one device, or `"auto"`: whichever is in force, or else every accelerator.
    """

    def __init__(self, distribution: Any, model: keras.Model) -> None:
        self.distribution = distribution
        if distribution == "auto":  # a subclassed model cannot be copied onto other devices
            self.distribution = (
                _backend.default_distribution(model) if graph.has_graph(model) else None
            )
        self.replicas, self.process, self.processes = 1, 0, 1
        self.is_strategy = hasattr(self.distribution, "num_replicas_in_sync")
        backend = keras.backend.backend()
        if self.is_strategy and backend == "tensorflow":
            self.replicas = self.distribution.num_replicas_in_sync
        elif isinstance(self.distribution, keras.distribution.DataParallel) and backend == "jax":
            import jax

            self.replicas = int(np.prod(self.distribution.device_mesh.shape))
            self.process, self.processes = jax.process_index(), jax.process_count()
        elif self.distribution is not None:
            expected = "'auto', None, a MirroredStrategy on TensorFlow or a DataParallel on JAX"
            _checks.reject("distribution", expected, distribution)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.distribution is not None:
                stack.enter_context(self.distribution.scope())
            if getattr(self.distribution, "auto_shard_dataset", False):
                self.distribution.auto_shard_dataset = False  # each process reads only its share
                stack.callback(setattr, self.distribution, "auto_shard_dataset", True)
            yield

    def share(self, batch_size: int) -> slice:
        """Return the part of each batch that this process reads."""
        each = batch_size // self.processes
        return slice(self.process * each, (self.process + 1) * each)

    def require_same_epoch(self, epoch: int) -> None:
        if self.processes > 1:
            from jax.experimental import multihost_utils

            message = (
                "The processes found different checkpoints. Give them one shared `output_dir`."
            )
            multihost_utils.assert_equal(np.int32(epoch), message)
