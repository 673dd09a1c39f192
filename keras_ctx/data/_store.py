"""Encoded images, decoded on demand and kept in a temporary file so that memory stays flat."""

import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable

import numpy as np

from keras_ctx.data._images import Source, decode

CACHE_BYTES = 4 * 2**30


class DecodingStore:
    """Images by index. Past the cache's size, the rest are decoded each time they are read."""

    def __init__(
        self,
        source: Callable[[int], Source],
        count: int,
        size: tuple[int, int],
        channels: int = 3,
        bit_depth: int | None = None,
    ) -> None:
        self._source, self._size, self._channels = source, size, channels
        self._bit_depth = bit_depth
        self.peaks: dict[int, int] = {}
        """The largest value in each 16-bit image that has been read."""
        self.shapes = np.zeros((count, 2), "int32")
        """The full height and width of each image that has been read."""
        self._entries = np.zeros((count, 3), "int64")  # offset, height and width; zeros if absent
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._room = min(CACHE_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)
        self._used = 0
        self._lock = threading.Lock()

    def __getitem__(self, index: int, /) -> np.ndarray:
        with self._lock:
            offset, height, width = self._entries[index].tolist()
            if height:
                self._file.seek(offset)
                pixels = self._file.read(height * width * self._channels)
                return np.frombuffer(pixels, "uint8").reshape(height, width, self._channels)
        image, peak, shape = decode(
            self._source(index), self._size, self._channels, self._bit_depth
        )
        with self._lock:
            self.shapes[index] = shape
            if peak is not None:
                self.peaks[index] = peak
            if self._used + image.nbytes <= self._room:
                self._file.seek(self._used)
                self._file.write(image.tobytes())
                self._entries[index] = self._used, *image.shape[:2]
                self._used += image.nbytes
        return image
