"""The published ImageNet weights, and their conversion to this package's layers."""

import hashlib
import re
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_ctx.applications._parts import weighted_layers


class Release(NamedTuple):
    repository: str
    revision: str
    sha256: str | None


TIMM_RESNETS = {
    18: Release(
        "timm/resnet18.a1_in1k",
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    ),
    34: Release(
        "timm/resnet34.a1_in1k",
        "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
        "829a220f9529d2b1ffdc8719d3273463001e0daf411eaf1916865d9db62c0ed2",
    ),
    50: Release(
        "timm/resnet50.a1_in1k",
        "767268603ca0cb0bfe326fa87277f19c419566ef",
        "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
    ),
    101: Release("timm/resnet101.a1_in1k", "main", None),
}
_TIMM_VARIABLES = {
    "kernel": "weight",
    "gamma": "weight",
    "bias": "bias",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
_TIMM_LAYERS = {
    "stem_conv": "conv1",
    "stem_bn": "bn1",
    "predictions": "fc",
    "shortcut_conv": "downsample.0",
    "shortcut_bn": "downsample.1",
}


def load_timm_resnet(depth: int, model: keras.Model, with_head: bool) -> None:
    release = TIMM_RESNETS[depth]
    tensors = _read(release)
    arrays = []
    for layer in weighted_layers(model, with_head):
        prefix = _timm_name(layer.name, last_norm="bn3" if depth >= 50 else "bn2")
        for variable in layer.weights:
            array = tensors.pop(f"{prefix}.{_TIMM_VARIABLES[variable.name]}", np.empty(0))
            arrays.append(array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T)
    unused = [key for key in tensors if not key.startswith("fc.") and "num_batches" not in key]
    if unused:
        raise ValueError(f"{release.repository} is for another architecture: it has {unused[0]}.")
    _assign(model, with_head, arrays, release.repository)


def load_keras_twin(name: str, model: keras.Model, with_head: bool, **options: Any) -> None:
    """Load from `keras.applications.<name>`, whose layers with weights come in the same order."""
    try:
        twin = getattr(keras.applications, name)(
            weights="imagenet", include_top=with_head, **options
        )
    except Exception as error:  # Keras raises a bare Exception when a download fails
        raise OSError(
            f"Could not load the ImageNet weights of keras.applications.{name}. Check the network, "
            f"or delete a damaged download from ~/.keras/models. {error}"
        ) from error
    arrays = twin.get_weights()
    if with_head:  # MobileNet's classifier is a 1x1 convolution there
        arrays[-2] = arrays[-2].reshape(arrays[-2].shape[-2:])
    _assign(model, with_head, arrays, f"keras.applications.{name}")


def _assign(model: keras.Model, with_head: bool, arrays: list[np.ndarray], source: str) -> None:
    variables = [w for layer in weighted_layers(model, with_head) for w in layer.weights]
    for variable, array in zip(variables, arrays, strict=True):
        if array.shape != tuple(variable.shape):
            raise ValueError(
                f"{source} is for another architecture: expected {variable.path} to have shape "
                f"{variable.shape}. Received: {array.shape}"
            )
        variable.assign(np.ascontiguousarray(array))


def _timm_name(name: str, last_norm: str) -> str:
    match = re.fullmatch(r"stage(\d)_block(\d+)_(\w+)", name)
    if not match:
        return _TIMM_LAYERS[name]
    part = last_norm if match[3] == "branch" else _TIMM_LAYERS.get(match[3], match[3])
    return f"layer{match[1]}.{int(match[2]) - 1}.{part}"


def _read(release: Release) -> dict[str, np.ndarray]:
    import huggingface_hub
    import safetensors.numpy

    try:
        path = huggingface_hub.hf_hub_download(
            release.repository, "model.safetensors", revision=release.revision
        )
    except Exception as error:  # the client's errors have no common base
        raise OSError(
            f"Could not get the ImageNet weights {release.repository} from Hugging Face or its "
            f"local cache. Check the network, or pass `weights=None`. {error}"
        ) from error
    damaged = f"{Path(path).resolve()} is damaged. Delete it, and it will be downloaded again."
    with Path(path).open("rb") as file:
        if release.sha256 and hashlib.file_digest(file, "sha256").hexdigest() != release.sha256:
            raise OSError(damaged)
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise OSError(damaged) from error
