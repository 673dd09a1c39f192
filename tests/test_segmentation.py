import io

import keras
import numpy as np
import pytest
from keras import layers as kl
from PIL import Image

from keras_ctx import applications, data, export, insert_blocks, recipes, tasks

SHAPES = [(24, 32), (40, 20), (96, 128), (24, 32)]


def scene(index, classes=3):
    """A photo whose pixels have the colour of their class, and its mask."""
    height, width = SHAPES[index % 4]
    cells = np.random.default_rng(index).integers(0, classes, (4, 4)).astype("uint8")
    mask = np.kron(cells, np.ones((height // 4, width // 4), "uint8"))
    return np.uint8(200 * np.eye(3)[mask] + index), mask


def fill(root, count=8, start=0, images="images", masks="masks", change=Image.fromarray, classes=3):
    for folder in (images, masks):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for index in range(start, start + count):
        photo, mask = scene(index, classes)
        Image.fromarray(photo).save(root / images / f"{index}.bmp")
        change(mask).save(root / masks / f"{index}.png")
    return root


def with_palette(mask):
    image = Image.fromarray(mask)
    image.putpalette([9, 9, 9, 128, 0, 0, 0, 128, 0] + [7] * 759)
    return image


def pixelwise(units=3, activation="softmax"):
    parts = [
        kl.Rescaling(1 / 50, -2),
        kl.Conv2D(8, 1, name="map"),
        kl.Conv2D(units, 1, activation=activation),
    ]
    return keras.Sequential([keras.Input((24, 32, 3)), *parts])


def perfect():
    model = pixelwise()
    model.set_weights(
        [np.eye(3, 8)[None, None], np.zeros(8), np.eye(8, 3)[None, None], np.zeros(3)]
    )
    return model


@pytest.mark.parametrize(
    "change", [Image.fromarray, with_palette, lambda m: Image.fromarray(m).convert("RGB")]
)
def test_masks_hold_indices(tmp_path, change):
    (fill(tmp_path, change=change) / "classes.txt").write_bytes(
        "\ufeffr\r\ng\r\n\r\nb\r\n".encode()
    )
    dataset = data.load(tmp_path)
    assert isinstance(dataset.task, tasks.Segmentation)
    assert (dataset.class_names, dataset.image_shape) == (list("rgb"), (96, 128, 3))
    index = int(dataset.train.file(0)[-5])
    np.testing.assert_array_equal(dataset.train.labels[0].load(), scene(index)[1])


@pytest.mark.parametrize("layout", ["{}/images {}/masks", "images/{} masks/{}"])
def test_splits(tmp_path, layout):
    for split, count in (("train", 3), ("val", 2), ("test", 1)):
        fill(tmp_path, count, 10 * count, *layout.format(split, split).split())
    dataset = data.load(tmp_path)
    assert list(map(len, (dataset.train, dataset.validation, dataset.test))) == [3, 2, 1]


def test_pascal_voc(tmp_path):
    root = fill(
        tmp_path / "VOCdevkit/VOC2012", 5, 0, "JPEGImages", "SegmentationClass", with_palette
    )
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    for name, text in (("train", "0\n1\n2\n"), ("val", "3\n")):
        (root / f"ImageSets/Segmentation/{name}.txt").write_text(text)
    dataset = data.load(tmp_path)
    assert (len(dataset.train), len(dataset.validation), dataset.class_names[20]) == (
        3,
        1,
        "tvmonitor",
    )


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda mask: mask.unlink(), "no mask for '3'"),
        (lambda mask: Image.new("L", (5, 5)).save(mask), r"3\.png is 5x5"),
        (lambda mask: Image.new("RGB", (32, 24), "red").save(mask), r"3\.png: it is in colour"),
        (lambda mask: Image.new("L", (32, 24), 128).save(mask), r"3\.png holds 128"),
        (lambda mask: Image.new("L", (32, 24)).save(mask, "JPEG"), r"3\.png: JPEG"),
    ],
)
def test_a_bad_mask_is_named(tmp_path, spoil, message):
    spoil(fill(tmp_path) / "masks/3.png")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        data.load(tmp_path)


@pytest.mark.parametrize("options", [{"scale": (0.5, 2)}, {"min_area": 0.3, "shift": 3}])
def test_masks_follow_their_images_through_augmentation(tmp_path, options):
    dataset = data.load(fill(tmp_path, 10), (24, 32))
    augmentation = data.Augmentation(flip="random", **options)
    for step in range(4):
        x, y = data.training_batch(
            dataset.train, (24, 32), augmentation, 8, 0, step, task=dataset.task
        )
        assert set(np.unique(y)) == {0, 1, 2, 255}
        is_pure = x.max(axis=3) >= 195
        assert is_pure[y != 255].mean() > 0.5
        np.testing.assert_array_equal(x.argmax(axis=3)[is_pure], y[is_pure])


def test_metrics_are_over_the_whole_split_at_each_masks_own_size(tmp_path):
    for index in (0, 3):  # these have the model's size
        fill(tmp_path, 1, index)
    masks = np.stack([scene(0)[1], scene(3)[1]])
    told = masks.copy()
    told[0, :6], told[1, :12] = 255, 2
    for index, mask in zip((0, 3), told, strict=True):
        Image.fromarray(mask).save(tmp_path / f"masks/{index}.png")
    result, counted = recipes.evaluate(perfect(), tmp_path), told != 255
    ious = [
        ((told == c) & (masks == c)).sum() / (((told == c) | (masks == c)) & counted).sum()
        for c in range(3)
    ]
    assert result.metrics["mean_iou"] == pytest.approx(np.mean(ious))
    assert result.confusion.sum() == counted.sum()
    assert [mistake.file for mistake in result.mistakes] == [str(tmp_path / "images/3.bmp")]
    result.plot().savefig(io.BytesIO())


def test_predicts_at_the_photos_size(tmp_path):
    for file, segments in recipes.predict(perfect(), fill(tmp_path, 4) / "images").items():
        photo, mask = scene(int(file[-5]))
        assert (segments.mask == mask).mean() > 0.95
        assert segments.overlay().shape == photo.shape


@pytest.mark.every_backend
def test_learns_a_binary_mask_with_one_unit(tmp_path):
    folder = fill(tmp_path / "data", 20, change=lambda mask: Image.fromarray(255 * mask), classes=2)
    model, dataset = (
        insert_blocks(pixelwise(1, "sigmoid"), "se", "map"),
        data.load(folder, (24, 32)),
    )
    recipe = recipes.get("segment", epochs=6, learning_rate=0.1, head_learning_rate=0.05)
    history = recipes.fit(model, dataset, recipe, tmp_path / "run", verbose=0).history
    result = recipes.evaluate(tmp_path / "run/model.keras", dataset)
    assert list(result.per_class) == ["background", "foreground"]
    assert min(history["val_mean_iou"][-1], result.metrics["mean_iou"]) > 0.85


def test_deeplab_is_compared_and_exported(tmp_path):
    dataset, recipe = (
        data.load(fill(tmp_path / "data", 5), (24, 32)),
        recipes.get("segment", epochs=1),
    )
    model = applications.DeepLabV2(depth=18, input_shape=(24, 32, 3), classes=3)
    report = recipes.compare(model, dataset, recipe, blocks=["c3"], seeds=1, verbose=0)
    assert report.results[1].sites == [f"stage{stage}_out" for stage in (1, 2, 3, 4)]
    assert "| Mean IoU % | Mean accuracy % |" in report.table()
    assert export.export(model, tmp_path / "m.onnx").exists()
