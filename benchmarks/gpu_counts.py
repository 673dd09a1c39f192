"""Count what XLA would run on a GPU, on a machine that has none. These are not timings.

    python -m benchmarks.gpu_counts [c3 mscam mssam steps] [--shape BATCH SIDE CHANNELS] [--literal]

It needs XLA's GPU compiler, at JAX's own version V, best in an environment of its own:

    pip install jax==V jax-cuda12-plugin==V jax-cuda12-pjrt==V nvidia-cuda-nvcc-cu12
"""

import argparse
import contextlib
import dataclasses
import os
from collections.abc import Callable
from typing import Any

os.environ |= {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"

import jax
import keras
import numpy as np
from jax.experimental import topologies

from benchmarks import hlo, literal
from benchmarks.timing import geometric_mean, heading, row
from keras_ctx import _backend, applications, data, find_sites, layers, recipes, tasks

RESNET50 = [(256, 56, 256), (256, 28, 512), (256, 14, 1024), (256, 7, 2048)]
SHAPES = {"c3": RESNET50[1:], "mscam": RESNET50, "mssam": [(128, 16, 128), (64, 56, 64)]}
# Capability, cores, lanes and threads in each, GHz, shared memory in kB, L2 in MB, GB, and GB/s.
GPUS = {
    "H100": ((9, 0), 132, 128, 2048, 1.98, 227, 50, 80, 3350),
    "T4": ((7, 5), 40, 64, 1024, 1.59, 64, 4, 16, 320),
}


def compiled(gpu: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Compile `function` for arguments of these shapes and types."""
    (major, minor), cores, lanes, threads, clock, shared, cache, memory, bandwidth = GPUS[gpu]
    fields = {
        "cuda_compute_capability": f"{{major: {major} minor: {minor}}}",
        "core_count": cores,
        "fpus_per_core": lanes,
        "clock_rate_ghz": clock,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": threads,
        "block_dim_limit_x": 2**31 - 1,
        **dict.fromkeys(["block_dim_limit_y", "block_dim_limit_z"], 2**16 - 1),
        **dict.fromkeys(["registers_per_core_limit", "registers_per_block_limit"], 2**16),
        "shared_memory_per_block": 48 * 2**10,
        **dict.fromkeys(
            ["shared_memory_per_block_optin", "shared_memory_per_core"], shared * 2**10
        ),
        "l2_cache_size": cache * 2**20,
        "device_memory_size": memory * 2**30,
        "memory_bandwidth": bandwidth * 10**9,
    }
    described = " ".join(f"{name}: {value}" for name, value in fields.items())
    software = "dnn_version_info {major: 9 minor: 7} runtime_version {major: 12 minor: 9}"
    target = f'platform_name: "CUDA" gpu_device_info {{{described}}} {software}'
    topology = topologies.get_topology_desc(platform="cuda", topology="1x1x1", target_config=target)
    place = jax.sharding.SingleDeviceSharding(topology.devices[0])
    specs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), arguments
    )
    return jax.jit(function).lower(*specs).compile()


def block_counts(block: keras.Layer, batch: int, side: int, channels: int) -> dict[str, float]:
    x = jax.ShapeDtypeStruct((batch, side, side, channels), "bfloat16")
    block.build((None, *x.shape[1:]))

    def forward(weights: Any, x: Any) -> Any:
        return block.stateless_call(weights, [], x, training=True)[0].astype(x.dtype)

    def step(weights: Any, x: Any, upstream: Any) -> Any:
        y, pull = jax.vjp(forward, weights, x)
        return y, pull(upstream)

    program = compiled("H100", step, [w.value for w in block.trainable_variables], x, x)
    counts = hlo.count(program.as_text())
    return {
        "kernels": counts.kernels,
        "passes": counts.traffic / (x.size * x.dtype.itemsize),
        "branches": counts.branches,
        "scratch MB": program.memory_analysis().temp_size_in_bytes / 1e6,
    }


def blocks(name: str, options: argparse.Namespace) -> None:
    keras.config.set_dtype_policy("mixed_bfloat16")
    rows: list[dict[str, float]] = []
    for shape in options.shape or SHAPES[name]:
        block = literal.Literal(name) if options.literal else layers.BLOCKS[name]()
        rows.append(block_counts(block, *shape))
        if len(rows) == 1:
            heading(f"{name}, forward and backward on an H100", "batch, side, C", *rows[0])
        row(", ".join(map(str, shape)), *rows[-1].values())
    row("geometric mean", *(geometric_mean(r[key] for r in rows) for key in ("kernels", "passes")))


class Counter(keras.callbacks.Callback):
    """Compiles the step that `fit` is about to take, prints its row, and stops the run."""

    def __init__(self, name: str, gpu: str, batch: Any) -> None:
        super().__init__()
        self.name, self.gpu, self.batch = name, gpu, batch

    def on_train_begin(self, logs: Any = None) -> None:
        model = self.model
        own = model.trainable_variables, model.non_trainable_variables
        groups = *own, model.optimizer.variables, model.metrics_variables
        state = tuple([variable.value for variable in group] for group in groups)
        program = compiled(self.gpu, model.train_step, state, self.batch)
        counts, scratch = hlo.count(program.as_text()), program.memory_analysis().temp_size_in_bytes
        row(self.name, self.gpu, counts.kernels, counts.branches, counts.loops, scratch / 1e6)
        raise KeyboardInterrupt


def steps() -> None:
    """Compile the step that `recipes.fit` would run."""
    keras.config.set_dtype_policy("float32")
    boxes = data.load("sample_boxes", (240, 320))
    noise = np.random.default_rng(0).integers(0, 255, (200, 32, 32, 3), "uint8")
    sites = dict(
        zip(find_sites(applications.ResNet20(), "mscam_wide")[::-1], layers.BLOCKS, strict=False)
    )
    mask = tasks.Mask(lambda: np.eye(240, 320, dtype="uint8"), np.arange(256), {0: 1, 1: 1}, 0)
    split = dataclasses.replace(boxes.train, labels=np.array([mask] * len(boxes.train)))
    masks = data.Dataset(split, split, boxes.class_names, boxes.image_shape, tasks.Segmentation([]))
    dense: dict[str, Any] = {
        "input_shape": boxes.image_shape,
        "classes": 3,
        "context": "c3",
        "weights": None,
        "depth": 18,
    }
    jobs = {
        "ResNet-20 with every block": (
            applications.ResNet20(classes=2, context_after=sites),
            data.load((noise, np.arange(200) % 2)),
            "fast",
        ),
        "DeepLabV2 with C3": (applications.DeepLabV2(**dense), masks, "segment"),
        "Faster R-CNN with C3": (applications.FasterRCNN(**dense), boxes, "detect"),
    }
    heading("A whole training step", "model", "GPU", "kernels", "branches", "loops", "scratch MB")
    for name, (model, dataset, key) in jobs.items():
        recipe, size = recipes.get(key), dataset.image_shape[:2]
        batch = data.training_batch(
            dataset.train, size, recipe.augmentation, recipe.batch_size, 0, 0, task=dataset.task
        )
        for gpu, precision in (("H100", "mixed_bfloat16"), ("T4", "mixed_float16")):
            counter = Counter(name, gpu, batch)
            with contextlib.suppress(KeyboardInterrupt):
                recipes.fit(
                    model, dataset, recipe, precision=precision, callbacks=[counter], verbose=0
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=[*SHAPES, "steps"])
    parser.add_argument("--shape", nargs=3, type=int, action="append", help="may be repeated")
    parser.add_argument("--literal", action="store_true", help="count the papers' formulation")
    options = parser.parse_args()
    _backend.on_accelerator = lambda: True  # type: ignore[assignment]
    for part in options.parts:
        steps() if part == "steps" else blocks(part, options)


if __name__ == "__main__":
    main()
