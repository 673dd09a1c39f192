"""A convolution that trains in Winograd's form, for the copy that `fit` trains.

Inference keeps the backend's own operation, which runtimes and converters know how to fuse.
"""

import keras
from keras import ops

from keras_ctx._ops import winograd
from keras_ctx._ops.tensors import Tensor


@keras.saving.register_keras_serializable(package="keras_ctx")
class Conv2D(keras.layers.Conv2D):
    """The same numbers and weights as Keras's layer, which it defers to outside the usual case."""

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        rate = self.dilation_rate[0]
        is_candidate = training and self._is_usual()
        tiles = is_candidate and winograd.choose_tiles(inputs, self.filters, [rate], training=True)
        if not tiles:
            return super().call(inputs)
        outputs = winograd.convolve(inputs, ops.convert_to_tensor(self.kernel), rate, tiles[0])
        return self.activation(ops.add(outputs, self.bias) if self.use_bias else outputs)

    def _is_usual(self) -> bool:
        return (
            (self.kernel_size, self.strides, self.groups) == ((3, 3), (1, 1), 1)
            and (self.padding, self.data_format) == ("same", "channels_last")
            and self.dilation_rate[0] == self.dilation_rate[1]
            and self.compute_dtype == "float32"
        )
