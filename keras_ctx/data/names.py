"""Matching the names that a user or a model gives to the classes that a source has."""

import dataclasses
import difflib
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_ctx import _checks
from keras_ctx.data.dataset import ClassNames, Loaded


def composed(name: str) -> str:
    """macOS stores accents as separate characters. Other systems do not."""
    return unicodedata.normalize("NFC", name)


def natural(name: str) -> list[Any]:
    """Return a key that sorts "class2" before "class10"."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split("([0-9]+)", name))]


def renamed(loaded: Loaded, given: ClassNames) -> Loaded:
    """Return the data with the user's names, in the user's order."""
    own = loaded.task.class_names
    if given is None:
        return loaded
    names = list(map(str, given.values() if isinstance(given, Mapping) else given))
    if names == own and not isinstance(given, Mapping):
        return loaded
    if len(names) != len(own) or len(set(names)) < len(names):
        _checks.reject("class_names", f"{len(own)} different names", given)
    numbers = _by_name(own, list(map(str, given)))
    if numbers is None and isinstance(given, Mapping):
        _checks.reject("class_names", f"a dict whose keys are the classes, {own[:20]}", given)
    numbers = _by_position(own, names) if numbers is None else numbers
    return loaded.relabelled(dataclasses.replace(loaded.task, class_names=names), numbers)


def matched(loaded: Loaded, known: Sequence[str], aliases: Sequence[str] = ()) -> Loaded:
    """Return the data in the numbers of a model's classes, of which it may have only some."""
    own = loaded.task.class_names
    if own == list(known):
        return loaded
    numbers = _by_name(own, known)
    numbers = _by_name(own, aliases) if numbers is None else numbers
    counts_from_zero = set(own) == set(map(str, range(len(own)))) and len(own) <= len(known)
    if numbers is None and counts_from_zero:
        numbers = np.array(list(map(int, own)))
    if numbers is None:
        unknown = [name for name in own if _by_name([name], known) is None] or own
        raise ValueError(
            f"The model does not know these classes of the data: {unknown[:20]}. Its own are "
            f"{list(known[:20])}{' and more' * (len(known) > 20)}."
        )
    return loaded.relabelled(dataclasses.replace(loaded.task, class_names=list(known)), numbers)


def _by_name(own: Sequence[str], names: Sequence[str]) -> np.ndarray | None:
    """Return where each of `own` is among `names`, exactly or else in any case and spacing."""
    for key in (composed, _loose):
        places: dict[str, int | None] = {}
        for number, name in enumerate(map(key, names)):
            places[name] = None if name in places else number
        numbers = [places.get(key(name)) for name in own]
        if None not in numbers and len(set(numbers)) == len(own):
            return np.array(numbers)
    return None


def _by_position(own: list[str], names: list[str]) -> np.ndarray:
    """Take new names to be in the sorted order of the old, unless they look like another order."""
    is_sorted = own == sorted(own)  # folders are; a source with an order of its own keeps it
    order = sorted(range(len(own)), key=lambda i: natural(own[i])) if is_sorted else range(len(own))
    old = [_loose(own[i]) for i in order]
    for place, name in enumerate(map(_loose, names)):
        likeliest = [other for other in old if f" {other} " in f" {name} "]
        likeliest = likeliest or difflib.get_close_matches(name, old, n=1, cutoff=0.7)
        if likeliest and old[place] not in likeliest and old[place] not in name:
            raise ValueError(
                f"In the order given, `class_names` would call the class {own[order[place]]!r} "
                f"{names[place]!r}, which looks like the name of another. Pass a dict from each "
                "class to its new name."
            )
    return np.argsort(order)


def _loose(name: str) -> str:
    return " ".join(re.split(r"[\s_-]+", composed(name).casefold().strip()))
