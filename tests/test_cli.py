import csv
import json
import re
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

from keras_ctx import _display, applications, data, layers, recipes, tasks
from keras_ctx.cli import _parser, _plan, main
from keras_ctx.surgery.card import Card
from tests.helpers import images, python, scene, toy_boxes, toy_detector, toy_folder, toy_model


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    _display.SHOWS_PROGRESS.set(False)


def run(line):
    main(line.split())


@pytest.mark.parametrize(
    "start", [["-m", "keras_ctx"], [Path(sys.executable).parent / "keras-ctx"]]
)
def test_help_imports_no_keras_and_lists_every_name(start):
    result = python("-X", "importtime", *start, "train", "--help")
    assert not re.search(r"\| +(keras|numpy|tensorflow)$", result.stderr, re.MULTILINE)
    words = set(re.findall(r"\w+", result.stdout))
    own_tasks = {name for name, task in tasks.TASKS.items() if task.__name__ in tasks.__all__}
    assert {*applications.CLASSIFIERS, *layers.BLOCKS, *own_tasks} <= words


@pytest.mark.parametrize(
    ("count", "shape", "arguments", "expected"),
    [
        (20, (100, 90, 3), "", ("resnet18", "imagenet", "finetune", (100, 90))),
        (20, (16, 32, 3), "", ("resnet18", "imagenet", "finetune", (32, 64))),
        (13_000, (8, 8, 3), "", ("resnet20", None, "fast", (8, 8))),
        (20, (28, 28, 1), "", ("resnet20", None, "fast", (28, 28))),
        (20, (90, 90, 3), "--model squeezenet", ("squeezenet", None, "fast", (90, 90))),
        (20, (90, 90, 3), "--recipe fast", ("resnet18", None, "fast", (90, 90))),
        (20, (32, 32, 3), "--weights cifar100", ("resnet20", "cifar100", "finetune", (32, 32))),
    ],
)
def test_choices(capsys, count, shape, arguments, expected):
    np.savez("d.npz", x=images(count, *shape).astype("uint8"), y=np.arange(count) % 2)
    plan = _plan.plan(_parser.parser().parse_args(f"train --data d.npz {arguments}".split()))
    model, weights, recipe, size = expected
    assert plan.network.func is applications.CLASSIFIERS[model]
    assert (plan.weights, plan.recipe) == (weights, recipes.get(recipe))
    assert plan.dataset.image_shape[:2] == size
    assert f"Model: {model} at {size[0]}x{size[1]}" in capsys.readouterr().out


def test_a_classifier_from_evaluation_to_int8(tmp_path, capsys):
    names = ["=1+1", "b,lue", "grün"]
    dataset, model = data.load(toy_folder(tmp_path / "photos", names)), toy_model()
    recipes.fit(model, dataset, recipes.get("fast", epochs=12, batch_size=8), "run", verbose=0)

    run("evaluate run/model.keras photos --output result.json")
    assert json.loads(Path("result.json").read_text())["metrics"]["top1"] == 1
    run("predict run/model.keras photos --top 1 --output out/all.csv")
    rows = list(csv.DictReader(Path("out/all.csv").read_text("utf-8").splitlines()))
    assert [row["class"] for row in rows] == [n for n in ["'=1+1", *names[1:]] for _ in range(12)]
    run("predict run/model.keras photos --output all.json")
    found = json.loads(Path("all.json").read_text())
    assert all(best[0]["class"] == Path(file).parent.name for file, best in found.items())
    with pytest.raises(SystemExit, match="Pass --overwrite"):
        run("predict run/model.keras photos --output all.json")
    with pytest.raises(SystemExit, match="--draw is for masks and boxes"):
        run("predict run/model.keras photos --draw drawn")

    run("export run/model.keras m.tflite --quantize int8 --data photos")
    assert "agrees with the model on 100.0%" in capsys.readouterr().out


def test_boxes_are_listed_and_drawn(tmp_path):
    toy_boxes(tmp_path / "a/scenes", 2), toy_boxes(tmp_path / "b/scenes", 1)
    toy_detector().save("m.keras")
    run("predict m.keras a b --draw drawn --output boxes.json")
    expected = recipes.predict("m.keras", ["a", "b"])
    for file, rows in json.loads(Path("boxes.json").read_text()).items():
        assert [list(row.values())[2:] for row in rows] == expected[file].boxes.tolist()
        np.testing.assert_array_equal(
            Image.open(f"drawn/{file}.overlay.png"), expected[file].overlay()
        )


def test_masks_are_written_at_the_photos_size(capsys):
    model = keras.Sequential([keras.Input((48, 48, 3)), keras.layers.Softmax()])
    Card("segmentation", ["red", "green", "blue"]).give(model)
    model.save("m.keras")
    Image.fromarray(scene(0)[0]).save("p.png")
    run("predict m.keras p.png --draw drawn")
    np.testing.assert_array_equal(Image.open("drawn/p.png.mask.png"), scene(0)[0].argmax(axis=2))
    assert re.search(r"p.png: \w+ \d+\.\d%, ", capsys.readouterr().out)


def test_a_detector_trains_and_ends_with_its_evaluation(tmp_path, capsys):
    toy_boxes(tmp_path / "scenes", 6)
    run("train --data scenes --epochs 1 --weights none --image-size 32x48")
    output = capsys.readouterr().out
    assert "Model: FasterRCNN on resnet18 at 32x48" in output
    assert re.search(r"ap50 \d.*\| green \|", output, re.DOTALL)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --model resnet19", "`--model` to be one of 'resnet18'"),
        ("compare --blocks c4", "`--blocks` to be one of"),
        ("evaluate none.keras sample", "There is no model at none.keras"),
        ("evaluate m.keras sample --output m.txt", "a file ending in .json or"),
        ("export m.keras m.onnx --quantize int8", "--data"),
    ],
)
def test_mistakes(line, message):
    with pytest.raises(SystemExit, match=message):
        run(line)
