"""Runs the Python in the README and the manual, and checks their links and the API's names."""

import doctest
import importlib
import pkgutil
import re

import keras
import pytest
from PIL import Image

import keras_ctx
from tests.helpers import ROOT, toy_arrays

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def photos(tmp_path, monkeypatch):
    for number, image in enumerate(toy_arrays(count=8, side=32)[0]):
        folder = tmp_path / "photos" / ("cat", "dog")[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number // 2}.jpg")
    monkeypatch.chdir(tmp_path)


def test_examples_in_docstrings(photos):
    names = {"keras": keras} | {name: getattr(keras_ctx, name) for name in keras_ctx.__all__}
    modules = (found.name for found in pkgutil.walk_packages(keras_ctx.__path__, "keras_ctx."))
    results = [doctest.testmod(importlib.import_module(name), globs=names) for name in modules]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 30


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page(photos, page):
    text, names = page.read_text("utf-8"), {}
    for snippet in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(snippet, page.name, "exec"), names)
    assert [
        link for link in re.findall(r"\]\(([^):#]+)[)#]", text) if not (page.parent / link).exists()
    ] == []


def test_api_page_lists_every_public_name():
    text = (ROOT / "docs/api.md").read_text("utf-8") + (ROOT / "docs/networks.md").read_text(
        "utf-8"
    )
    modules = (
        keras_ctx,
        keras_ctx.layers,
        keras_ctx.data,
        keras_ctx.recipes,
        keras_ctx.analysis,
        keras_ctx.tasks,
    )
    assert [name for module in modules for name in module.__all__ if name not in text] == []
