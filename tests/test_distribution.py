import json
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, environment, python


def devices(folder):
    assert (folder / "model.keras").exists()
    return json.loads((folder / "settings.json").read_text())["choices"]["devices"]


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_two_logical_devices_match_one(tmp_path, backend):
    python("-m", "tests.distributed", tmp_path, KERAS_BACKEND=backend)
    assert devices(tmp_path) == 2


def test_two_jax_processes_match_one(tmp_path):
    # In namespaces of their own the processes have only loopback, whatever they listen on.
    isolated = ["unshare", "--map-root-user", "--net", "--uts", "sh", "-ec"]
    setup = "hostname localhost; ip link set lo up"
    if (
        not shutil.which("unshare")
        or subprocess.run([*isolated, setup], capture_output=True).returncode
    ):
        pytest.skip("needs Linux network namespaces and iproute2")
    worker = 'timeout 240 "$0" -m tests.distributed "$1" 23456'
    script = f"{setup}; {worker} 1 & {worker} 0; wait $!"
    variables = {
        k: v for k, v in environment(KERAS_BACKEND="jax").items() if "proxy" not in k.lower()
    }
    command = [*isolated, script, sys.executable, tmp_path]
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-6000:]
    assert devices(tmp_path) == 2


def test_one_run_across_one_and_two_gpus_of_each_generation(tmp_path):
    output = python("-m", "tests.accelerators", tmp_path, KERAS_BACKEND="tensorflow").stdout
    choices, after_overflow = json.loads(output.splitlines()[-1])
    assert choices == [
        ["mixed_float16", True, 4, 1],
        ["mixed_bfloat16", False, 1, 2],
        ["mixed_float16", False, 1, 2],
        ["mixed_bfloat16", True, 4, 1],
    ]
    assert len(json.loads((tmp_path / "history.json").read_text())["loss"]) == 4
    assert after_overflow == [[1.0], 0.5]  # the step was skipped, and the scale halved
