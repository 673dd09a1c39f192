import io
import json

import keras
import numpy as np
import pytest
from keras import layers as kl
from PIL import Image

from keras_ctx import applications, data, export, insert_blocks, recipes, tasks
from tests.helpers import blocks_of, images, scene, toy_boxes, toy_detector

SHORT = recipes.get("detect", epochs=1, freeze_norm=False)


def voc(root, count=6):
    for folder in ("JPEGImages", "Annotations"):
        (root / folder).mkdir(parents=True)
    for index in range(count):
        photo, boxes, classes = scene(index)
        Image.fromarray(photo).save(root / f"JPEGImages/{index}.png")
        objects = "".join(
            f"<object><name> {('red', 'green')[c]} </name><difficult>{int(index == 1)}</difficult>"
            f"<bndbox><xmin>{a + 1}</xmin><ymin>{b + 1}.0</ymin><xmax>{x}</xmax><ymax>{y}</ymax>"
            "</bndbox><part><bndbox><xmin>1</xmin></bndbox></part></object>"
            for (a, b, x, y), c in zip(boxes, classes, strict=True)
        )
        size = f"<size><width>{photo.shape[1]}</width><height>{photo.shape[0]}</height></size>"
        (root / f"Annotations/{index}.xml").write_text(f"<annotation>{size}{objects}</annotation>")
    return root


def assert_as_drawn(dataset):
    for split in (dataset.train, dataset.validation):
        for row, label in enumerate(split.labels):
            _, boxes, classes = scene(int(split.file(row).rpartition("/")[2][:-4]))
            np.testing.assert_array_equal(label.boxes, boxes)
            assert [dataset.class_names[c] for c in label.classes] == [
                ("red", "green")[c] for c in classes
            ]


def test_pascal_voc(tmp_path):
    (voc(tmp_path) / "ImageSets/Main").mkdir(parents=True)
    for name, text in (("trainval", "0\r\n1\r\n2\r\n3\r\n"), ("test", "4\n5\n\n")):
        (tmp_path / f"ImageSets/Main/{name}.txt").write_text(text)
    dataset = data.load(tmp_path)
    assert isinstance(dataset.task, tasks.Detection)
    assert (len(dataset.train), len(dataset.validation)) == (4, 2)
    assert [label.is_difficult.any() for label in dataset.train.labels] == [0, 1, 0, 0]
    assert_as_drawn(dataset)


@pytest.mark.parametrize(
    ("folder", "file"),
    [("{}2017", "annotations/instances_{}2017.json"), ("{}", "{}/_annotations.coco.json")],
)
def test_coco(tmp_path, folder, file):
    for split, start in (("train", 0), ("val", 10)):
        toy_boxes(tmp_path / folder.format(split), 5, start, tmp_path / file.format(split))
    dataset = data.load(tmp_path)
    assert (dataset.class_names, len(dataset.train)) == (["red", "green"], 5)
    assert [len(label.boxes) for label in dataset.train.labels].count(0) == 1
    assert_as_drawn(dataset)


def edited(root, change):
    path = toy_boxes(root, 6) / "boxes.json"
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
    return root


