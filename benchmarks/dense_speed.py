"""DeepLabV2 and Faster R-CNN with C3, against the same networks in torchvision with literal blocks.

    python -m benchmarks.dense_speed DATA --size 240 320

It needs torchvision. Our steps are those of `recipes.fit`, fed by its pipeline, and our inference
is that of `recipes.predict` on a large job. The peer takes a constant batch, in the better of its
two memory layouts, between them.
"""

import argparse
import collections
import contextlib
import copy
import functools
import statistics
import time
from typing import Any

# PyTorch comes first, as its Triton crashes if it loads after TensorFlow.
import torch  # isort: skip
import torchvision  # isort: skip

import keras
import numpy as np
from torch import nn
from torch.nn import functional
from torchvision.models import detection

from benchmarks.timing import Step, heading, race, row, seconds
from keras_ctx import applications, data, layers, recipes, tasks
from keras_ctx.recipes import _forward
from keras_ctx.surgery.copying import copy_model
from tests import reference

STEPS, WARM_UP, WIDTH = 9, 2, 128
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class LiteralC3(nn.Module):
    def __init__(self, block: layers.C3) -> None:
        super().__init__()
        weights = (reference.to_torch_layout(torch.tensor(w)) for w in block.get_weights())
        self.weights, self.grid = nn.ParameterList(weights), tuple(block.grid)

    def forward(self, x: Any) -> Any:
        return x + self.weights[-1] * (reference.c3(x, iter(self.weights), self.grid) - x)


def stages(norm: Any) -> tuple[nn.Module, nn.ModuleList]:
    net = torchvision.models.resnet18(norm_layer=norm)
    stem = nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool)
    return stem, nn.ModuleList([net.layer1, net.layer2, net.layer3, net.layer4])


class DeepLab(nn.Module):
    def __init__(self, classes: int, blocks: list[layers.C3]) -> None:
        super().__init__()
        stem, own = stages(nn.BatchNorm2d)
        for stage, rate in ((own[2], 2), (own[3], 4)):
            for conv in (m for m in stage.modules() if isinstance(m, nn.Conv2d)):
                step = rate // conv.stride[0] if conv.kernel_size == (3, 3) else 0
                conv.stride, conv.padding, conv.dilation = (1, 1), (step,) * 2, (step or 1,) * 2
        pairs = zip(own, map(LiteralC3, blocks), strict=True)
        self.body = nn.Sequential(stem, *(part for pair in pairs for part in pair))
        self.heads = nn.ModuleList(nn.Conv2d(512, classes, 3, 1, r, r) for r in (6, 12, 18, 24))

    def forward(self, images: Any, masks: Any = None) -> Any:
        x = self.body(images)
        x = functional.interpolate(
            torch.stack([head(x) for head in self.heads]).sum(0).float(),
            images.shape[2:],
            mode="bilinear",
        )
        if masks is None:
            return x.softmax(1)
        return {"loss": functional.cross_entropy(x, masks, ignore_index=tasks.VOID)}


class Merged(nn.Module):
    out_channels = WIDTH

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.stages = stages(torchvision.ops.FrozenBatchNorm2d)
        self.lateral = nn.ModuleList(nn.Conv2d(n, WIDTH, 1) for n in (512, 256, 128))
        self.last = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)

    def forward(self, x: Any) -> Any:
        maps = [x := self.stem(x)] + [x := stage(x) for stage in self.stages]
        x = self.lateral[0](maps[4])
        for conv, finer in zip(self.lateral[1:], (maps[3], maps[2]), strict=True):
            x = conv(finer) + functional.interpolate(x, finer.shape[2:], mode="bilinear")
        return self.last(x).relu()


def faster_rcnn(classes: int, blocks: list[layers.C3], size: tuple[int, int]) -> nn.Module:
    head = detection.faster_rcnn.TwoMLPHead(49 * WIDTH, 4 * WIDTH)
    return detection.FasterRCNN(
        Merged(),
        min_size=min(size),
        max_size=max(size),
        size_divisible=8,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((16, 32, 64, 128, 256),)),
        rpn_pre_nms_top_n_train=800,
        rpn_pre_nms_top_n_test=800,
        rpn_post_nms_top_n_train=200,
        rpn_post_nms_top_n_test=200,
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 7, 2),
        box_head=nn.Sequential(LiteralC3(*blocks), head),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(4 * WIDTH, classes + 1),
        box_batch_size_per_image=64,
        box_positive_fraction=0.5,
    )


