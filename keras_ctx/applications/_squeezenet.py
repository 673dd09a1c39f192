"""SqueezeNet v1.0 (Iandola et al., 2016), with batch norm and the simple bypass."""

from keras import layers

from keras_ctx._ops.tensors import Tensor
from keras_ctx.applications._architecture import Architecture
from keras_ctx.applications._assembly import constructor
from keras_ctx.applications._parts import TORCH_NORM, channel_axis, he_conv, norm

_FIRES = {2: 128, 3: 128, 4: 256, 5: 256, 6: 384, 7: 384, 8: 512, 9: 512}  # output channels
_STAGE_ENDS = {4: "stage1_out", 8: "stage2_out", 9: "stage3_out"}


def _unit(x: Tensor, filters: int, size: int, name: str, stride: int = 1) -> Tensor:
    x = norm(he_conv(x, filters, size, f"{name}_conv", stride), f"{name}_bn", TORCH_NORM)
    return layers.ReLU(name=f"{name}_out")(x)


def _body(x: Tensor, small_stem: bool) -> Tensor:
    x = _unit(x, 96, 3, "stem") if small_stem else _unit(x, 96, 7, "stem", stride=2)
    for fire, channels in _FIRES.items():
        name = f"fire{fire}"
        if fire in (2, 5, 9):
            x = layers.MaxPooling2D(2 if small_stem else 3, 2, "same", name=f"{name}_pool")(x)
        squeezed = _unit(x, channels // 8, 1, f"{name}_squeeze")
        paths = [_unit(squeezed, channels // 2, size, f"{name}_expand{size}") for size in (1, 3)]
        output_name = _STAGE_ENDS.get(fire, f"{name}_out")
        if fire % 2:
            branch = layers.Concatenate(channel_axis(), name=f"{name}_branch")(paths)
            x = layers.Add(name=output_name)([x, branch])
        else:
            x = layers.Concatenate(channel_axis(), name=output_name)(paths)
    return x


SqueezeNet = constructor(
    "SqueezeNet",
    "SqueezeNet with batch norm and the simple bypass. No weights are published for it.",
    Architecture(name="squeezenet", body=_body),
)
