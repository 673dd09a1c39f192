from pathlib import Path

import huggingface_hub
import keras
import matplotlib
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from keras_ctx import applications, data, recipes
from keras_ctx.applications import _imagenet
from tests.helpers import ROOT, images, predict, python, relative_error

FIXTURE = ROOT / "tests/fixtures/timm_logits.npz"


@pytest.mark.parametrize(
    ("depth", "context"),
    [(34, None), (50, "c3"), (18, None), (18, "mscam"), (18, "se"), (18, "cbam")],
)
def test_predicts_as_timm_does_from_the_file_on(tmp_path, depth, context):
    """The fixture is timm's logits, through its own transform, for a photo and its top half."""
    photo = Path(matplotlib.get_data_path(), "sample_data/grace_hopper.jpg")
    Image.open(photo).crop((0, 0, 511, 300)).save(tmp_path / "wide.png")
    files, logits = [photo, tmp_path / "wide.png"], np.load(FIXTURE)[f"resnet{depth}"]
    model = applications.CLASSIFIERS[f"resnet{depth}"](classifier_activation=None, context=context)
    photos = data.read_images(files, 224, crop=0.95, interpolation="bicubic")
    assert relative_error(predict(model, photos), logits) < 1e-4
    best = [ranking[0][1] for ranking in recipes.predict(model, files).values()]
    assert best == pytest.approx(keras.ops.softmax(logits).numpy().max(axis=1), rel=1e-3)


def test_other_classes_get_a_new_head_on_the_pretrained_body():
    full, x = applications.ResNet18(input_shape=(64, 64, 3)), images(2, 64, 64, 3)
    other = applications.ResNet18(input_shape=(64, 64, 3), classes=7, context="c3")
    dense = applications.DeepLabV2(depth=18, input_shape=(64, 64, 3))
    assert other.output_shape == (None, 7)
    features = [
        predict(keras.Model(m.input, m.get_layer("avg_pool").output), x) for m in (full, other)
    ]
    np.testing.assert_array_equal(*features)
    # Dilating in place of striding only adds positions between the ones that the ResNet has.
    coarse, fine = (
        predict(keras.Model(m.input, m.get_layer("stage4_out").output), x) for m in (full, dense)
    )
    assert relative_error(fine[:, ::4, ::4], coarse) < 1e-4


@pytest.mark.parametrize(
    ("name", "options", "size"),
    [("MobileNet", {"alpha": 0.25, "input_shape": (128, 128, 3)}, 128), ("Xception", {}, 299)],
)
def test_keras_twin_parity(tmp_path, monkeypatch, name, options, size):
    twin = getattr(keras.applications, name)(weights=None, classifier_activation=None, **options)
    rng = np.random.default_rng(0)
    for weight in twin.weights:
        if len(weight.shape) == 1:
            positive = weight.name in ("gamma", "moving_variance")
            weight.assign(rng.uniform(*((0.5, 1.5) if positive else (-0.2, 0.2)), weight.shape))
        else:
            fan_in = 9 if weight.shape[-1] == 1 else np.prod(weight.shape[:-1])
            weight.assign(rng.standard_normal(weight.shape, "float32") * (1.3 / fan_in) ** 0.5)
    twin.save_weights(tmp_path / "twin.weights.h5")
    monkeypatch.setattr(
        "keras.src.utils.file_utils.get_file", lambda *_, **__: tmp_path / "twin.weights.h5"
    )
    x = images(2, size, size, 3)
    x[1] /= 4
    model = getattr(applications, name)(classifier_activation=None, context="c3", **options)
    ours, theirs = predict(model, x), predict(twin, x / 127.5 - 1)
    assert relative_error(ours, theirs) < 1e-4
    assert relative_error(ours[0] - ours[1], theirs[0] - theirs[1]) < 1e-2


def test_failed_keras_download(monkeypatch):
    def fail(*_, **__):
        raise Exception("URL fetch failure")

    monkeypatch.setattr("keras.src.utils.file_utils.get_file", fail)
    with pytest.raises(OSError, match=r"Check the network.*URL fetch failure"):
        applications.MobileNet(alpha=0.25)


def test_no_network(tmp_path):
    script = "import keras_ctx; keras_ctx.applications.ResNet18()"
    result = python("-c", script, check=False, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert "Could not get the ImageNet weights timm/resnet18.a1_in1k" in result.stderr


def test_damaged_or_foreign_download(tmp_path, monkeypatch):
    path = tmp_path / "model.safetensors"
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: path)
    safetensors.numpy.save_file({"conv1.weight": np.zeros((8, 3, 7, 7), "float32")}, path)
    with pytest.raises(OSError, match="is damaged"):
        applications.ResNet18()
    monkeypatch.setitem(_imagenet.TIMM_RESNETS, 18, _imagenet.Release("local", "main", None))
    with pytest.raises(ValueError, match="another architecture"):
        applications.ResNet18()
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(OSError, match="is damaged"):
        applications.ResNet18()
