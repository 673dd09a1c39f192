"""Runs the Python in the README and the manual, and checks their links and the API's names."""

import re

import pytest
from PIL import Image

import keras_ctx
from tests.helpers import ROOT, toy_arrays

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page(tmp_path, monkeypatch, page):
    for number, image in enumerate(toy_arrays(count=8, side=32)[0]):
        folder = tmp_path / "photos" / ("cat", "dog")[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number // 2}.jpg")
    monkeypatch.chdir(tmp_path)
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
    modules = keras_ctx, keras_ctx.layers, keras_ctx.data, keras_ctx.recipes, keras_ctx.analysis
    assert [name for module in modules for name in module.__all__ if name not in text] == []
