"""Detection data: Pascal VOC's XML and COCO's JSON, in their own layouts or beside the photos."""

import collections
import json
import warnings
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from keras_ctx import tasks
from keras_ctx.data._dense import by_stem, child, from_photos, partner, voc_splits
from keras_ctx.data._listing import loose_pictures
from keras_ctx.data.dataset import SPLITS, Loaded, Request
from keras_ctx.data.names import composed
from keras_ctx.data.splits import role

MOST_OBJECTS = 1000


class _Object(NamedTuple):
    name: str
    box: tuple[float, ...]
    is_crowd: bool = False
    is_difficult: bool = False


class _Annotation(NamedTuple):
    source: Path
    shape: tuple[int, int]
    """As the annotation states it, or zeros."""
    objects: list[_Object]


Pairs = dict[str, list[tuple[str, _Annotation]]]
"""Each split's (photo, annotation)."""


def has_boxes(root: Path, splits: dict[str, Path]) -> bool:
    annotations = child(root, "annotations")
    if annotations and (_beside(annotations, "json") or _beside(annotations, "xml")):
        return True
    folder = next(iter(splits.values()), root)
    has_photos = loose_pictures(folder) or child(folder, "images")
    return bool(has_photos and (_beside(folder, "json") or _beside(folder, "xml")))


def from_boxes(root: Path, splits: dict[str, Path], request: Request) -> Loaded:
    pairs, names = _find(root, splits)
    found = {x.name for own in pairs.values() for _, annotation in own for x in annotation.objects}
    names = list(dict.fromkeys([*names, *sorted(found)]))
    if not names:
        raise ValueError(f"The annotations of {root} have no objects.")
    numbers, left_out = {name: number for number, name in enumerate(names)}, []

    def finish(photo: str, annotation: _Annotation, shape: tuple[int, int]) -> tasks.Objects:
        if all(annotation.shape) and annotation.shape != shape:
            raise ValueError(
                f"{annotation.source} gives the size {annotation.shape[1]}x{annotation.shape[0]}, "
                f"and {photo} is {shape[1]}x{shape[0]} when upright. Its boxes would be misplaced."
            )
        objects = annotation.objects
        boxes = np.array([x.box for x in objects], "float64").reshape(-1, 4)
        if len(objects) > MOST_OBJECTS or not np.isfinite(boxes).all():
            raise ValueError(
                f"Expected up to {MOST_OBJECTS:,} finite boxes for {photo} in {annotation.source}."
            )
        boxes = np.clip(boxes, 0, shape[::-1] * 2)
        kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        left_out.extend([photo] * int(np.sum(~kept)))
        table = np.array([(numbers[x.name], x.is_crowd, x.is_difficult) for x in objects], int)
        classes, is_crowd, is_difficult = table.reshape(-1, 3)[kept].T
        return tasks.Objects(boxes[kept], classes, is_crowd > 0, is_difficult > 0, shape)

    most = max(len(annotation.objects) for own in pairs.values() for _, annotation in own)
    loaded = from_photos(pairs, tasks.Detection(names, most_objects=max(most, 1)), request, finish)
    if left_out:
        warnings.warn(
            f"{len(left_out)} boxes have no area within their photo, and are left out. The first "
            f"is in {left_out[0]}.",
            stacklevel=2,
        )
    return loaded


