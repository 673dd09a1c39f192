"""Writing each format. With samples it is int8, by the runtime's own quantiser."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Convert = Callable[[Path, str], None]
"""Writes the model to a path, in one of Keras's formats."""

Samples = list[dict[str, np.ndarray]]
"""Batches to calibrate on, each by the names of the model's inputs."""

# The rest stays in float32. That includes the attention, which 8 bits would coarsen.
_ONNX_OPERATIONS = ["Conv", "ConvTranspose", "MatMul", "Gemm", "Relu", "Clip", "Add", "MaxPool"]
_ONNX_OPERATIONS += ["AveragePool", "GlobalAveragePool", "Concat", "Pad", "Mul"]


def write_saved_model(convert: Convert, path: Path, samples: Samples) -> None:
    convert(path, "tf_saved_model")


def write_litert(convert: Convert, path: Path, samples: Samples) -> None:
    """Go through a SavedModel, as Keras 3.13's own LiteRT export drops the signature."""
    import tensorflow as tf

    from keras_ctx.export import _litert_graph

    saved = path.with_name("saved_model")
    convert(saved, "tf_saved_model")
    converter = tf.lite.TFLiteConverter.from_saved_model(str(saved), ["serving_default"])
    if samples:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: iter(samples)
    content = converter.convert()
    if unsafe := samples and _litert_graph.unsafe_in_int8(content):
        options = tf.lite.experimental.QuantizationDebugOptions(denylisted_nodes=unsafe)
        content = tf.lite.experimental.QuantizationDebugger(
            converter=converter, debug_dataset=lambda: iter(samples), debug_options=options
        ).get_nondebug_quantized_model()
    path.write_bytes(_litert_graph.compacted(content) if samples else content)


def write_onnx(convert: Convert, path: Path, samples: Samples) -> None:
    convert(path, "onnx")
    if samples:
        _quantize_onnx(path, samples)


def _quantize_onnx(path: Path, samples: Samples) -> None:
    import onnx
    from onnxruntime import quantization

    quantization.quant_pre_process(path, path, skip_symbolic_shape=True)  # folds batch norm
    model = onnx.load(path)
    names = [entry.name for entry in model.graph.input]
    batches = (dict(zip(names, batch.values(), strict=True)) for batch in samples)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(batches, None)

    quantization.quantize_static(
        model,
        path,
        Reader(),
        op_types_to_quantize=_ONNX_OPERATIONS,
        per_channel=True,
        reduce_range=True,  # or sums saturate on an x86 CPU without VNNI
        activation_type=quantization.QuantType.QUInt8,
        extra_options={"MatMulConstBOnly": True},
    )
    model = onnx.load(path)
    _shorten_names(model.graph)
    onnx.save(model, path)


def _shorten_names(graph: Any) -> None:
    """A small network's names would outweigh its int8 weights."""
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        return  # a branch refers to the names around it
    short = {"": ""} | {end.name: end.name for end in (*graph.input, *graph.output)}

    def shorten(name: str) -> str:
        return short.setdefault(name, f"_{len(short)}")

    for tensor in graph.initializer:
        tensor.name = shorten(tensor.name)
    for node in graph.node:
        node.ClearField("name")
        node.input[:], node.output[:] = (
            map(shorten, list(node.input)),
            map(shorten, list(node.output)),
        )
    graph.ClearField("value_info")
