"""The JSON file beside an export, which says how to use it without this package."""

import json
from pathlib import Path
from typing import Any

from keras_ctx import data, tasks
from keras_ctx.recipes.inference import Runner

_MARK = "keras_ctx_export"


def path_for(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def require_free(path: Path) -> None:
    """An earlier export's JSON may be replaced with it. Any other file may not."""
    own = path_for(path)
    if own.exists() and not (own.is_file() and f'"{_MARK}"'.encode() in own.read_bytes()):
        raise FileExistsError(f"{own} exists, and no export wrote it. Choose another path.")


def text(runner: Runner | None, task: tasks.Task | None, **facts: Any) -> str:
    """What the model's card and graph do not say is null."""
    content = {
        _MARK: 1,
        "task": task and task.name,
        "outputs": task and task.outputs,
        "input": runner and _input(runner),
        "resize": runner and _resize(runner, task),
        **facts,
        "class_names": task.class_names if task else runner and runner.card.class_names,
    }
    return json.dumps(content, indent=2) + "\n"


def _input(runner: Runner) -> dict[str, Any]:
    height, width = runner.size or (None, None)
    return {
        "height": height,
        "width": width,
        "channels": runner.channels,
        "layout": "NCHW" if runner.inputs.is_channels_first else "NHWC",
        "range": runner.known_range,
        "bit_depth": runner.card.bit_depth,
    }


def _resize(runner: Runner, task: tasks.Task | None) -> dict[str, Any]:
    interpolation = runner.card.interpolation
    if task and task.pads:
        return {"method": "pad", "interpolation": interpolation, "fill": data.PADDING}
    return {"method": "crop", "interpolation": interpolation, "crop": runner.card.crop}