def _find(root: Path, splits: dict[str, Path]) -> tuple[Pairs, list[str]]:
    """Return the pairs, and the classes in the order that any COCO file gives them."""
    annotations = None if root.is_file() else child(root, "annotations")
    if annotations and (xmls := _beside(annotations, "xml")):
        images = child(root, "JPEGImages", "images") or root
        photos, own = by_stem(images), by_stem(annotations, xmls)
        return {
            split: [
                (
                    partner(photos, n, "photo", images),
                    _voc(partner(own, n, "annotation", annotations)),
                )
                for n in names
            ]
            for split, names in voc_splits(root, "Main", own).items()
        }, []
    sources: dict[str, list[str]] = collections.defaultdict(list)
    if annotations:
        files = _beside(annotations, "json")
        for file in [f for f in files if Path(f).name.startswith("instances")] or files:
            sources[role(Path(file).stem) or "train"].append(file)
    elif root.is_file():
        sources["train"].append(str(root))
    pairs, names = {}, []
    folders = dict.fromkeys(sorted(sources, key=SPLITS.index), root) or splits or {"train": root}
    for split, folder in folders.items():
        files = sources.get(split) or _beside(folder, "json")
        if len(files) > 1:
            raise ValueError(f"Cannot tell which of {files} has the {split} annotations.")
        if files:
            pairs[split], own_names = _coco(Path(files[0]))
            names += own_names
        elif (xmls := _beside(folder, "xml")) or split != "test":
            own = by_stem(folder, xmls)
            pairs[split] = [
                (p, _voc(partner(own, n, "annotation", folder))) for n, p in by_stem(folder).items()
            ]
    return pairs, names


def _beside(folder: Path, suffix: str) -> list[str]:
    files = (p for p in folder.iterdir() if p.suffix.lower() == f".{suffix}")
    return sorted(str(path) for path in files if not path.name.startswith("."))


def _voc(path: str) -> _Annotation:
    def number(node: Any, name: str, default: str = "") -> float:
        return float((node.findtext(name) or default).replace(",", "."))

    try:
        root, objects = ElementTree.parse(path).getroot(), []
        for node in root.findall("object"):
            left, top, right, bottom = (
                number(node, f"bndbox/{n}") for n in ("xmin", "ymin", "xmax", "ymax")
            )
            # Pixels count from 1, and both ends are inside. A point or a line stays one.
            box = left - (right > left), top - (bottom > top), right, bottom
            is_difficult = (node.findtext("difficult") or "").strip().lower() in ("1", "true")
            if not (name := composed(node.findtext("name", "").strip())):
                raise ValueError("an object has no name")
            objects.append(_Object(name, box, False, is_difficult))
        height, width = (int(number(root, f"size/{side}", "0")) for side in ("height", "width"))
    except (ElementTree.ParseError, ValueError) as error:
        raise ValueError(
            f"Cannot read {path} as VOC's XML, with each object's name and bndbox: {error}"
        ) from error
    return _Annotation(Path(path), (height, width), objects)


def _coco(path: Path) -> tuple[list[tuple[str, _Annotation]], list[str]]:
    try:
        content = json.loads(path.read_bytes())
        names = {
            c["id"]: composed(c["name"])
            for c in sorted(content["categories"], key=lambda c: c["id"])
        }
        annotations = {
            x["id"]: _Annotation(path, (int(x.get("height", 0)), int(x.get("width", 0))), [])
            for x in content["images"]
        }
        files = [image["file_name"].replace("\\", "/") for image in content["images"]]
        for entry in content["annotations"]:
            left, top, width, height = map(float, entry["bbox"])
            flags = (bool(int(entry.get(flag, 0))) for flag in ("iscrowd", "ignore"))
            box = left, top, left + width, top + height
            annotations[entry["image_id"]].objects.append(
                _Object(names[entry["category_id"]], box, *flags)
            )
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it lacks the key or id {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"Cannot read {path} as COCO's JSON: {cause}") from error
    if len(annotations) < len(files) or not files:
        raise ValueError(f"Expected {path} to list images, each with an id of its own.")
    own, home = path.stem.removeprefix("instances_"), path.parent
    places = [home, home / "images"]
    if home.name.lower() == "annotations":
        places = [
            home.parent / own,
            home.parent / "images" / own,
            home.parent / "images",
            home.parent,
        ]
    folder = next((place for place in places if (place / files[0]).is_file()), places[0])
    photos = (str(folder / file) for file in files)
    return list(zip(photos, annotations.values(), strict=True)), list(names.values())
