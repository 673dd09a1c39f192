"""Data sets from a table of file names and labels."""

import collections
import csv
import re
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from keras_ctx.data import _labels
from keras_ctx.data._files import from_files
from keras_ctx.data._listing import SUFFIXES, loose_pictures
from keras_ctx.data.dataset import SPLITS, Loaded, Request
from keras_ctx.data.names import composed
from keras_ctx.data.splits import role

# Headers, in lower case and without separators. Earlier ones win.
_FILE = [
    "file",
    "filename",
    "filepath",
    "path",
    "imagepath",
    "imagefile",
    "imagename",
    "imagefilename",
    "image",
    "img",
    "photo",
    "picture",
    "imageid",
    "id",
    "name",
]
_ONE_LABEL = ["label", "class", "classname", "category", "target", "tag", "y"]
_SEVERAL_LABELS = ["labels", "classes", "categories", "targets", "tags"]
_SPLIT = ["split", "set", "subset", "partition"]
_NUMBER = re.compile(r"[+-]?[0-9]*[.,]?[0-9]+([eE][+-]?[0-9]+)?")


class _Table(NamedTuple):
    path: Path
    header: list[str]
    lines: list[int]
    rows: list[list[str]]

    def find(self, names: list[str]) -> list[int]:
        keys = list(map(_key, self.header))
        return [column for name in names for column, key in enumerate(keys) if key == name]

    def column(self, index: int) -> list[str]:
        return [row[index] for row in self.rows]

    def error(self, row: int, problem: str) -> ValueError:
        return ValueError(f"{self.path}, line {self.lines[row]}: {problem}")


def from_csv(path: Path, request: Request) -> Loaded:
    table, file_column = _read(path)
    split_columns = table.find(_SPLIT)[:1]
    raw, names = _read_labels(table, [file_column, *split_columns], request.task)
    splits = _read_splits(table, split_columns)
    labelled: dict[str, dict[str, Any]] = {split: {} for split in SPLITS if split in splits}
    for row, file in enumerate(_locate(table, table.column(file_column))):
        earlier = labelled[splits[row]].setdefault(file, raw[row])
        if earlier != raw[row] and (names or request.task != "multilabel"):
            raise table.error(
                row,
                f"{file} is listed before with another label. Remove one of the rows or, if a row "
                "each is how it has several, pass `task='multilabel'`.",
            )
        if earlier != raw[row]:
            labelled[splits[row]][file] = earlier | raw[row]
    values = [list(files.values()) for files in labelled.values()]
    columns = list(map(np.array, values)) if names else values
    labels, task = _labels.parse(columns, request.task, names or request.class_names)
    listed = {s: (list(files), y) for (s, files), y in zip(labelled.items(), labels, strict=True)}
    return from_files(listed, task, request)


def _read(path: Path) -> tuple[_Table, int]:
    """Return the rows from the header or the first file name on, and the column of the files."""
    try:
        text = path.read_text("utf-8-sig").splitlines(keepends=True)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'. {error}") from error
    # The delimiter is the one that sets a header or a file name apart, on the earliest line.
    starts = [start for delimiter in ",;\t" if (start := _start(text, delimiter))]
    if not starts:
        raise ValueError(
            f"Expected {path} to have a column of file names, headed 'file', 'path' or 'image', "
            "and a column of labels."
        )
    first, _, delimiter = min(starts)
    reader = csv.reader(text[first:], delimiter=delimiter, skipinitialspace=True)
    read = [(first + reader.line_num, [composed(cell.strip()) for cell in row]) for row in reader]
    (_, header), *body = read
    if any(map(_is_file_name, header)):
        header, body = [""] * len(header), read
    body = [(line, row) for line, row in body if any(row) and row != header]
    if not body:
        raise ValueError(f"{path} lists no images.")
    rows = [row + [""] * (len(header) - len(row)) for _, row in body]
    table = _Table(path, header, [line for line, _ in body], rows)
    for number, row in enumerate(rows):
        if any(row[len(header) :]):
            raise table.error(number, "it has more cells than the header. Quote a list of labels.")
    with_files = [column for column, cell in enumerate(rows[0]) if _is_file_name(cell)]
    headed = table.find(_FILE)
    return table, ([c for c in headed if c in with_files] or with_files or headed)[0]


def _start(text: list[str], delimiter: str) -> tuple[int, int, str] | None:
    rows = [
        [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]
        for line in text[:50]
    ]
    for number, row in enumerate(rows):
        if sum(map(bool, row)) < 2:
            continue
        if any(_key(cell) in _FILE for cell in row) and not any(map(_is_file_name, row)):
            return number, -len(row), delimiter
        if any(map(_is_file_name, row)):  # any full row just above it is its header
            above = [i for i in range(number) if any(rows[i])][-1:]
            has_header = above and sum(map(bool, rows[above[0]])) > 1
            return above[0] if has_header else number, -len(row), delimiter
    return None


