import json

import keras
import pytest

from keras_ctx import applications, data, layers, recipes
from keras_ctx.recipes._report import interval
from tests.helpers import assert_same_weights, toy_arrays, toy_model

SHORT = recipes.get("fast", epochs=1, batch_size=16)


def report(**top1):
    results = [recipes.Result(name, {"top1": values}, 1, 1, 1.0) for name, values in top1.items()]
    return recipes.Report(
        results, list(range(len(top1["plain"]))), 10_000, {"top1": "Top-1"}, "random"
    )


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


def test_an_instance_with_named_sites_reports_the_models_that_it_saved(tmp_path):
    model, dataset = toy_model(), data.load(toy_arrays(count=90))
    recipes.fit(model, dataset, SHORT, verbose=0)
    before = model.get_weights()
    # It puts back the first epoch's weights, so the last epoch's figure is another model's.
    worst = keras.callbacks.EarlyStopping("loss", mode="max", patience=9, restore_best_weights=True)
    blocks = ["se", keras.layers.DepthwiseConv2D(3, padding="same")]
    options = {"blocks": blocks, "after": "conv", "seeds": 1, "callbacks": [worst], "verbose": 0}
    report = recipes.compare(model, dataset, recipes.get(SHORT, epochs=4), tmp_path, **options)
    assert_same_weights(model.get_weights(), before)
    assert [result.sites for result in report.results] == [[], ["conv"], ["conv"]]
    assert "trained" in report.start
    assert "- depthwise_conv2d is after conv" in report.table()
    for result in report.results:
        saved = recipes.evaluate(tmp_path / f"{result.name}-seed0/model.keras", dataset)
        assert result.top1 == [saved.metrics["top1"]]


def test_fine_tuning_starts_from_imagenet(monkeypatch):
    def network(weights, **options):
        asked.append(weights)
        return toy_model(**options)

    asked, recipe = [], recipes.get("finetune", epochs=1)
    monkeypatch.setitem(applications.CLASSIFIERS, "toy", network)
    recipes.compare("toy", toy_arrays(), recipe, blocks=["se"], seeds=1, verbose=0)
    assert asked == ["imagenet", "imagenet"]
