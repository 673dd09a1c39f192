"""The fastest forms of a 3x3 convolution."""

import itertools

import keras
import numpy as np
from keras import ops

from keras_ctx import _backend
from keras_ctx._ops import native, winograd
from keras_ctx._ops.tensors import Tensor, constant, dense, is_static, mix

_LARGEST_NATIVE_RATE = 4  # oneDNN's gradient is slow above it
_FEWEST_PATCH_CHANNELS, _MOST_PATCH_PIXELS = 128, 256


def convolve(x: Tensor, kernel: Tensor, rate: int, training: bool) -> Tensor:
    """Convolve (batch, H, W, C) with a dilated (3, 3, C, filters) kernel, keeping its size."""
    is_plain = _backend.on_accelerator() or _backend.CONVERTING.get()
    is_sized = all(map(is_static, x.shape[1:3]))  # ONNX Runtime cannot pad a dilated one otherwise
    if is_sized and not is_plain:
        if rate > 1 and 8 * kernel.shape[3] <= kernel.shape[2]:
            return _by_taps(x, kernel, rate)
        if tile := winograd.choose_tile(x, kernel.shape[3], rate, training):
            return winograd.convolve(x, kernel, rate, tile)
    may_be_native = (
        is_sized and rate > 1 and (is_plain or not training or rate <= _LARGEST_NATIVE_RATE)
    )
    if may_be_native and (y := native.dilated_convolution(x, kernel, rate)) is not None:
        return y
    return ops.conv(x, kernel, 1, "same", "channels_last", dilation_rate=rate)


def suits_patches(x: Tensor) -> bool:
    """Whether the map is so small and wide that oneDNN's strided gradients are the slower way."""
    _, height, width, channels = x.shape
    return (
        keras.backend.backend() == "tensorflow"
        and not _backend.on_accelerator()
        and is_static(height)
        and is_static(width)
        and channels >= _FEWEST_PATCH_CHANNELS
        and height * width <= min(channels, _MOST_PATCH_PIXELS)
    )


def by_patches(x: Tensor, kernel: Tensor, strides: tuple[int, int]) -> Tensor:
    """Convolve without padding. One product picks out the patches, and one applies the kernel."""
    _, height, width, channels = x.shape
    pixels = np.arange(height * width).reshape(height, width)
    patches = np.lib.stride_tricks.sliding_window_view(pixels, (3, 3))[:: strides[0], :: strides[1]]
    picks = constant(np.eye(pixels.size)[patches.ravel()], x)
    x = mix(picks, ops.reshape(x, (-1, pixels.size, channels)))
    x = ops.reshape(x, (-1, *patches.shape[:2], 9 * channels))
    return dense(x, ops.reshape(kernel, (9 * channels, -1)))


def _by_taps(x: Tensor, kernel: Tensor, rate: int) -> Tensor:
    """With few filters, one product gives every tap's share. The shares are shifted and added."""
    (_, height, width, channels), total = x.shape, 0
    shares = dense(x, ops.reshape(ops.transpose(kernel, (2, 0, 1, 3)), (channels, -1)))
    offsets = itertools.product((-rate, 0, rate), repeat=2)
    for share, (down, across) in zip(ops.split(shares, 9, axis=3), offsets, strict=True):
        if abs(down) < height and abs(across) < width:
            top, bottom, left, right = (max(n, 0) for n in (down, -down, across, -across))
            inside = share[:, top : height - bottom, left : width - right]
            total += ops.pad(inside, ((0, 0), (bottom, top), (right, left), (0, 0)))
    return total
