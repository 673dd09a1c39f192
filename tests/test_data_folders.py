import os
import tracemalloc
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from keras_ctx import data
from keras_ctx.data import _images, _store
from tests.helpers import images

SPLITS = ("train", "val")


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = images(16, 16, 3, seed=zlib.crc32(os.fsencode(path))).astype("uint8")
    (image or Image.fromarray(noise)).save(path, **options)
    return path


def fill(root, classes=("cat", "dog"), count=3):
    for name in classes:
        for index in range(count):
            save(root / name / f"{index}.png")
    return root


def everything(split, size):
    return data.plain_batch(split, np.arange(len(split)), size)


def upright():
    """A grey picture with no symmetry, in flat patches that survive JPEG."""
    return np.kron(np.array([[0, 60, 120], [180, 220, 255]], "uint8"), np.ones((16, 16), "uint8"))


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return Image.fromarray(np.rot90(upright())), {"exif": exif, "quality": 95}


def with_alpha():
    pixels = np.dstack([upright()] * 3 + [np.full_like(upright(), 255)])
    pixels[16:, 32:] = 0  # transparent black where the picture is white
    return Image.fromarray(pixels), {}


FILES = {
    "plain.JPG": lambda: (Image.fromarray(upright()).convert("RGB"), {"quality": 95}),
    "grey.jpeg": lambda: (Image.fromarray(upright()), {"quality": 95}),
    "cmyk.jpg": lambda: (Image.fromarray(upright()).convert("CMYK"), {"quality": 95}),
    "turned.jpg": turned,
    "turned.png": turned,
    "alpha.PNG": with_alpha,
    "palette.png": lambda: (Image.fromarray(upright()).convert("RGB").quantize(8), {}),
    "sixteen.png": lambda: (Image.fromarray(upright().astype("uint16") * 257), {}),
    "sixteen.tif": lambda: (Image.fromarray(upright().astype("uint16") * 257), {}),
    "naïve 写真.WebP": lambda: (Image.fromarray(upright()), {"lossless": True}),
    "a.tiff": lambda: (Image.fromarray(upright()).convert("CMYK"), {}),
    "a.bmp": lambda: (Image.fromarray(upright()), {}),
    "a.gif": lambda: (Image.fromarray(upright()), {}),
    "really_png.jpg": lambda: (Image.fromarray(upright()), {"format": "PNG"}),
}


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_gives_the_same_picture(tmp_path, name):
    image, options = FILES[name]()
    paths = [save(tmp_path / s / c / name, image, **options) for s in SPLITS for c in "ab"]
    with pytest.warns(match="2 of the 2 validation images are also in the train split"):
        dataset = data.load(tmp_path)
    assert dataset.image_shape == (32, 48, 3)
    batch = everything(dataset.validation, (32, 48))
    assert np.abs(batch - upright()[..., None]).max() <= 3
    np.testing.assert_array_equal(data.read_images(paths[:2], (32, 48)), batch)


def test_training_and_prediction_shrink_a_large_photo_alike(tmp_path):
    photo = Image.fromarray(images(300, 410, 3).astype("uint8"))
    paths = [save(tmp_path / "val" / c / "0.jpg", photo) for c in "ab"]
    fill(tmp_path / "train", "ab", 1)
    batch = data.plain_batch(data.load(tmp_path, 24).validation, np.arange(1), (24, 24), 0.875)
    np.testing.assert_array_equal(data.read_images(paths[0], 24, crop=0.875), batch)


def test_junk_changes_nothing(tmp_path):
    clean = data.load(fill(tmp_path))
    for junk in [
        "__MACOSX/cat/._0.png",
        "cat/._0.png",
        "cat/.DS_Store",
        "dog/Thumbs.db",
        "dog/desktop.ini",
        "README",
        "notes.txt",
        "dog/@eaDir/0.png",
        ".ipynb_checkpoints/0.png",
        "cat/.ipynb_checkpoints/0.png",
    ]:
        (tmp_path / junk).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / junk).write_bytes(b"junk")
    (tmp_path / "cat/loop").symlink_to(tmp_path / "cat")
    littered = data.load(tmp_path)
    assert littered.class_names == ["cat", "dog"]
    assert littered.train.fingerprint() == clean.train.fingerprint()


def test_our_split_is_seeded_and_stratified(tmp_path):
    fill(fill(tmp_path, ["car"], 20), ["train"], 5)
    first, same, other = (data.load(tmp_path, seed=seed) for seed in (0, 0, 1))
    assert np.bincount(first.validation.labels).tolist() == [4, 1]
    assert sorted([*first.train.rows, *first.validation.rows]) == list(range(25))
    assert (
        first.validation.rows.tolist()
        == same.validation.rows.tolist()
        != other.validation.rows.tolist()
    )


