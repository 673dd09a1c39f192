"""The notebooks' first cell, as Colab runs it.

The environment has every library but not the project. The source lies in the working folder, and
no path is set. `.ci/colab` runs this on Colab's own versions.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import nbformat
import pytest

from tests.helpers import ROOT

CELLS = {nbformat.read(path, 4).cells[1].source for path in (ROOT / "examples").glob("*.ipynb")}
AFTER = """
from keras_ctx import applications
import keras, keras_ctx
print(keras.backend.backend(), applications.ResNet20(weights="cifar100").name, keras_ctx.__file__)
"""


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def test_notebooks_share_it():
    assert len({cell.removesuffix('\ninstall("keras-ctx[onnx]")') for cell in CELLS}) == 1


@pytest.mark.parametrize("kind", ["clone", "wheel", "zip", "git"])
def test_it_installs_the_project_and_nothing_else(tmp_path, kind):
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    libraries = tmp_path / "libraries"
    libraries.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "keras_ctx" not in entry.name:
            (libraries / entry.name).symlink_to(entry)
    (packages / "libraries.pth").write_text(str(libraries))

    clone = tmp_path / "content/keras_ctx"
    shutil.copytree(ROOT / "keras_ctx", clone / "keras_ctx", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    source = clone
    if kind == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", clone, "-w", tmp_path)
        (source,) = tmp_path.glob("*.whl")
    elif kind == "zip":
        source = shutil.make_archive(tmp_path / "my copy", "zip", clone.parent)
    elif kind == "git":
        author = "-c", "user.name=test", "-c", "user.email=test@example.com"
        for command in (["init"], ["add", "."], [*author, "commit", "-m", "Source"]):
            call("git", *command, cwd=clone)
        source = clone.as_uri()

    variables = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "KERAS_BACKEND")}
    is_tpu = kind != "clone"  # and JAX starts sooner
    variables |= {"COLAB_TPU_1VM": "1" if is_tpu else ""}  # Colab sets it on every runtime
    cell = min(CELLS, key=len).replace("/content/keras_ctx", str(source))
    output = call(tmp_path / "env/bin/python", "-c", cell + AFTER, cwd=clone.parent, env=variables)
    backend = "jax" if is_tpu else "tensorflow"
    assert output.split() == [backend, "resnet20", str(packages / "keras_ctx/__init__.py")]
    assert [path.name.split("-")[0] for path in packages.glob("*.dist-info")] == ["keras_ctx"]