def _read_labels(
    table: _Table, taken: list[int], task: str | None
) -> tuple[list[Any], list[str] | None]:
    """Return each row's label, and the class names if there is a column for each."""
    free = [c for c, name in enumerate(table.header) if c not in taken and any(table.column(c))]
    headed = [c for c in table.find(_ONE_LABEL + _SEVERAL_LABELS) if c in free]
    if len({_key(table.header[c]) for c in headed}) < len(headed):
        raise ValueError(f"{table.path} has two columns of labels with one name: {table.header}")
    free = [c for c in free if c not in table.find(["id", "index", "imageid"])]
    free = [
        c for c in free if table.header[c] or not any(table.header)
    ]  # a saved index has no name
    if headed or len(free) == 1:
        return _one_column(table, (headed or free)[0], task), None
    flags = {"0": 0, "1": 1, "false": 0, "true": 1}
    rows = [tuple(flags.get(_whole(row[c]).lower()) for c in free) for row in table.rows]
    for number, row in enumerate(rows):
        if None in row or not row or not any(table.header):
            raise table.error(
                number,
                "expected a column headed 'label', or a column of 0 and 1 for each class. "
                f"Received: {dict(zip(table.header, table.rows[number], strict=False))}",
            )
    return rows, [table.header[c] for c in free]


def _one_column(table: _Table, column: int, task: str | None) -> list[Any]:
    cells = [" ".join(cell.split()) for cell in table.column(column)]
    for number, cell in enumerate(cells):
        if cell.lower() in _labels.MISSING and (cell or task != "multilabel"):
            raise table.error(
                number,
                "the label is missing. Give it, remove the row or, if an image may have no label, "
                "pass `task='multilabel'`.",
            )
    is_plural = _key(table.header[column]) in _SEVERAL_LABELS
    if all(map(_NUMBER.fullmatch, filter(None, cells))) and not (
        (is_plural or task == "multilabel") and any("," in cell for cell in cells)
    ):
        cells = list(map(_whole, cells))
        for number, cell in enumerate(cells):
            if cell and not cell.isdigit() and task != "classification":
                raise table.error(
                    number,
                    f"the label {cell!r} is a fraction or negative. If such numbers do name "
                    "classes, pass `task='classification'`.",
                )
    separator = _separator(table, cells, task, is_plural)
    parts = [re.split(separator, cell) if separator else [cell] for cell in cells]
    sets = [frozenset(filter(None, map(str.strip, row))) for row in parts]
    spellings: dict[str, str] = {}
    for number, labels in enumerate(sets):
        for label in labels:
            if (other := spellings.setdefault(label.casefold(), label)) != label:
                raise table.error(
                    number, f"{label!r} is spelled {other!r} above. Use one spelling."
                )
    return sets if separator or task == "multilabel" else cells


def _separator(table: _Table, cells: list[str], task: str | None, is_plural: bool) -> str | None:
    """Return the pattern between a cell's labels, or None if each cell is one name."""
    distinct = dict.fromkeys(cells)
    if task == "classification":
        return None
    if any(re.search("[;|]", cell) for cell in distinct):
        return "[;|]"
    for mark in ", ":
        lists = {cell: [p.strip() for p in cell.split(mark)] for cell in distinct if mark in cell}
        uses = collections.Counter(p for cell in distinct for p in set(lists.get(cell, [cell])))
        # "cat dog" beside "cat" may be a list. "ankle boot" by itself is one name.
        recurring = [cell for cell, parts in lists.items() if all(uses[p] > 1 for p in parts)]
        likely = [cell for cell, parts in lists.items() if any(p in distinct for p in parts)]
        if task == "multilabel" or is_plural:
            if (lists and mark == ",") or recurring or (likely and task):
                return mark
            recurring = likely
        if recurring:
            raise table.error(
                cells.index(recurring[0]),
                f"{recurring[0]!r} may be one label or several. Pass `task='classification'` or "
                "`task='multilabel'`.",
            )
    return None


def _read_splits(table: _Table, columns: list[int]) -> list[str]:
    cells = table.column(columns[0]) if columns else ["train"] * len(table.rows)
    roles = {cell: role(cell) for cell in set(cells)}
    for number, cell in enumerate(cells):
        if roles[cell] is None:
            raise table.error(
                number, f"expected the split to be train, val or test. Received: {cell!r}"
            )
    return [str(roles[cell]) for cell in cells]


def _locate(table: _Table, names: list[str]) -> list[str]:
    """Return the files, in the one folder by the table that has the most of the first few."""
    if "" in names:
        raise table.error(names.index(""), "the file name is missing.")
    names = [name.replace("\\", "/") for name in names]
    home = table.path.parent
    best: list[str] = []
    most = -1
    for folder in filter(Path.is_dir, (home, home / table.path.stem, home / "images")):
        stems = collections.defaultdict(list)
        for file in loose_pictures(folder):
            stems[composed(file)].append(file)
            stems[composed(PurePath(file).stem)].append(file)
        files = [str(folder / (stems[n][0] if len(stems.get(n, ())) == 1 else n)) for n in names]
        if (count := sum(Path(file).is_file() for file in files[:20])) > most:
            best, most = files, count
    return best


def _key(header: str) -> str:
    return re.sub(r"[\W_]", "", header.lower())


def _is_file_name(cell: str) -> bool:
    return cell[cell.rfind(".") :].lower() in SUFFIXES


def _whole(cell: str) -> str:
    """A spreadsheet may write 1 as 1.0 or 1,0."""
    return re.sub(r"(?<=[0-9])[.,]0+$", "", cell)
