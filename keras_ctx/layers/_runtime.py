"""The few facts about the running backend that `keras.ops` does not give."""

import functools

import keras


@functools.cache
def on_accelerator() -> bool:
    """Whether the backend computes on a GPU or TPU."""
    if keras.backend.backend() == "torch":
        import torch

        return bool(torch.cuda.is_available() or torch.backends.mps.is_available())
    return not all(name.startswith("cpu") for name in keras.distribution.list_devices())


def drops_untaken_branches() -> bool:
    """Whether a tracer is recording that keeps only the side of `ops.cond` that it runs."""
    if keras.backend.backend() != "torch":
        return False
    import torch

    return bool(torch.jit.is_tracing() or torch.compiler.is_exporting())