def test_existing_split_with_accents_from_two_systems(tmp_path):
    fill(tmp_path / "Train", ["café", "thé"], 3)
    fill(tmp_path / "val", [unicodedata.normalize("NFD", name) for name in ("café", "thé")], 1)
    dataset = data.load(tmp_path)
    assert (dataset.class_names, len(dataset.train), len(dataset.validation)) == (
        ["café", "thé"],
        6,
        2,
    )


def test_tiny_imagenet(tmp_path):
    for wnid in ("n02", "n01"):
        save(tmp_path / f"train/{wnid}/images/{wnid}_0.JPEG")
        (tmp_path / f"train/{wnid}/{wnid}_boxes.txt").write_text("0 0 1 1")
    for index, colour in enumerate(("white", "black")):
        save(tmp_path / f"val/images/val_{index}.JPEG", Image.new("RGB", (16, 16), colour))
    save(tmp_path / "test/images/test_0.JPEG")
    (tmp_path / "wnids.txt").write_text("n02\nn01\n")
    (tmp_path / "words.txt").write_text("n01\tfish, goldfish\nn02\tfrog\n")
    (tmp_path / "val/val_annotations.txt").write_bytes(
        b"val_0.JPEG\tn02\t0\r\nval_1.JPEG\tn01\t0\r\n\r\n"
    )
    dataset = data.load(tmp_path)
    assert dataset.class_names == ["fish", "frog"]
    brightness = everything(dataset.validation, (16, 16)).mean(axis=(1, 2, 3))
    assert dict(zip(dataset.validation.labels, brightness, strict=True)) == {0: 0, 1: 255}


def test_unreadable_files_are_all_named(tmp_path, monkeypatch):
    fill(tmp_path)
    for name in ("cat/cut.jpg", "dog/cut.png"):
        path = save(tmp_path / name)
        path.write_bytes(path.read_bytes()[:-150])
    (tmp_path / "cat/empty.png").touch()
    (tmp_path / "dog/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    save(tmp_path / "dog/huge.png", Image.new("1", (200, 200)))
    monkeypatch.setattr(_images, "MAX_PIXELS", 1000)
    with pytest.raises(data.UnreadableImage, match="skip_unreadable=True") as error:
        data.load(tmp_path, 16)
    for text in (
        "cut.jpg",
        "cut.png",
        "empty.png",
        "phone.HEIC",
        "huge.png: 200x200 is past the limit",
    ):
        assert text in str(error.value)
    dataset = data.load(tmp_path, 16, skip_unreadable=True)
    assert len(dataset.train) + len(dataset.validation) == 6


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: (fill(root) / "bird").mkdir(), r"no training images: \['bird'\]"),
        (lambda root: fill(fill(root), ["bird"], 1), r"have fewer: \['bird'\]"),
        (lambda root: (fill(root / "seg_train"), fill(root / "other")), "a class or a split"),
        (lambda root: save(fill(root) / "stray.png"), "inside its class's folder"),
        (lambda root: fill(root / "wrapper"), r"two or more classes.*\['wrapper'\]"),
        (
            lambda root: (fill(root / "train"), fill(root / "test", ["cat", "owl"])),
            r"Only in training: \['dog'\]. Only in test: \['owl'\]",
        ),
    ],
)
def test_bad_layouts(tmp_path, spoil, message):
    spoil(tmp_path)
    with pytest.raises(ValueError, match=message):
        data.load(tmp_path)


