"""Export to SavedModel, ONNX and LiteRT, checked in the real runtime before it is kept."""

from keras_ctx.export._checking import ExportMismatch
from keras_ctx.export._export import export
from keras_ctx.export._targets import TARGETS

__all__ = ["TARGETS", "ExportMismatch", "export"]
