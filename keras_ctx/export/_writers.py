"""Writing each format. With samples it is int8, by the runtime's own quantiser."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

Convert = Callable[[Path, str], None]
"""Writes the model to a path, in one of Keras's formats."""

Samples = list[dict[str, np.ndarray]]
"""Batches to calibrate on, each by the names of the model's inputs."""

_LEAST_SCALE = 1e-6
# The rest stays in float32. That includes the attention, which 8 bits would coarsen.
_ONNX_OPERATIONS = ["Conv", "ConvTranspose", "MatMul", "Gemm", "Relu", "Clip", "Add", "MaxPool"]
_ONNX_OPERATIONS += ["AveragePool", "GlobalAveragePool", "Concat", "Pad", "Mul"]


def write_saved_model(convert: Convert, path: Path, samples: Samples) -> None:
    convert(path, "tf_saved_model")


def write_litert(convert: Convert, path: Path, samples: Samples) -> None:
    """Go through a SavedModel, as Keras 3.13's own LiteRT export drops the signature."""
    import tensorflow as tf

    saved = path.with_name("saved_model")
    convert(saved, "tf_saved_model")
    converter = tf.lite.TFLiteConverter.from_saved_model(str(saved), ["serving_default"])
    if samples:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: iter(samples)
    content = converter.convert()
    if unsafe := samples and _unsafe_in_int8(content):
        options = tf.lite.experimental.QuantizationDebugOptions(denylisted_nodes=unsafe)
        content = tf.lite.experimental.QuantizationDebugger(
            converter=converter, debug_dataset=lambda: iter(samples), debug_options=options
        ).get_nondebug_quantized_model()
    path.write_bytes(_without_inner_names(content) if samples else content)


def _without_inner_names(content: bytes) -> bytes:
    """Names are a large part of a small int8 file, which refers to tensors by index."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    model, builder = schema.ModelT.InitFromPackedBuf(content), flatbuffers.Builder()
    for graph in model.subgraphs:
        for index in set(range(len(graph.tensors))) - {*graph.inputs, *graph.outputs}:
            graph.tensors[index].name = None
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _unsafe_in_int8(content: bytes) -> list[str]:
    """Name the operations that must stay in float32."""
    from ai_edge_litert import schema_py_generated as schema

    model = schema.ModelT.InitFromPackedBuf(content)
    graph, kinds = model.subgraphs[0], [code.builtinCode for code in model.operatorCodes]
    unsafe = (*_around_silent_tensors(graph), *_divisions(graph, kinds, schema.BuiltinOperator))
    return [graph.tensors[operation.outputs[0]].name.decode() for operation in unsafe]


def _divisions(graph: Any, kinds: list[int], known: Any) -> Iterator[Any]:
    """Yield each division, and the operations back to the one that computes its divisor.

    In int8 a small divisor, such as C3's for a channel unlike the others, would round to zero.
    """
    makers = {index: operation for operation in graph.operators for index in operation.outputs}
    moves = known.STRIDED_SLICE, known.SLICE, known.RESHAPE
    for operation in graph.operators:
        if kinds[operation.opcodeIndex] == known.DIV:
            yield operation
            maker = makers.get(operation.inputs[1])
            while maker:
                yield maker
                maker = makers.get(maker.inputs[0]) if kinds[maker.opcodeIndex] in moves else None


def _around_silent_tensors(graph: Any) -> list[Any]:
    """Return the operations that give or take a tensor that was always zero, as after a dead ReLU.

    XNNPACK refuses such a tensor's scale.
    """
    scales = {
        index: getattr(graph.tensors[index].quantization, "scale", None)
        for operation in graph.operators
        for index in operation.outputs
    }
    silent = {i for i, scale in scales.items() if scale is not None and scale[0] < _LEAST_SCALE}
    return [x for x in graph.operators if silent.intersection((*x.inputs, *x.outputs))]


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
