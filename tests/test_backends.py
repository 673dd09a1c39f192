"""Runs the tests marked `every_backend` on the other two, and checks what is imported."""

import pytest

from tests.helpers import python


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_suite_on(backend):
    result = python("-m", "pytest", "-q", "-m", "every_backend", KERAS_BACKEND=backend)
    assert " passed" in result.stdout


def test_trains_without_tensorflow(tmp_path):
    script = """if True:
        import sys
        class Absent:
            def find_spec(name, *_):
                if name.startswith("tensorflow"):
                    raise ModuleNotFoundError(name)
        sys.meta_path.insert(0, Absent)
        import keras
        before = set(sys.modules)
        from keras_ctx import recipes
        heavy = {"huggingface_hub", "safetensors", "matplotlib", "tqdm"}
        assert not heavy & (set(sys.modules) - before)
        from tests.helpers import toy_arrays, toy_model
        recipe = recipes.get("fast", epochs=1)
        recipes.fit(toy_model(context="c3"), toy_arrays(), recipe, sys.argv[1])
    """
    python("-c", script, tmp_path, KERAS_BACKEND="jax")
    assert (tmp_path / "model.keras").exists()