def test_boxes_past_the_edge_and_of_no_area(tmp_path):
    odd = [[-5, -5, 10, 500], [3, 3, 0, 9], [900, 0, 5, 5]]
    extra = [{"image_id": 4, "category_id": 3, "bbox": box, "iscrowd": 1} for box in odd]
    with pytest.warns(match="2 boxes have no area"):
        dataset = data.load(edited(tmp_path, lambda c: c["annotations"].extend(extra)))
    (label,) = (x for x in dataset.train.joined(dataset.validation).labels if x.is_crowd.any())
    assert label.boxes.tolist() == [[0, 0, 5, label.shape[0]]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["annotations"][0].update(category_id=4), "lacks the key or id 4"),
        (lambda c: c["images"][0].update(width=7, height=7), r"7x7, and .*0\.png is"),
        (lambda c: c["images"][2].update(file_name="gone.png"), r"gone\.png"),
    ],
)
def test_refusals(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        data.load(edited(tmp_path, change))


def test_boxes_follow_their_images_through_augmentation(tmp_path):
    dataset, seen = data.load(toy_boxes(tmp_path, 10), 48), 0
    augmentation = data.Augmentation(shift=2, flip="random", scale=(0.7, 1.4))
    x, y = data.training_batch(dataset.train, (48, 48), augmentation, 8, 0, 0, task=dataset.task)
    for image, rows in zip(x, y, strict=True):
        for *box, label in rows[rows[:, 4] >= 0]:
            down, across = np.nonzero(image[..., int(label)] > 150)
            drawn = across.min(), down.min(), across.max() + 1, down.max() + 1
            assert drawn == pytest.approx(box, abs=2.1)
            seen += 1
    assert seen > 8


def judged(true, found, scores, **flags):
    marks = {
        name: np.array(flags.get(name, [0] * len(true)), bool)
        for name in ("is_crowd", "is_difficult")
    }
    label = tasks.Objects(np.float64(true), np.zeros(len(true), int), shape=(100, 200), **marks)
    outputs = {
        "boxes": np.float32([found]) / 2,
        "classes": np.zeros((1, len(found)), int),
        "scores": np.float32([scores]),
    }
    frame = tasks.Frame((100, 200), (0, 0, 200, 200), (100, 100))
    return tasks.Detection(["a", "absent"]).judge([tasks.Judged(outputs, [label], [frame])])


def test_average_precision():
    one, two, nowhere = [0, 0, 20, 20], [50, 50, 90, 90], [100, 0, 120, 20]
    result = judged([one, two], [one, nowhere, two], [0.9, 0.8, 0.7])
    assert result.metrics["ap50"] == pytest.approx((51 + 50 * 2 / 3) / 101)
    assert result.confusion.tolist() == [[2, 0, 0], [0, 0, 0], [1, 0, 0]]
    assert result.mistakes[0][1:3] == ("2 a", "3 a")
    result.plot().savefig(io.BytesIO())
    # Neither missing a difficult object nor finding part of a crowd is a mistake.
    flags = {"is_difficult": [0, 1, 0], "is_crowd": [0, 0, 1]}
    lenient = judged([one, nowhere, two], [[60, 60, 70, 70], one], [0.9, 0.8], **flags)
    assert (lenient.metrics, lenient.mistakes) == (pytest.approx({"ap": 1, "ap50": 1}), [])


@pytest.mark.every_backend
def test_learns_resumes_and_finds_boxes_in_the_photos_own_pixels(tmp_path):
    class Interrupt(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                raise KeyboardInterrupt

    dataset, model = data.load(toy_boxes(tmp_path / "data", 60), 48), toy_detector("c3")
    recipe = recipes.get(SHORT, epochs=12, head_learning_rate=0.01)
    with pytest.raises(KeyboardInterrupt):
        recipes.fit(model, dataset, recipe, tmp_path, callbacks=[Interrupt()], verbose=0)
    recipes.fit(model, dataset, recipe, tmp_path, verbose=0)
    assert recipes.evaluate(model, dataset).metrics["ap50"] > 0.8
    (found,) = recipes.predict(tmp_path / "model.keras", tmp_path / "data/2.png").values()
    photo, boxes, classes = scene(2)
    assert found.overlay().shape == photo.shape == (192, 144, 3)
    assert np.abs(found.boxes[0] - boxes[classes == found.classes[0]]).max() < 20


def test_trains_under_xla_and_compares(tmp_path, monkeypatch):
    monkeypatch.setattr("keras_ctx._backend.on_accelerator", lambda: True)
    dataset, blocks = data.load(toy_boxes(tmp_path, 10), 48), ["mscam"]
    options = {"precision": "mixed_bfloat16", "class_weight": "balanced", "verbose": 0}
    report = recipes.compare(
        toy_detector(), dataset, SHORT, blocks=blocks, after="regions", seeds=1, **options
    )
    plain, aware = report.results
    assert list(plain.metrics) == ["ap", "ap50"]
    assert aware.multiply_adds > plain.multiply_adds


def test_faster_rcnn_takes_a_block_on_its_regions_and_exports(tmp_path):
    model, x = applications.FasterRCNN(18, (64, 96, 3), 2, proposals=20), images(2, 64, 96, 3)
    aware = insert_blocks(model, kl.DepthwiseConv2D(3, padding="same"))
    assert [block.name for block in blocks_of(aware)] == ["regions_depthwise_conv2d"]
    expected = model.predict_on_batch(x)
    np.testing.assert_equal(aware.predict_on_batch(x), expected)
    assert (expected["classes"] >= 0).any()
    model.save_weights(tmp_path / "m.weights.h5")
    again = applications.FasterRCNN(
        18, (64, 96, 3), weights=tmp_path / "m.weights.h5", proposals=20
    )
    np.testing.assert_equal(again.predict_on_batch(x), expected)
    for name in ("m.onnx", "saved"):
        assert export.export(insert_blocks(model, "c3"), tmp_path / name, images=x).exists()
    with pytest.raises(ValueError, match="LiteRT cannot hold"):
        export.export(model, tmp_path / "m.tflite")
    with pytest.raises(ValueError, match="without the background"):
        recipes.fit(model, data.load("sample_boxes", (64, 96)))
