"""Arrays, .npz files, the packaged sample, TFDS, and augmentation."""

import sys

import numpy as np
import pytest

from keras_ctx import data
from tests.helpers import images, toy_arrays


def test_sample():
    dataset = data.load("sample")
    assert (len(dataset.train), len(dataset.validation), dataset.image_shape) == (
        3800,
        800,
        (28, 28, 1),
    )
    assert dataset.class_names[9] == "Ankle boot"
    assert data.plain_batch(data.load("sample", 40).train, np.arange(2), (40, 40)).shape == (
        2,
        40,
        40,
        1,
    )


@pytest.mark.parametrize(
    "encode",
    [
        lambda y: y[:, None],
        lambda y: y.astype("float32"),
        lambda y: np.eye(3)[y],
        lambda y: y.astype(str),
        list,
    ],
)
def test_labels_in_every_usual_form(encode):
    x, y = toy_arrays()
    dataset = data.load(((x, encode(y)), (x[:5], encode(y[:5]))))
    assert dataset.class_names == ["0", "1", "2"]
    np.testing.assert_array_equal(dataset.train.labels, y)


def test_npz_and_its_fingerprint(tmp_path):
    x, y = toy_arrays()
    np.savez(
        tmp_path / "a.npz",
        X_train=x,
        y_train=y,
        x_test=x[:4],
        y_test=y[:4],
        class_names=list("rgb"),
    )
    dataset = data.load(tmp_path / "a.npz")
    assert (dataset.class_names, len(dataset.validation)) == (["r", "g", "b"], 4)
    assert dataset.train.fingerprint() == data.load(((x, y), (x, y))).train.fingerprint()
    x[17, 3, 3, 0] ^= 1
    assert dataset.train.fingerprint() != data.load(((x, y), (x, y))).train.fingerprint()
    np.savez(tmp_path / "b.npz", pictures=x)
    with pytest.raises(ValueError, match=r"x_train and y_train.*pictures"):
        data.load(tmp_path / "b.npz")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x / 255, y), "pixels in 0-255"),
        (lambda x, y: (x * np.nan, y), "pixels in 0-255"),
        (lambda x, y: (x.transpose(0, 3, 1, 2), y), "Expected images"),
        (lambda x, y: (x, y[1:]), "one label for each of 48"),
        (lambda x, y: (x, y + 1), r"no training images: \['0'\]"),
        (lambda x, y: (x, y - 1), "whole numbers from 0"),
        (lambda x, y: (x, y * 0), "at least two classes"),
        (lambda x, y: x, "a name, a path, or a pair"),
    ],
)
def test_bad_arrays(change, message):
    with pytest.raises(ValueError, match=message):
        data.load(change(*toy_arrays()))


def test_unknown_source():
    with pytest.raises(FileNotFoundError, match="no folder or file"):
        data.load("./no/such/folder")
    with pytest.raises(FileNotFoundError, match=r"Did you mean.*'cifar100'"):
        data.load("cifra100")


def test_tfds_names_a_missing_package_before_any_download(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setattr(tfds.core.DatasetBuilder, "download_and_prepare", None)
    monkeypatch.setitem(sys.modules, "scipy.io", None)
    with pytest.raises(ImportError, match=r"'scipy.*to prepare 'svhn_cropped'"):
        data.load("svhn_cropped", data_dir=tmp_path)
    monkeypatch.setitem(sys.modules, "array_record", None)
    with pytest.raises(ImportError, match="pip install array_record"):
        data.load("cifar10", data_dir=tmp_path)


def test_tfds_prepares_and_reads_the_official_files(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    folder = tmp_path / "download/cifar-10-batches-bin"
    folder.mkdir(parents=True)
    x, y = images(60, 32, 32, 3).astype("uint8"), np.arange(60, dtype="uint8") % 10
    records = np.hstack([y[:, None], x.transpose(0, 3, 1, 2).reshape(60, -1)])
    files = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    for name, part in zip(files, np.split(records, 6), strict=True):
        part.tofile(folder / f"{name}.bin")
    (folder / "batches.meta.txt").write_text("\n".join("abcdefghij"))
    monkeypatch.setattr(
        tfds.download.DownloadManager, "download_and_extract", lambda *_: folder.parent
    )
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)

    for _ in ("prepares", "reuses"):
        dataset = data.load("cifar10", data_dir=tmp_path / "tfds")
        assert (dataset.class_names, dataset.image_shape) == (list("abcdefghij"), (32, 32, 3))
        for split, rows in ((dataset.train, range(50)), (dataset.validation, range(50, 60))):
            found = {split.image(i).tobytes(): split.labels[i] for i in range(len(split))}
            assert found == {x[i].tobytes(): y[i] for i in rows}
    with pytest.raises(ValueError, match="Expected an image classification set"):
        data.load("imdb_reviews", data_dir=tmp_path / "tfds")


def epoch_of(augmentation, epoch=0, seed=0, size=(8, 8)):
    """Return one epoch of 64 copies of an image, in the order of their labels."""
    x = np.repeat(images(1, 8, 8, 3), 64, axis=0)
    train = data.load(((x, np.arange(64)), (x, np.arange(64)))).train
    batches = [
        data.training_batch(train, size, augmentation, 16, seed, 4 * epoch + n) for n in range(4)
    ]
    pixels, labels = map(np.concatenate, zip(*batches, strict=True))
    assert sorted(labels) == list(range(64))
    return x[0], pixels[np.argsort(labels)]


@pytest.mark.parametrize(("fill", "mode"), [("zeros", "constant"), ("reflect", "reflect")])
def test_each_image_draws_its_own_shift(fill, mode):
    image, batch = epoch_of(data.Augmentation(shift=1, fill=fill))
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)), mode)
    shifts = {
        padded[top : top + 8, left : left + 8].tobytes() for top in range(3) for left in range(3)
    }
    assert {x.tobytes() for x in batch} == shifts


def test_alternate_flips():
    (image, first), (_, second) = (
        epoch_of(data.Augmentation(flip="alternate"), epoch) for epoch in (0, 1)
    )
    np.testing.assert_array_equal(first, second[:, :, ::-1])
    assert sum(np.array_equal(x, image) for x in first) == 32


def test_crops_are_seeded():
    augmentation = data.Augmentation(flip="random", min_area=0.08)
    first, same, other = (epoch_of(augmentation, seed=seed, size=(6, 5))[1] for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, same)
    assert first.shape == (64, 6, 5, 3)
    assert len({x.tobytes() for x in (*first, *other)}) == 128
