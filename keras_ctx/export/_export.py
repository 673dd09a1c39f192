"""The steps of an export: convert, run, compare, and only then keep."""

import contextlib
import functools
import importlib.util
import os
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ctx import _backend, _checks, _files, tasks
from keras_ctx.export import _checking, _examples, _sidecar
from keras_ctx.export._targets import TARGETS, Target
from keras_ctx.layers import Detections
from keras_ctx.recipes.inference import ModelLike, Runner, opened
from keras_ctx.surgery import graph, subclasses
from keras_ctx.surgery.copying import copy_model

_SAVED_MODEL_ENTRIES = {"saved_model.pb", "fingerprint.pb", "variables", "assets"}
_FLOAT_IMAGES = 32


def export(
    model: ModelLike,
    path: str | os.PathLike[str],
    format: str | None = None,
    *,
    images: Any = None,
    quantize: str | None = None,
    tolerance: float = 1e-3,
    overwrite: bool = False,
) -> Path:
    """Write `model` for deployment, with its own dynamic axes, and `<path>.json` on how to use it.

    The file is first run in its real runtime. It reaches `path` only if it matches the model.

    Args:
        model: Any Keras model, or its `.keras` file. Mixed precision is exported as float32.
        path: The file to write, or the folder for a SavedModel.
        format: `"onnx"`, `"litert"` or `"saved_model"`. By default `.onnx` and `.tflite` paths
            give the first two, and a path with no suffix gives the last.
        images: A batch of the model's inputs, image files, a folder of them, the result of
            `data.load` or a source for it. A sample of up to 512 is used. The default is random
            images in 0-255, 64 pixels on any unknown side. A subclassed model needs arrays.
        quantize: `"int8"` for ONNX or LiteRT. Half of `images` calibrate it. How often it agrees
            with the model on the other half is printed, and written in the JSON.
        tolerance: For float32, the largest norm of the error over the norm of each output.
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
    _checks.choice("quantize", quantize, (None,) if format == "saved_model" else (None, "int8"))
    _checks.number("tolerance", tolerance, "[0, inf)")
    if quantize and images is None:
        _checks.reject("images", "some of your own, to calibrate int8 on (--data)", images)
    _require_runtime(str(format), target)
    _require_free(path, overwrite)
    model = opened(model)
    runner, task = _as_run(model)
    model = subclasses.with_preprocessor(model)
    is_detector = any(isinstance(layer, Detections) for layer in graph.all_layers(model))
    if is_detector and (quantize or format == "litert"):
        raise ValueError(
            f"{quantize or 'LiteRT'} cannot hold a detector's suppression. Export it to ONNX or "
            "SavedModel, in float32."
        )

    signature = _examples.signature(model, images)
    specs = keras.tree.flatten(signature)
    names, batch_size = [spec.name for spec in specs], specs[0].shape[0]
    arrays = _examples.gather(images, specs, runner, task)
    calibration, judged = _examples.halves(arrays)
    batches = _examples.batches(
        judged if quantize else [x[:_FLOAT_IMAGES] for x in arrays], batch_size
    )
    if not batch_size:  # a file can be right at one batch size alone
        batches.append([x[:1] if len(x) > 1 else np.concatenate([x, x]) for x in batches[0]])
    model = _exportable(model)

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".keras_ctx-", dir=path.parent) as scratch:
        draft = Path(scratch, f"model{target.suffix}")
        dtype = None if format == "saved_model" else quantize or "float32"
        convert = functools.partial(_convert, model, signature, dtype)
        samples = _examples.batches(calibration, batch_size) if quantize else []
        target.write(convert, draft, [dict(zip(names, x, strict=True)) for x in samples])
        pack = functools.partial(keras.tree.pack_sequence_as, signature)
        with _backend.true_float32():
            run = target.load(draft, names)
            pairs = [(run(x), _backend.predict_once(model, pack(x))) for x in batches]
        del run  # a runtime may hold the file open
        require = _checking.require_same_objects if is_detector else _checking.require_match
        for pair in () if quantize else pairs:
            require(*pair, tolerance)
        check = (
            None if is_detector else _checking.summary(pairs if batch_size else pairs[:-1], task)
        )
        if quantize and check:
            _checking.require_near(check)
            _report(check)

        _require_free(path, overwrite)
        if path.is_dir() or (path.exists() and draft.is_dir()):
            path.rename(Path(scratch, "replaced"))
        draft.replace(path)
        text = _sidecar.text(runner, task, format=format, quantize=quantize, check=check)
        _files.write_text(_sidecar.path_for(path), text)
    return path


def _as_run(model: keras.Model) -> tuple[Runner | None, tasks.Task | None]:
    """Return how `predict` would run the model, and its task, as far as it could."""
    runner = task = None
    with contextlib.suppress(ValueError):  # any model exports, not only one that does a task
        runner = Runner(model)
        task = runner.task()
    return runner, task


def _convert(
    model: keras.Model, signature: Any, dtype: str | None, path: Path, format: str
) -> None:
    with _backend.converting(dtype):
        _in_inference_mode(model).export(
            str(path), format, verbose=False, input_signature=[signature]
        )


def _report(check: dict[str, Any]) -> None:
    if check["agreement"] is None:
        result = f"differs from the model by {check['error']:.1%} of its outputs' norm"
    else:
        result = f"agrees with the model on {check['agreement']:.1%} of its predictions"
    print(f"The int8 file {result}, over {check['images']:,} images.", flush=True)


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
    _sidecar.require_free(path)
