"""Argument checks. Each returns the value in its plain Python form or raises `ValueError`."""

import difflib
import numbers
from collections.abc import Collection, Iterable
from typing import Any, NoReturn

import numpy as np


def reject(name: str, expected: str, value: object) -> NoReturn:
    raise ValueError(f"Expected `{name}` to be {expected}. Received: {name}={value!r}")


def _is_count(value: object, least: int = 1) -> bool:
    return isinstance(value, int | np.integer) and type(value) is not bool and int(value) >= least


def integer(name: str, value: Any, least: int = 1) -> int:
    if not _is_count(value, least):
        reject(name, "a positive integer" if least == 1 else f"an integer from {least} up", value)
    return int(value)


def integers(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, list | tuple) or not value or not all(map(_is_count, value)):
        reject(name, "a non-empty list or tuple of positive integers", value)
    return tuple(map(int, value))


def size(name: str, value: Any) -> tuple[int, int]:
    pair = value if isinstance(value, list | tuple) else (value, value)
    if len(pair) != 2 or not all(map(_is_count, pair)):
        reject(name, "a positive integer or a (height, width) pair of them", value)
    return int(pair[0]), int(pair[1])


def number(name: str, value: Any, interval: str) -> float:
    """Check against an interval in the usual notation, such as "(0, 1]" or "[0, inf)"."""
    low, high = map(float, interval[1:-1].split(","))
    ends = [end for end, mark in ((low, interval[0]), (high, interval[-1])) if mark in "[]"]
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not (low < value < high or value in ends):
        reject(name, f"a number in {interval}", value)
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        reject(name, "True or False", value)
    return bool(value)


def choice(name: str, value: Any, options: Collection[Any]) -> Any:
    if value not in list(options):
        reject(name, f"one of {', '.join(map(repr, options))}", value)
    return value


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers near matches of `word`, or nothing if there are none."""
    matches = difflib.get_close_matches(word, list(known), n=4, cutoff=0.5)
    return f" Did you mean {', '.join(map(repr, matches))}?" if matches else ""
