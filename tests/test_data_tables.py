"""CSV files and (paths, labels)."""

from pathlib import Path

import numpy as np
import pytest

from keras_ctx import data
from tests.helpers import toy_folder

NAMES = ("cat", "café")
ROWS = [(f"{name}/{number}.png", name) for name in NAMES for number in range(4)]
CLEAN = "file,label\n" + "".join(f"{file},{label}\n" for file, label in ROWS)


@pytest.fixture
def load(tmp_path):
    def read(text, **options):
        (tmp_path / "labels.csv").write_bytes(text.encode())
        return data.load(tmp_path / "labels.csv", **options)

    toy_folder(tmp_path, NAMES, count=4)
    return read


def labels_of(dataset):
    """Return the names of each file's classes."""
    names, found = np.array(dataset.class_names), {}
    for split in filter(None, (dataset.train, dataset.validation, dataset.test)):
        for index, label in enumerate(split.labels):
            own = names[label > 0] if label.ndim else [names[label]]
            found["/".join(Path(split.file(index)).parts[-2:])] = set(own)
    return found


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\n,\n\n"),
        lambda text: text.replace("file,label", "File Name, LABEL"),
        lambda text: text.replace(",", " , ").replace("/", "\\"),
        lambda text: "sep=;\nMy photos;\n\n" + text.replace(",", ";"),
        lambda text: text.partition("\n")[2],
        lambda text: text.replace("file,label", "foto,tier"),
        lambda text: text + text.splitlines()[1],
        lambda text: "".join(f"{i or ''},{line},\n" for i, line in enumerate(text.splitlines())),
    ],
)
def test_a_table_as_spreadsheets_save_it(load, change):
    clean, changed = load(CLEAN), load(change(CLEAN))
    assert labels_of(changed) == {file: {label} for file, label in ROWS}
    assert changed.train.fingerprint() == clean.train.fingerprint()


@pytest.mark.parametrize(
    ("header", "cells", "options"),
    [
        ("label", ["a;b", "b"], {}),
        ("label", ["a|b", "b"], {}),
        ("labels", ['"a, b"', "b"], {}),
        ("tags", ["a b", "b"], {"task": "multilabel"}),
        ("label", ["a b", "b"], {"task": "multilabel"}),
        ("a,b", ["1,1.0", "FALSE,TRUE"], {}),
    ],
)
def test_several_labels(load, header, cells, options):
    rows = "".join(f"{file},{cells[i % 2]}\n" for i, (file, _) in enumerate(ROWS))
    dataset = load(f"file,{header}\n{rows}", **options)
    assert labels_of(dataset) == {
        f: {"b"} if i % 2 else {"a", "b"} for i, (f, _) in enumerate(ROWS)
    }


def test_a_row_for_each_label_and_a_column_of_splits(load):
    text = CLEAN + "cat/0.png,café\n"
    assert labels_of(load(text, task="multilabel"))["cat/0.png"] == set(NAMES)
    splits = ["split", *["train", "Train", "val", "test"] * 2]
    dataset = load("".join(map("{},{}\n".format, CLEAN.splitlines(), splits)))
    assert list(map(len, (dataset.train, dataset.validation, dataset.test))) == [4, 2, 2]


def test_identifiers_in_a_folder_of_images(load, tmp_path):
    (tmp_path / "cat").rename(tmp_path / "images")
    dataset = load("id,target\n0,1.0\n1,1\n2,10\n3,10\n", class_names=["one", "ten"])
    assert labels_of(dataset) == {f"images/{i}.png": {("one", "ten")[i // 2]} for i in range(4)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace("1.png,cat", "1.png,"), "line 3: the label is missing"),
        (lambda text: text.replace("1.png,cat", "1.png,#N/A"), "line 3: the label is missing"),
        (lambda text: text.replace("1.png,cat", "1.png,Cat"), "line 3: 'Cat' is spelled 'cat'"),
        (lambda text: text.replace("1.png,cat", "1.png,cat café"), "one label or several"),
        (lambda text: text.replace("1.png,cat", "1.png,cat,café"), "more cells than the header"),
        (lambda text: text.replace(",cat", ",0.5").replace(",café", ",1"), "a fraction"),
        (lambda text: text.replace("cat/1", "cat/9"), r"cat/9\.png"),
        (lambda text: text + "cat/0.png,café\n", "listed before with another label"),
        (lambda text: "a,b\n1,2\n", "a column of file names"),
    ],
)
def test_refusals(load, change, message):
    with pytest.raises(ValueError, match=message):
        load(change(CLEAN))


def test_paths_and_labels(tmp_path):
    toy_folder(tmp_path, NAMES, count=4)
    paths, labels = [tmp_path / file for file, _ in ROWS], [label for _, label in ROWS]
    assert labels_of(data.load((paths, labels))) == {file: {label} for file, label in ROWS}
    several = [["a", "b"], ["b"], [], ["a"]] * 2
    expected = {file: set(own) for (file, _), own in zip(ROWS, several, strict=True)}
    assert labels_of(data.load((list(map(str, paths)), several))) == expected
    for missing in (None, float("nan"), ""):
        with pytest.raises(ValueError, match="missing, the first at position 7"):
            data.load((paths, [*labels[:7], missing]))
