import json

import pytest

from keras_ctx import layers, recipes
from keras_ctx.recipes._report import interval
from tests.helpers import toy_arrays, toy_model

SHORT = recipes.get("fast", epochs=1, batch_size=16)


def report(**top1):
    results = [recipes.Result(name, values, values, 1, 1, 1.0) for name, values in top1.items()]
    return recipes.Report(results, list(range(len(top1["plain"]))), 10_000)


@pytest.mark.parametrize(("values", "margin"), [([0, 2], 12.706), ([1, 2, 3], 4.303 / 3**0.5)])
def test_interval_is_students(values, margin):
    assert interval(values)[1] == pytest.approx(margin, rel=1e-3)


def test_verdicts_use_the_pairing():
    plain = [0.60, 0.70, 0.80]
    compared = report(
        plain=plain,
        up=[0.61, 0.711, 0.809],
        down=[0.5, 0.59, 0.7],
        noisy=[0.7, 0.65, 0.85],
        same=plain,
    )
    verdicts = [compared.verdict(name) for name in ("up", "down", "noisy", "same")]
    assert verdicts == ["better", "worse", "within noise", "within noise"]
    assert "noise" in report(plain=[0.5], one=[0.6]).verdict("one")


def test_labels_stay_text(tmp_path):
    compared = report(**{"plain": [0.5], "a|b <i>$\\x$\n": [0.6]})
    assert r"| a\|b \<i\>\$\\x\$ |" in compared.table()
    compared.plot().savefig(tmp_path / "plot.png")


def test_compares_and_resumes(tmp_path):
    options = {"blocks": {"light": layers.MSCAM(width=0.5)}, "verbose": 0}
    first = recipes.compare(toy_model, toy_arrays(), SHORT, tmp_path, seeds=1, **options)
    stamp = (tmp_path / "light-seed0/checkpoint.npz").stat().st_mtime_ns
    second = recipes.compare(toy_model, toy_arrays(), SHORT, tmp_path, seeds=2, **options)
    assert (tmp_path / "light-seed0/checkpoint.npz").stat().st_mtime_ns == stamp
    plain, light = second.results
    assert [plain.top1[:1], light.top1[:1]] == [result.top1 for result in first.results]
    assert light.parameters > plain.parameters
    assert light.multiply_adds > plain.multiply_adds
    assert (tmp_path / "comparison.md").read_text("utf-8") == second.table()
    assert json.loads((tmp_path / "comparison.json").read_text())["seeds"] == [0, 1]
    assert (tmp_path / "comparison.png").exists()


def test_refusals(tmp_path):
    with pytest.raises(ValueError, match="labels differ"):
        recipes.compare(toy_model, toy_arrays(), blocks=["c3", layers.C3(grid=2)])
    (tmp_path / "comparison.md").write_text("mine")
    with pytest.raises(FileExistsError, match=r"comparison\.md"):
        recipes.compare(toy_model, toy_arrays(), SHORT, tmp_path)
