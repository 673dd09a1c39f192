"""Time `recipes.fit` on ResNet-20 with C3: against its own step on a constant batch, and PyTorch.

python -m benchmarks.training [--steps N] [--bfloat16] [--precision float32]
"""

import argparse
import contextlib
import functools
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
import torch
from PIL import Image
from torch import nn

from benchmarks.timing import Step, alone, heading, row, seconds
from keras_ctx import applications, layers, recipes
from tests import reference
from tests.helpers import images

BATCH = recipes.RECIPES["fast"].batch_size
LAYOUTS = torch.channels_last, torch.contiguous_format


class Clock(keras.callbacks.Callback):
    """Times each epoch's steps. Its rivals then take their turn, on a constant batch."""

    def __init__(self, steps: int, peers: list[Step]) -> None:
        super().__init__()
        self.steps, self.peers = steps, peers
        self.batch = images(BATCH, 32, 32, 3), np.zeros(BATCH, "int32")
        self.epochs: list[list[float]] = []
        self.turn = contextlib.ExitStack()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if epoch == 1:  # the first only compiles
            self.turn.enter_context(alone())
        self.start = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.fed = (time.perf_counter() - self.start) / self.steps

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        rivals: list[Step] = [
            functools.partial(self.model.train_on_batch, *self.batch),
            *self.peers,
        ]
        turns = ([seconds(step) for _ in range(max(3, self.steps // 2))] for step in rivals)
        self.epochs.append([self.fed, *map(statistics.median, turns)])

    def on_train_end(self, logs: Any = None) -> None:
        self.turn.close()

    def images_per_second(self) -> list[float]:
        """Return the speeds of the fed steps, the constant ones, and each peer's better layout."""
        fed, constant, *peers = BATCH / np.median(self.epochs[1:], axis=0)
        return [fed, constant, *np.reshape(peers, (-1, len(LAYOUTS))).max(axis=1)]


class TorchC3(nn.Module):
    def __init__(self, grid: int) -> None:
        super().__init__()
        block = layers.C3(grid=grid, identity_start=False)
        block.build((None, grid, grid, 1))
        arrays = (
            reference.to_torch_layout(torch.tensor(w)).contiguous() for w in block.get_weights()
        )
        self.grid, self.arrays = grid, nn.ParameterList(arrays)

    def forward(self, x: Any) -> Any:
        return reference.c3(x, iter(self.arrays), self.grid)


class TorchResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(
            unit(inputs, outputs, 3, stride), nn.ReLU(True), unit(outputs, outputs, 3)
        )
        self.shortcut = nn.Identity() if stride == 1 else unit(inputs, outputs, 1, stride)

    def forward(self, x: Any) -> Any:
        return torch.relu(self.branch(x) + self.shortcut(x))


def unit(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def torch_step(layout: Any, bfloat16: bool) -> Step:
    """Return a step of the same network in plain PyTorch, with SGD and a constant batch."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parts = [unit(3, 16, 3), nn.ReLU(True)]
    for inputs, outputs, grid in ((16, 16, 16), (16, 32, 16), (32, 64, 8)):
        parts += [TorchC3(grid), *(TorchResidual(n, outputs) for n in (inputs, outputs, outputs))]
    model = nn.Sequential(*parts, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 100))
    model = model.to(device, memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9)
    x = torch.randn(BATCH, 3, 32, 32, device=device).contiguous(memory_format=layout)
    labels = torch.zeros(BATCH, dtype=torch.long, device=device)

    def step() -> Any:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, bfloat16):
            loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=8, help="in each of six epochs")
    parser.add_argument("--bfloat16", action="store_true", help="also time PyTorch in bfloat16")
    parser.add_argument("--precision", help="for `recipes.fit`, in place of its own choice")
    options = parser.parse_args()
    x = images(options.steps * BATCH, 32, 32, 3).astype("uint8")
    y = np.arange(len(x)) % 100

    dtypes = ["float32", "bfloat16"] if options.bfloat16 else ["float32"]
    columns = [f"PyTorch {d}" for d in dtypes] + [f"fed / PyTorch {d}" for d in dtypes]
    heading("ResNet-20 with C3, images per second", "source", "fed", "constant batch", *columns)
    peers = [torch_step(layout, dtype == "bfloat16") for dtype in dtypes for layout in LAYOUTS]
    with tempfile.TemporaryDirectory() as folder:
        for split, count in (("train", len(x)), ("val", 100)):
            for index in range(count):
                Path(folder, split, str(y[index])).mkdir(parents=True, exist_ok=True)
                Image.fromarray(x[index]).save(Path(folder, split, str(y[index]), f"{index}.png"))
        for name, source in {"arrays": ((x, y), (x[:100], y[:100])), "folder": folder}.items():
            model = applications.ResNet20(classes=100, context="c3")
            clock = Clock(options.steps, peers)
            recipe, precision = recipes.get("fast", epochs=6), options.precision
            recipes.fit(model, source, recipe, precision=precision, callbacks=[clock], verbose=0)
            fed, constant, *others = clock.images_per_second()
            row(name, fed, constant, *others, *(fed / other for other in others))


if __name__ == "__main__":
    main()
