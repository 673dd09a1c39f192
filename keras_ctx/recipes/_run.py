"""A run's folder: its settings, its checkpoint, and the files that it ends with."""

import contextlib
import json
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import keras
import numpy as np

from keras_ctx import _files, analysis

FORMAT = 2
SETTINGS, CHECKPOINT = "settings.json", "checkpoint.npz"
RESULTS = MODEL, HISTORY, CURVES = "model.keras", "history.json", "curves.png"
FILES = SETTINGS, CHECKPOINT, *RESULTS

History = dict[str, list[float]]


class Checkpoint(NamedTuple):
    epoch: int  # the number done
    finished: bool
    history: History
    model: list[np.ndarray]
    optimizer: list[np.ndarray]


START = Checkpoint(0, False, {}, [], [])


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder`. The system frees the lock if this process is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".keras_ctx.lock").acquire(timeout=0)
    except filelock.Timeout:
        raise RuntimeError(f"Another run is writing to {folder}.") from None
    with lock:
        yield


def recorded(folder: Path, marker: str, files: Sequence[str]) -> dict[str, Any] | None:
    """Return the record in `marker` of earlier work in `folder`, or None if it is free to use."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        record = json.loads((folder / marker).read_text("utf-8"))
        if isinstance(record, dict) and "keras_ctx_format" in record:
            if record["keras_ctx_format"] > FORMAT:
                raise RuntimeError(
                    f"{folder} was written by a newer keras_ctx. Upgrade to open it."
                )
            return record
    refuse_existing(folder, [marker, *files])
    return None


def record(folder: Path, marker: str, content: dict[str, Any]) -> None:
    """Write a record. One that has a format keeps it."""
    text = json.dumps({"keras_ctx_format": FORMAT, **content}, indent=2)
    _files.write_text(folder / marker, text + "\n")


def refuse_existing(folder: Path, names: Sequence[str]) -> None:
    if existing := [name for name in names if (folder / name).exists()]:
        raise FileExistsError(
            f"{folder} holds {', '.join(existing)}, which this run did not write and would "
            "overwrite. Choose another output folder."
        )


def require_same(folder: Path, before: dict[str, Any], now: dict[str, Any]) -> None:
    if changes := list(_differences(before, json.loads(json.dumps(now)))):
        raise ValueError(
            f"{folder} holds a run with other settings. Restore them to resume it, or choose "
            "another output folder:\n  " + "\n  ".join(changes)
        )


def read_checkpoint(folder: Path) -> Checkpoint:
    path = folder / CHECKPOINT
    if not path.exists():
        return START
    try:
        with np.load(path) as file:
            progress = json.loads(file["progress"].item())
            groups = [
                [file[f"{g}_{i}"] for i in range(progress[g])] for g in ("model", "optimizer")
            ]
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is damaged. Move it away to start again. {error}") from error
    return Checkpoint(progress["epoch"], progress["finished"], progress["history"], *groups)


def write_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    groups = {"model": checkpoint.model, "optimizer": checkpoint.optimizer}
    arrays: dict[str, Any] = {
        f"{g}_{i}": a for g, group in groups.items() for i, a in enumerate(group)
    }
    progress = {
        "epoch": checkpoint.epoch,
        "finished": checkpoint.finished,
        "history": checkpoint.history,
    }
    progress |= {name: len(group) for name, group in groups.items()}
    with _files.atomic(folder / CHECKPOINT) as partial:
        np.savez(partial, progress=json.dumps(progress), **arrays)


def write_results(folder: Path, model: keras.Model, history: History) -> None:
    """Write whichever results a finished run still lacks."""
    writers = {
        MODEL: model.save,
        HISTORY: lambda path: path.write_text(json.dumps(history, indent=2) + "\n"),
        CURVES: lambda path: analysis.plot_history(history).savefig(path),
    }
    for name, write in writers.items():
        if not (folder / name).exists():
            with _files.atomic(folder / name) as partial:
                write(partial)


def _differences(before: Any, now: Any, path: str = "") -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        for key in filter(now.__contains__, before):  # a release may add settings
            yield from _differences(before[key], now[key], f"{path}.{key}".lstrip("."))
    elif before != now:
        yield f"{path}: was {str(before)[:200]}, now {str(now)[:200]}"
