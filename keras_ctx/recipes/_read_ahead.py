"""Reading the next batches on other threads while the model works on this one."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import keras

_READERS = min(8, max(1, (os.cpu_count() or 1) // 2))


def batches(read: Callable[[int], tuple[Any, ...]], count: int | None) -> Any:
    """Return `read(0)`, `read(1)` and so on, in the form that the backend takes fastest."""
    if keras.backend.backend() != "tensorflow":
        return ReadAhead(read, count)
    import tensorflow as tf

    # Keras would wrap a PyDataset in `from_generator`, which sets the allocator of the whole
    # process to return memory at once. Every step then spends a third of its time in page faults.
    example = read(0)

    def batch(index: Any) -> tuple[Any, ...]:
        parts = tf.numpy_function(lambda i: read(int(i)), [index], [x.dtype for x in example])
        return tuple(tf.ensure_shape(part, x.shape) for part, x in zip(parts, example, strict=True))

    indices = tf.data.Dataset.range(count) if count else tf.data.Dataset.counter()
    # A parallel map reads ahead, without the warnings that `prefetch` logs while it waits.
    return indices.map(batch, num_parallel_calls=_READERS + 1)


class ReadAhead(keras.utils.PyDataset):
    """`read(0)`, `read(1)` and so on, to be asked for in order."""

    def __init__(self, read: Callable[[int], tuple[Any, ...]], count: int | None) -> None:
        super().__init__()
        self._read, self._count = read, count
        self._pool = ThreadPoolExecutor(_READERS)
        self._pending: dict[int, Future[tuple[Any, ...]]] = {}
        self._lock = threading.Lock()

    @property
    def num_batches(self) -> int | None:
        return self._count

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        wanted = range(index, index + _READERS + 1)[: self._count and self._count - index]
        with self._lock:
            self._pending = {
                i: self._pending.get(i) or self._pool.submit(self._read, i) for i in wanted
            }
            batch = self._pending.pop(index)
        return batch.result()
