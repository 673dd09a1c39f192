"""The files that `predict` and `evaluate` write. None replaces another unless asked to."""

import csv
import json
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from keras_ctx import _checks, _files

_FORMULA_STARTS = tuple("=+-@\t\r")


def destination(name: str | None, suffixes: Sequence[str], overwrite: bool) -> Path | None:
    """Check `--output` before the work starts."""
    if name is None:
        return None
    path = Path(name).expanduser()
    if path.suffix.lower() not in suffixes:
        _checks.reject("--output", f"a file ending in {' or '.join(suffixes)}", name)
    require_free([path], overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def require_free(paths: Iterable[Path], overwrite: bool) -> None:
    for path in paths:
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} exists. Pass --overwrite to replace it.")


def places(files: Sequence[str], folder: str) -> list[Path]:
    """Return each file's place in `folder`. Subfolders are kept, so that no two share one."""
    paths = [Path(os.path.abspath(file)) for file in files]  # noqa: PTH100
    root = os.path.commonpath([path.parent for path in paths])
    return [Path(folder).expanduser() / path.relative_to(root) for path in paths]


def write_json(path: Path, content: Any) -> None:
    _files.write_text(path, json.dumps(_without_nan(content), indent=1) + "\n")


def write_csv(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it."""

    def cell(value: Any) -> Any:
        return (
            f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
        )

    with (
        _files.atomic(path) as partial,
        partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows({key: cell(_without_nan(v)) for key, v in row.items()} for row in rows)


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(part) for key, part in value.items()}
    return None if isinstance(value, float) and math.isnan(value) else value
