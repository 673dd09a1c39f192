"""Export to SavedModel, ONNX and LiteRT, checked in the real runtime before it is kept."""

import functools
import importlib.util
import os
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ctx import _checks
from keras_ctx._backend import predict_once
from keras_ctx._export_targets import TARGETS, Target
from keras_ctx.layers import Detections
from keras_ctx.surgery import graph, subclasses
from keras_ctx.surgery.copying import copy_model

_SAVED_MODEL_ENTRIES = {"saved_model.pb", "fingerprint.pb", "variables", "assets"}


class ExportMismatch(RuntimeError):
    """The exported file does not give the model's outputs."""


def export(
    model: keras.Model,
    path: str | os.PathLike[str],
    format: str | None = None,
    *,
    images: Any = None,
    tolerance: float = 1e-3,
    overwrite: bool = False,
) -> Path:
    """Write `model` for deployment, in float32 and with the model's own dynamic axes.

    The file is first run on two batch sizes. It reaches `path` only if it matches the model.

    Args:
        model: Any Keras model. A mixed-precision one is exported as its float32 copy.
        path: The file to write, or the folder for a SavedModel.
        format: `"onnx"`, `"litert"` or `"saved_model"`. By default `.onnx` and `.tflite` paths
            give the first two, and a path with no suffix gives the last.
        images: Inputs to check with. The default is random images in 0-255, 64 pixels on any
            unknown side. A subclassed model needs them.
        tolerance: The largest norm of the error, over the norm of each output.
        overwrite: Whether to replace an existing file, or an existing SavedModel.

    Raises:
        ExportMismatch: If the file's outputs differ. Nothing is left behind.
        ImportError: If the format's runtime is missing. The message gives the install command.

    Example:

    >>> export.export(applications.CifarResNet(8, context="se"), "network.onnx").name
    'network.onnx'
    """
    path = Path(path).expanduser()
    by_suffix = {target.suffix: name for name, target in TARGETS.items()}
    format = "saved_model" if format == "tf_saved_model" else format or by_suffix.get(path.suffix)
    target = TARGETS[_checks.choice("format", format, TARGETS)]
    _checks.number("tolerance", tolerance, "[0, inf)")
    _require_runtime(str(format), target)
    _require_free(path, overwrite)
    model = subclasses.with_preprocessor(model)
    is_detector = any(isinstance(layer, Detections) for layer in graph.all_layers(model))
    if is_detector and format == "litert":
        raise ValueError(
            "LiteRT cannot hold a detector's suppression. Export it to ONNX or SavedModel."
        )
    check = _require_same_objects if is_detector else _require_match
    batches, signature = _examples(model, images)
    copy = _exportable(model)
    expected = [predict_once(copy, batch) for batch in batches]
    model = _in_inference_mode(copy)

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".keras_ctx-", dir=path.parent) as scratch:
        draft = Path(scratch, f"model{target.suffix}")
        model.export(str(draft), target.keras_format, verbose=False, input_signature=[signature])
        run = target.load(draft, [spec.name for spec in keras.tree.flatten(signature)])
        for batch, outputs in zip(batches, expected, strict=True):
            check(run(keras.tree.flatten(batch)), outputs, tolerance)
        del run  # a runtime may hold the file open
        _require_free(path, overwrite)
        if path.is_dir() or (path.exists() and draft.is_dir()):
            path.rename(Path(scratch, "replaced"))
        draft.replace(path)
    return path


def _exportable(model: keras.Model) -> keras.Model:
    """Return the model, or a copy if it has parts that the converters get wrong."""

    def normalizations(model: keras.Model) -> list[keras.Layer]:
        return [x for x in graph.all_layers(model) if isinstance(x, keras.layers.Normalization)]

    is_16_bit = any("float16" in layer.compute_dtype for layer in graph.all_layers(model))
    if not is_16_bit and not (normalizations(model) and graph.has_graph(model)):
        return model
    copy = copy_model(model, policy="float32")
    for layer in normalizations(copy):  # as tensors, these become extra inputs of an ONNX file
        layer.mean, layer.variance = map(keras.ops.convert_to_numpy, (layer.mean, layer.variance))
    return copy


def _in_inference_mode(model: keras.Model) -> keras.Model:
    """Keras exports with `training` unset, which its augmentation layers take to mean training."""

    class Inference(keras.Model):
        def call(self, inputs: Any) -> Any:
            return self.model(inputs, training=False)

    wrapper = Inference(name=model.name, dtype="float32")
    wrapper.model, wrapper.built = model, True
    return wrapper


