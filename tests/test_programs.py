import json
import re

from PIL import Image

from tests.helpers import ROOT, python, toy_arrays

PROGRAMS = ROOT / "applications"


def test_first_run_then_predict(tmp_path):
    output = python(PROGRAMS / "train.py", cwd=tmp_path).stdout
    assert "Epoch 1/" in output
    assert json.loads((tmp_path / "runs/train/history.json").read_text())["val_top1"][-1] >= 0.75
    assert (tmp_path / "runs/train/curves.png").exists()

    from keras_ctx import data

    held_out = data.load("sample").validation
    for number, index in enumerate((held_out.labels == 1).nonzero()[0][:10]):
        Image.fromarray(held_out.image(index)[..., 0]).resize((56, 56)).save(
            tmp_path / f"{number}.png"
        )
    photos = sorted(tmp_path.glob("*.png"))
    output = python(PROGRAMS / "predict.py", "runs/train/model.keras", *photos, cwd=tmp_path).stdout
    assert len(re.findall(r"png: Trouser \d", output)) >= 8


def test_mistakes_get_a_message(tmp_path):
    result = python(PROGRAMS / "train.py", "--data", "./photos", cwd=tmp_path, check=False)
    assert result.returncode == 1
    assert result.stderr == "error: There is no folder or file at photos.\n"


def test_compare_on_a_folder(tmp_path):
    for number, (image, label) in enumerate(zip(*toy_arrays(count=12), strict=True)):
        (tmp_path / f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / f"photos/{label}/{number}.png")
    arguments = (
        "--data",
        "photos",
        "--blocks",
        "se",
        "--seeds",
        "1",
        "--epochs",
        "1",
        "--weights",
        "none",
    )
    output = python(PROGRAMS / "compare.py", *arguments, cwd=tmp_path, KERAS_BACKEND="torch").stdout
    assert re.search(r"\| se \| .* cannot be told from noise", output)


def test_block_benchmark_runs():
    arguments = "--floors", "--shape", 2, 7, 16
    output = python("-m", "benchmarks.blocks", *arguments, KERAS_BACKEND="torch").stdout
    assert output.count("geometric mean") == 3
