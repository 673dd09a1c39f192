"""Time each block against its literal form in Keras and in plain PyTorch.

    python -m benchmarks.blocks [c3 mscam mssam] [--shape BATCH SIDE CHANNELS]

`KERAS_BACKEND` picks the backend. On TensorFlow each side runs at the better of graph mode and
XLA. The package's block has its identity gate open; the literal ones have no gate. C3's means are
spread as far as a trained block's.
"""

import argparse
import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import torch

from benchmarks import literal
from benchmarks.floors import floors
from benchmarks.timing import Step, geometric_mean, heading, peak_megabytes, race, row
from keras_ctx import layers
from keras_ctx._backend import on_accelerator
from tests import reference
from tests.gradients import MODES, compile_step
from tests.helpers import as_float64, normal, relative_error

CIFAR_RESNET18 = [(64, 32, 64), (64, 16, 128), (64, 8, 256), (64, 4, 512)]
IMAGENET_RESNET50 = [(8, 56, 256), (8, 28, 512), (8, 14, 1024), (8, 7, 2048)]
SHAPES = {
    "c3": [
        (128, 16, 16),
        (128, 8, 64),
        (32, 28, 128),
        (32, 28, 512),
        (32, 14, 1024),
        (32, 7, 2048),
    ],
    "mscam": CIFAR_RESNET18 + IMAGENET_RESNET50,
    "mssam": CIFAR_RESNET18 + IMAGENET_RESNET50,
}


def keras_steps(layer: keras.Layer, x: np.ndarray, backward: bool) -> list[Step]:
    tensor = keras.ops.cast(x, layer.compute_dtype)
    return [compile_step(layer, mode, tensor, backward) for mode in MODES[-2:]]


def torch_steps(name: str, arrays: list[np.ndarray], dtype: str, backward: bool) -> list[Step]:
    """Return the peer in both memory layouts and, on a GPU, also under `torch.compile`."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, *weights = (torch.tensor(array, device=device) for array in arrays)
    x = x.permute(0, 3, 1, 2).to(getattr(torch, dtype))
    weights = [reference.to_torch_layout(w).contiguous().requires_grad_() for w in weights]

    def forward(x: Any, *weights: Any) -> Any:
        return reference.BLOCKS[name](x, iter(weights))

    def step(function: Any, x: Any) -> Any:
        with torch.set_grad_enabled(backward), torch.autocast(device, x.dtype, dtype != "float32"):
            y = function(x, *weights)
        return torch.autograd.grad(y, [x, *weights], x.detach()) if backward else y

    torch.compiler.reset()
    functions = [forward, torch.compile(forward, dynamic=False)] if device == "cuda" else [forward]

    layouts = [x, x.contiguous()]
    return [functools.partial(step, f, x.requires_grad_()) for f in functions for x in layouts]


def measure(name: str, shape: Sequence[int], options: argparse.Namespace) -> dict[str, float]:
    batch, side, channels = shape
    x = normal(batch, side, side, channels)
    block = layers.BLOCKS[name]()
    block.build(x.shape)
    block.weights[-1].assign(1.0)
    if name == "c3" and options.spread:
        readout = block.weights[2]  # the encoder's second kernel, which the means are linear in
        readout.assign(readout * options.spread / as_float64(block.view(x)["spread"]).max())
    weights, backward = block.get_weights()[:-1], not options.inference
    sides = {"ours": keras_steps(block, x, backward)}
    if not options.alone:
        baseline = literal.build(name, x.shape[1:])
        literal.set_weights(baseline, weights)
        sides["literal"] = keras_steps(baseline, x, backward)
        if options.peer:
            sides["peer"] = torch_steps(name, [x, *weights], block.compute_dtype, backward)
        if block.compute_dtype == "float32":
            ours, theirs = (as_float64(layer(x[:1])) - x[:1] for layer in (block, baseline))
            assert relative_error(ours, theirs) < 5e-3, "the two forms disagree"  # allows for TF32
    results = race(sides, budget=0.2 if on_accelerator() else 0.6)
    times = {side: seconds for side, (seconds, _) in results.items()}
    figures = {f"{side} ms": 1000 * time for side, time in times.items()}
    ours = times.pop("ours")
    figures |= {f"{side} / ours": time / ours for side, time in times.items()}
    if len(times) > 1:
        figures["faster other / ours"] = min(times.values()) / ours
    if options.floors:
        memory, arithmetic = floors(block, x.shape, backward)
        figures |= {"ours / memory floor": ours / memory, "ours / arithmetic": ours / arithmetic}
    if options.memory:
        figures |= {f"{s} MB": peak_megabytes(results[s][1]) for s in results if s != "peer"}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("blocks", nargs="*", default=list(SHAPES))
    parser.add_argument("--shape", nargs=3, type=int, action="append", help="may be repeated")
    parser.add_argument("--policy", default="float32", help="a Keras dtype policy")
    parser.add_argument("--inference", action="store_true", help="forward only, at batch 1")
    parser.add_argument("--spread", type=float, default=6, help="of C3's means; 0 is a new block")
    parser.add_argument("--alone", action="store_true", help="time no baseline")
    parser.add_argument("--floors", action="store_true", help="compare with the device's limits")
    for switch in ("--peer", "--memory"):
        parser.add_argument(switch, action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    for name in options.blocks:
        listed = [(1 if options.inference else batch, *rest) for batch, *rest in SHAPES[name]]
        rows: list[dict[str, float]] = []
        for shape in options.shape or listed:
            keras.backend.clear_session(free_memory=True)
            keras.config.set_dtype_policy(options.policy)
            rows.append(measure(name, shape, options))
            if len(rows) == 1:
                heading(f"{name}, {options.policy}", "batch, side, C", *rows[0])
            row(", ".join(map(str, shape)), *rows[-1].values())
        means = (geometric_mean(r[key] for r in rows) if "/" in key else "" for key in rows[0])
        row("geometric mean", *means)


if __name__ == "__main__":
    main()