def _examples(model: keras.Model, images: Any) -> tuple[list[Any], Any]:
    """Return the batches to check with, and the signature to export."""
    if graph.has_graph(model):
        declared = graph.inputs_of(model)
    elif images is None:
        _checks.reject("images", "given for a subclassed or unbuilt model", images)
    else:
        declared = keras.tree.map_structure(
            lambda x: keras.KerasTensor((None, *x.shape[1:])), images
        )
    symbols = keras.tree.flatten(declared)
    if images is None:
        random = np.random.default_rng(0)
        shapes = [(x.shape[0] or 3, *(side or 64 for side in x.shape[1:])) for x in symbols]
        arrays = [random.uniform(0, 255 if len(shape) > 3 else 1, shape) for shape in shapes]
    else:
        arrays = [keras.ops.convert_to_numpy(x) for x in keras.tree.flatten(images)]
    arrays = [array.astype(x.dtype) for array, x in zip(arrays, symbols, strict=True)]
    smaller = [x[:1] if len(x) > 1 else np.concatenate([x, x]) for x in arrays]
    names = [x.name if graph.has_graph(model) else f"input_{i}" for i, x in enumerate(symbols)]
    specs = [keras.InputSpec(x.dtype, x.shape, name=n) for x, n in zip(symbols, names, strict=True)]
    batches = [arrays] if symbols[0].shape[0] else [arrays, smaller]
    pack = functools.partial(keras.tree.pack_sequence_as, declared)
    return list(map(pack, batches)), pack(specs)


def _require_runtime(format: str, target: Target) -> None:
    if format != "saved_model" and keras.backend.backend() != "tensorflow":
        raise ValueError(
            f"Export to {format} needs the TensorFlow backend. Save the model as a .keras file, "
            "and load it with KERAS_BACKEND=tensorflow."
        )
    if missing := [name for name in target.modules if importlib.util.find_spec(name) is None]:
        packages = " ".join(name.replace("_", "-") for name in missing)
        raise ImportError(f"Export to {format} needs more packages: `pip install {packages}`")


def _require_free(path: Path, overwrite: bool) -> None:
    if path.is_dir() and any(path.iterdir()):
        entries = {entry.name for entry in path.iterdir()}
        if "saved_model.pb" not in entries or entries - _SAVED_MODEL_ENTRIES:
            raise FileExistsError(
                f"{path} is a folder with other files in it. Choose another path."
            )
    if not overwrite and (path.is_file() or (path / "saved_model.pb").exists()):
        raise FileExistsError(f"{path} exists. Pass `overwrite=True` to replace it.")


def _require_match(actual: list[np.ndarray], expected: list[np.ndarray], tolerance: float) -> None:
    """Runtimes order outputs in their own ways, so each must match one that is still unclaimed."""
    unclaimed = list(actual)
    for wanted in (np.asarray(output, "float64") for output in expected):
        scale = max(float(np.linalg.norm(wanted)), 1e-30)
        errors = [
            np.linalg.norm(x - wanted) / scale if x.shape == wanted.shape else np.inf
            for x in unclaimed
        ]
        error = min(errors, default=np.inf)
        if not error <= tolerance:
            raise ExportMismatch(
                f"The exported file differs from the model by {error:.2g} of an output's norm, on "
                f"a batch of {len(wanted)}. The tolerance is {tolerance:g}. No file was kept."
            )
        del unclaimed[errors.index(error)]


def _require_same_objects(
    actual: list[np.ndarray], expected: list[np.ndarray], tolerance: float
) -> None:
    """Rounding can swap two scores or flip a suppression, so nine objects in ten must agree."""

    def objects(outputs: list[np.ndarray]) -> np.ndarray:
        classes, scores, boxes = sorted(outputs, key=lambda x: (x.ndim, x.dtype.kind == "f"))
        return np.dstack([classes, scores, boxes / 100]).astype("float64")

    for ours, theirs in zip(objects(expected), objects(actual), strict=True):
        is_same = np.abs(ours[:, None] - theirs).max(axis=2) <= 10 * tolerance
        shares = (is_same.any(axis=1)[ours[:, 0] >= 0], is_same.any(axis=0)[theirs[:, 0] >= 0])
        if any(len(found) and found.mean() < 0.9 for found in shares):
            raise ExportMismatch(
                "The exported file finds other objects than the model. No file was kept."
            )
