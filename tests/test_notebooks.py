"""Executes every notebook, with its parameters pointed at small local data."""

import inspect

import nbclient
import nbformat
import numpy as np
import pytest
from PIL import Image

from tests.helpers import ROOT, toy_arrays, toy_model

PETS = """
IMAGE_SIZE, EPOCHS = 32, 1
import tensorflow as tf, tensorflow_datasets as tfds

def load(name, split):
    pets = {"image": tf.random.uniform((5, 40, 50, 3), 0, 255, "int32"),
            "segmentation_mask": tf.random.uniform((5, 40, 50, 1), 1, 4, "int32")}
    assert set(pets) <= set(tfds.builder(name, data_dir=".").info.features)
    return tf.data.Dataset.from_tensor_slices({k: tf.cast(v, "uint8") for k, v in pets.items()})

tfds.core.utils.gcs_utils._is_gcs_disabled = True
tfds.load = load
"""
OVERRIDES = {
    "1_add_a_block": "EPOCHS = 1",
    "2_finetune_and_export": "PHOTOS, IMAGE_SIZE, EPOCHS = 'photos', 64, 1",
    "3_compare_blocks": (
        f"import keras\nfrom keras_ctx import insert_blocks\n{inspect.getsource(toy_model)}"
        "MODEL, DATA, EPOCHS, SEEDS = toy_model, 'toy.npz', 1, 1"
    ),
    "4_look_inside": (
        "EPOCHS = 1\nimport keras_ctx.data as d\nload = d.load\nd.load = lambda _: load('ten.npz')"
    ),
    "5_segment_images": PETS,
    "6_detect_objects": "IMAGE_SIZE, EPOCHS = (48, 64), 1",
}


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.ipynb")), ids=lambda p: p.stem)
def test_notebook(tmp_path, monkeypatch, path):
    x, y = toy_arrays(count=12)
    np.savez(tmp_path / "toy.npz", x=x, y=y)
    ten = toy_arrays(count=70, side=16, classes=10)
    np.savez(tmp_path / "ten.npz", x_train=ten[0], y_train=ten[1], x_test=ten[0], y_test=ten[1])
    for number, (image, label) in enumerate(zip(x, y, strict=True)):
        (tmp_path / f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / f"photos/{label}/{number}.jpg")

    notebook = nbformat.read(path, as_version=4)
    (parameters,) = (
        cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())
    )
    parameters.source += "\n" + OVERRIDES[path.stem]
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path))
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
