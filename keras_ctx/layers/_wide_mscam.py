"""The recommended block."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_ctx.layers._mscam import MSCAM


@keras.saving.register_keras_serializable(package="keras_ctx")
class WideMSCAM(MSCAM):
    """`MSCAM` with no bottleneck in its excitations.

    By default `insert_blocks` puts one after every unit of a network. Given the name
    `"mscam_wide"`, it also lowers `width` until they add at most a quarter to the multiply-adds.
    """

    key = "mscam_wide"

    def __init__(
        self,
        reduction: int = 1,
        grids: Sequence[int] = (2, 4),
        width: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(reduction, grids, width, **kwargs)
