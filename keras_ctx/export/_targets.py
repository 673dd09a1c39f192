"""Each format that `export` writes, and how to run a file of it in its real runtime."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_ctx.export._writers import Convert, Samples, write_litert, write_onnx, write_saved_model

Runner = Callable[[list[np.ndarray]], list[np.ndarray]]


def _load_saved_model(path: Path, names: list[str]) -> Runner:
    import tensorflow as tf

    loaded = tf.saved_model.load(str(path))

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        inputs = dict(zip(names, map(tf.constant, arrays), strict=True))
        return [output.numpy() for output in loaded.signatures["serve"](**inputs).values()]

    return run


def _load_onnx(path: Path, names: list[str]) -> Runner:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    own = [entry.name for entry in session.get_inputs()]
    return lambda arrays: list(session.run(None, dict(zip(own, arrays, strict=True))))


def _load_litert(path: Path, names: list[str]) -> Runner:
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(str(path)).get_signature_runner()
    own = sorted(runner.get_input_details())
    keys = names if set(names) == set(own) else own
    return lambda arrays: list(runner(**dict(zip(keys, arrays, strict=True))).values())


class Target(NamedTuple):
    keras_format: str
    suffix: str
    modules: tuple[str, ...]
    load: Callable[[Path, list[str]], Runner]
    write: Callable[[Convert, Path, Samples], None]


TARGETS = {
    "onnx": Target("onnx", ".onnx", ("onnx", "onnxruntime", "tf2onnx"), _load_onnx, write_onnx),
    "litert": Target("litert", ".tflite", ("ai_edge_litert",), _load_litert, write_litert),
    "saved_model": Target(
        "tf_saved_model", "", ("tensorflow",), _load_saved_model, write_saved_model
    ),
}