def peer_steps(peer: nn.Module, x: np.ndarray, targets: Any, is_half: bool) -> list[Step]:
    """Return a training step in each memory layout, or an inference one if there are no targets."""

    def step(net: nn.Module, optimizer: Any, images: Any) -> Any:
        with torch.autocast(DEVICE, torch.bfloat16, is_half), torch.set_grad_enabled(net.training):
            result = net(images, targets)
        if net.training:
            optimizer.zero_grad()
            torch.stack(list(result.values())).sum().backward()
            optimizer.step()
        return images  # waiting for it waits for the device

    steps: list[Step] = []
    for layout in (torch.contiguous_format, torch.channels_last):
        net = copy.deepcopy(peer).to(DEVICE, memory_format=layout).train(targets is not None)
        images = (
            torch.tensor(x / 255, device=DEVICE)
            .permute(0, 3, 1, 2)
            .contiguous(memory_format=layout)
        )
        optimizer = torch.optim.Adam(net.parameters(), 1e-6, fused=True)
        steps.append(functools.partial(step, net, optimizer, images))
    return steps


class Turns(keras.callbacks.Callback):
    """Times each of our steps, and one of each of the peer's after it."""

    def __init__(self, peers: list[Step]) -> None:
        super().__init__()
        self.peers, self.start = peers, time.perf_counter()
        self.times: dict[int, list[float]] = collections.defaultdict(list)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        for side, spent in enumerate([time.perf_counter() - self.start, *map(seconds, self.peers)]):
            self.times[side].append(spent)
        if batch + 1 == STEPS:
            raise KeyboardInterrupt
        self.start = time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--size", nargs=2, type=int, default=[240, 320])
    options = parser.parse_args()
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)
    dataset = data.load(options.data, options.size)
    task, size, classes = dataset.task, dataset.image_shape[:2], len(dataset.class_names)
    recipe, is_detection = recipes.get(task.recipe(True)), isinstance(task, tasks.Detection)
    network = applications.FasterRCNN if is_detection else applications.DeepLabV2
    model = network(depth=18, input_shape=dataset.image_shape, classes=classes, context="c3")
    blocks = [layer for layer in model.layers if isinstance(layer, layers.C3)]
    x, y = data.training_batch(
        dataset.train, size, recipe.augmentation, recipe.batch_size, 0, 0, task=task
    )
    if is_detection:
        rows = (torch.tensor(own[own[:, 4] >= 0], device=DEVICE) for own in y)
        peer = faster_rcnn(classes, blocks, size)
        targets: Any = [{"boxes": r[:, :4], "labels": r[:, 4].long() + 1} for r in rows]
    else:
        peer, targets = DeepLab(classes, blocks), torch.tensor(y, device=DEVICE).long()

    heading(
        f"{model.name}, {len(x)} of {size}",
        "work",
        "precision",
        "ours ms",
        "peer ms",
        "peer / ours",
    )
    for precision in ("float32", "mixed_bfloat16"):
        turns = Turns(peer_steps(peer, x, targets, precision != "float32"))
        with contextlib.suppress(KeyboardInterrupt):
            recipes.fit(model, dataset, recipe, precision=precision, callbacks=[turns], verbose=0)
        ours, *peers = (statistics.median(times[WARM_UP:]) for times in turns.times.values())
        row("training", precision, 1000 * ours, 1000 * min(peers), min(peers) / ours)
        own = copy_model(model, policy=precision)
        infer = functools.partial(_forward.choose(own, task, 1000, size[0] * size[1], True), x)
        sides: dict[str, list[Step]] = {
            "ours": [infer],
            "peer": peer_steps(peer, x, None, precision != "float32"),
        }
        (ours, _), (theirs, _) = race(sides, budget=1.5, least=4).values()
        row("inference", precision, 1000 * ours, 1000 * theirs, theirs / ours)


if __name__ == "__main__":
    main()
