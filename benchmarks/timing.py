"""Timing, memory readings and table output for the benchmarks."""

import contextlib
import ctypes
import fcntl
import math
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import keras

from keras_ctx._backend import on_accelerator
from keras_ctx.recipes._report import interval

Step = Callable[[], Any]
BACKEND = keras.backend.backend()
_TURNS = os.environ.get("BENCHMARK_TURNS")


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Wait for a turn on the machine, among benchmarks that `gpu.sh` lets compile side by side.

    `BENCHMARK_TURNS` is the descriptor of a file on which each of them holds a shared lock.
    """
    if _TURNS:
        fcntl.flock(int(_TURNS), fcntl.LOCK_EX)
    yield
    if _TURNS:
        fcntl.flock(int(_TURNS), fcntl.LOCK_SH)


def wait(result: Any) -> None:
    """Block until the device has computed `result`."""
    leaves = keras.tree.flatten(result)
    if hasattr(leaves[0], "block_until_ready"):
        for leaf in leaves:
            leaf.block_until_ready()
    elif getattr(leaves[0], "is_cuda", False):
        import torch

        torch.cuda.synchronize()
    elif "GPU" in str(getattr(leaves[0], "device", "")):
        import tensorflow as tf

        tf.test.experimental.sync_devices()


def seconds(step: Step) -> float:
    start = time.perf_counter()
    wait(step())
    return time.perf_counter() - start


def race(
    sides: dict[str, list[Step]], budget: float = 0.6, least: int = 2
) -> dict[str, tuple[float, Step]]:
    """Return each side's fastest candidate and its median seconds.

    After a warm-up call the candidates take turns, so that drift in the machine's speed falls on
    all alike. Each runs for `budget` seconds, and `least` times. On a CPU, a candidate is dropped
    if its warm-up, less 10 seconds for compiling, took three times that of another on its side.
    """
    timings: dict[str, dict[Step, list[float]]] = {}
    for name, steps in sides.items():
        first = [seconds(step) for step in steps]
        slowest = math.inf if on_accelerator() else 10 + 3 * min(first)
        timings[name] = {s: [] for s, t in zip(steps, first, strict=True) if t < slowest}
    runs = [run for side in timings.values() for run in side.items()]
    with alone():
        while runs := [
            (step, times) for step, times in runs if len(times) < least or sum(times) < budget
        ]:
            for step, times in runs:
                times.append(seconds(step))
    return {
        name: min(((statistics.median(t), step) for step, t in side.items()), key=lambda r: r[0])
        for name, side in timings.items()
    }


def peak_megabytes(step: Step) -> float:
    """Return the extra memory that one call needs at its peak."""
    if BACKEND == "jax":
        plan = step.func.lower(*step.args).compile().memory_analysis()  # type: ignore[attr-defined]
        return float(plan.temp_size_in_bytes + plan.output_size_in_bytes) / 1e6
    if BACKEND == "tensorflow":
        import tensorflow as tf

        device = "GPU:0" if on_accelerator() else "CPU:0"
        # With oneDNN on, a CPU has a pool as a GPU does, and its resident size says nothing.
        with contextlib.suppress(ValueError):
            tf.config.experimental.reset_memory_stats(device)
            before = tf.config.experimental.get_memory_info(device)["current"]
            wait(step())
            return float(tf.config.experimental.get_memory_info(device)["peak"] - before) / 1e6
    if not on_accelerator():
        return _resident_growth(step)
    import torch

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    wait(step())
    return float(torch.cuda.max_memory_allocated() - before) / 1e6


def _resident_growth(step: Step) -> float:
    """Read from Linux how far the process's resident memory rises during one call."""
    if platform.libc_ver()[0] != "glibc":
        return math.nan

    def high_water_mark() -> float:
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = high_water_mark()
    wait(step())
    return high_water_mark() - before


def geometric_mean(ratios: Iterable[float]) -> float:
    return math.exp(statistics.fmean(map(math.log, ratios)))


def summary(values: list[float]) -> str:
    """Return the mean, with its 95% interval if there are several values."""
    if not values:
        return ""
    mean, margin = interval(values)
    return f"{mean:.2f}" + (f" ± {margin:.2f}" if len(values) > 1 else "")


def heading(title: str, *columns: str) -> None:
    machine = f"{platform.machine()}, {os.cpu_count()} cores"
    print(f"\n{title} (Keras {keras.__version__} on {BACKEND}, {machine})\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    texts = (
        f"{c:.{3 if c < 0.1 else 2 if c < 10 else 0}f}" if isinstance(c, float) else str(c)
        for c in cells
    )
    print(f"| {' | '.join(texts)} |", flush=True)