@pytest.mark.parametrize("cache_bytes", [0, 2**30])
def test_memory_is_flat_at_ten_times_the_images(tmp_path, monkeypatch, cache_bytes):
    def peak(count):
        picture = Image.fromarray(images(256, 256, 3).astype("uint8"))
        for index in range(count):
            picture.putpixel((0, 0), (index, 0, 0))
            save(tmp_path / f"{count}/{index % 2}/{index}.bmp", picture)
        tracemalloc.start()
        train = data.load(tmp_path / str(count)).train
        for step in range(len(train) // 8):
            data.training_batch(train, (256, 256), data.Augmentation(), 8, 0, step)
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return highest

    monkeypatch.setattr(_store, "CACHE_BYTES", cache_bytes)
    assert peak(200) < 1.1 * peak(20)


@pytest.mark.parametrize("odd_size", [(9, 8), (64, 64)])
def test_one_odd_size_among_many_is_noticed(tmp_path, odd_size):
    for index in range(200):
        (tmp_path / str(index % 2)).mkdir(exist_ok=True)
        size = odd_size if index == 2 else (8, 8)  # the sample of sizes passes over this file
        Image.new("RGB", size, (index, 0, 0)).save(tmp_path / str(index % 2) / f"{index:03}.png")
    dataset = data.load(tmp_path)
    splits = dataset.train, dataset.validation
    assert dataset.image_shape == (224, 224, 3)
    assert odd_size[::-1] in {s.image(i).shape[:2] for s in splits for i in range(len(s))}


def by_name(dataset):
    """Return each file's class, by the name of its folder."""
    splits = filter(None, (dataset.train, dataset.validation, dataset.test))
    return {
        (Path(s.file(i)).parent.name, dataset.class_names[s.labels[i]])
        for s in splits
        for i in range(len(s))
    }


@pytest.mark.parametrize(
    ("folders", "names", "expected"),
    [
        (["blue", "red"], ["red", "blue"], ["blue", "red"]),
        (["blue", "red"], ["Red", "Blue"], ["Blue", "Red"]),
        (["n1", "n2"], {"n2": "frog", "n1": "fish"}, ["fish", "frog"]),
        (["n1", "n2"], ["fish", "frog"], ["fish", "frog"]),
        ([str(n) for n in range(1, 13)], list("abcdefghijkl"), list("abcdefghijkl")),
        (["c2", "c10"], ["two", "ten"], ["two", "ten"]),
    ],
)
def test_names_land_on_their_folders(tmp_path, folders, names, expected):
    dataset = data.load(fill(tmp_path, folders), class_names=names)
    assert by_name(dataset) == set(zip(folders, expected, strict=True))
    assert dataset.class_names == list(names.values() if isinstance(names, dict) else names)


@pytest.mark.parametrize("names", [["red things", "blue things"], ["red", "other"], ["a", "a"]])
def test_doubtful_names_are_refused(tmp_path, names):
    with pytest.raises(ValueError, match="class_names"):
        data.load(fill(tmp_path, ["blue", "red"]), class_names=names)


@pytest.mark.parametrize(
    "splits",
    [
        ("train", "valid", "test"),
        ("training_set", "validation_set", "TestSet"),
        ("seg_train/seg_train", "seg_val/seg_val", "seg_test/seg_test"),
        ("archive/Train Data", "archive/dev", "archive/Testing"),
    ],
)
def test_split_folders_under_their_usual_names(tmp_path, splits):
    for split, count in zip(splits, (3, 2, 1), strict=True):
        fill(tmp_path / split, count=count)
    dataset = data.load(tmp_path)
    assert list(map(len, (dataset.train, dataset.validation, dataset.test))) == [6, 4, 2]
    assert by_name(dataset) == {("cat", "cat"), ("dog", "dog")}


def test_what_is_left_out_is_named(tmp_path):
    fill(fill(tmp_path, ["test"]) / "train")
    fill(tmp_path / "val")
    with pytest.warns(match="test has no folders of classes"):
        assert data.load(tmp_path).test is None


def test_classes_that_sound_like_splits(tmp_path):
    names = ["car", "test_tube", "train"]
    assert data.load(fill(tmp_path, names)).class_names == names


def test_copies_stay_on_one_side(tmp_path):
    for path in list(fill(tmp_path, count=10).rglob("*.png")):
        Image.open(path).save(path.with_suffix(".bmp"))
    dataset = data.load(tmp_path)
    assert (len(dataset.train), len(dataset.validation)) == (32, 8)
    assert not {*dataset.train.contents()} & {*dataset.validation.contents()}


def test_links_neither_add_nor_drop_images(tmp_path):
    root = fill(tmp_path / "photos")
    clean = data.load(root).train.fingerprint()
    for link, target in (("cat/up", ".."), ("dog/top", tmp_path), ("all", ".")):
        (root / link).symlink_to(target)
    assert data.load(root).train.fingerprint() == clean
    for link, target, message in [
        ("bird", "/no/such/folder", "bird is a link to /no/such/folder"),
        ("cat/2020.old", "/no/such/folder", r"2020\.old"),
        ("cat/more", "../dog", "in two classes"),
    ]:
        (root / link).symlink_to(target)
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            data.load(root)
        (root / link).unlink()


@pytest.mark.parametrize("error", [MemoryError(), OSError("out of memory when reading image file")])
def test_running_out_of_memory_drops_no_image(tmp_path, monkeypatch, error):
    def flatten(image):
        raise error

    monkeypatch.setattr(_images, "_flatten", flatten)
    with pytest.raises(type(error)):
        data.load(fill(tmp_path), skip_unreadable=True)
