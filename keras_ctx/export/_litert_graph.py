"""Reading and editing the graph in a LiteRT file. It needs the `litert` extra."""

from collections.abc import Iterator
from typing import Any

import flatbuffers
from ai_edge_litert import schema_py_generated as schema

_LEAST_SCALE = 1e-6
_KINDS = schema.BuiltinOperator
_MOVES = _KINDS.STRIDED_SLICE, _KINDS.SLICE, _KINDS.RESHAPE


def compacted(content: bytes) -> bytes:
    """Drop inner names and empty buffers, which are a large part of a small int8 file."""
    model, builder = schema.ModelT.InitFromPackedBuf(content), flatbuffers.Builder()
    _drop_empty_buffers(model)
    for graph in model.subgraphs:
        for index in set(range(len(graph.tensors))) - {*graph.inputs, *graph.outputs}:
            graph.tensors[index].name = None
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _drop_empty_buffers(model: Any) -> None:
    """Only the first stays, which the format lets every tensor without data share."""
    kept = [i for i, buffer in enumerate(model.buffers) if i == 0 or buffer.data is not None]
    places = {old: new for new, old in enumerate(kept)}
    tensors = [tensor for graph in model.subgraphs for tensor in graph.tensors]
    for entry in (*tensors, *(model.metadata or ())):
        entry.buffer = places.get(entry.buffer, 0)
    model.buffers = [model.buffers[i] for i in kept]


def unsafe_in_int8(content: bytes) -> list[str]:
    """Name the operations that must stay in float32."""
    model = schema.ModelT.InitFromPackedBuf(content)
    graph, kinds = model.subgraphs[0], [code.builtinCode for code in model.operatorCodes]
    unsafe = (*_around_silent_tensors(graph), *_divisions(graph, kinds))
    return [graph.tensors[operation.outputs[0]].name.decode() for operation in unsafe]


def _divisions(graph: Any, kinds: list[int]) -> Iterator[Any]:
    """Yield each division, and the operations back to the one that computes its divisor.

    In int8 a small divisor, such as C3's for a channel unlike the others, would round to zero.
    """
    makers = {index: operation for operation in graph.operators for index in operation.outputs}
    for operation in graph.operators:
        if kinds[operation.opcodeIndex] == _KINDS.DIV:
            yield operation
            maker = makers.get(operation.inputs[1])
            while maker:
                yield maker
                maker = makers.get(maker.inputs[0]) if kinds[maker.opcodeIndex] in _MOVES else None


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
