"""The context blocks, two baselines, the two ways to add your own, and helpers that models hold."""

from keras_ctx.layers._block import Block
from keras_ctx.layers._c3 import C3
from keras_ctx.layers._cbam import CBAM
from keras_ctx.layers._context_aware_residual import ContextAwareResidual
from keras_ctx.layers._detections import Detections
from keras_ctx.layers._gated import Gated
from keras_ctx.layers._metadata import Metadata
from keras_ctx.layers._mscam import MSCAM
from keras_ctx.layers._mssam import MSSAM
from keras_ctx.layers._proposals import Proposals
from keras_ctx.layers._resize_like import ResizeLike
from keras_ctx.layers._roi_align import RoIAlign
from keras_ctx.layers._squeeze_excite import SqueezeExcite
from keras_ctx.layers._wide_mscam import WideMSCAM

BLOCKS: dict[str, type[Block]] = {
    block.key: block
    for block in (C3, MSCAM, WideMSCAM, MSSAM, ContextAwareResidual, SqueezeExcite, CBAM)
}
"""Each block by the name that `insert_blocks` and `context=` take."""

__all__ = [
    "BLOCKS",
    "C3",
    "CBAM",
    "MSCAM",
    "MSSAM",
    "Block",
    "ContextAwareResidual",
    "Detections",
    "Gated",
    "Metadata",
    "Proposals",
    "ResizeLike",
    "RoIAlign",
    "SqueezeExcite",
    "WideMSCAM",
]
