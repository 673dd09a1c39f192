import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np

ROOT = Path(__file__).parent.parent


def as_float64(tensor):
    return keras.ops.convert_to_numpy(keras.ops.cast(tensor, "float32")).astype("float64")


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-12)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def randomize(block, seed=1):
    """Give a built block non-zero biases and an open gate."""
    rng = np.random.default_rng(seed)
    for weight in block.weights:
        if weight.name == "gate":
            weight.assign(0.75)
        elif weight.name.endswith("bias"):
            weight.assign(rng.uniform(0.05, 0.3, weight.shape))
    return block


def environment(**variables):
    return {**os.environ, "PYTHONPATH": str(ROOT), **variables}


def python(*arguments, cwd=ROOT, check=True, **variables):
    """Run a new interpreter and return its result."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment(**variables),
        capture_output=True,
        text=True,
    )
    assert not check or result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
    return result
