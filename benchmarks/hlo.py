"""Reading the text of a program that XLA has optimised."""

import math
import re
from typing import NamedTuple

_LAUNCH_NOTHING = (
    "after-all bitcast constant get-tuple-element opt-barrier parameter partition-id tuple".split()
)
_BITS = {"pred": 8, "s8": 0, "u8": 0}  # arrays of bytes are a library's scratch space
_NAME = r"%([\w.-]+)"


class Counts(NamedTuple):
    """A branch counts as its side with fewer kernels, and a loop's body counts once."""

    kernels: int = 0
    traffic: int = 0
    """The bytes of every kernel's operands and results, even if it reads only a slice."""
    branches: int = 0
    loops: int = 0


def count(text: str) -> Counts:
    computations: dict[str, list[str]] = {}
    for line in text.splitlines():
        if header := re.match(rf"(ENTRY )?{_NAME} .*\{{$", line):
            lines = computations.setdefault("ENTRY" if header[1] else header[2], [])
        elif re.match(r" +(ROOT )?%", line):
            lines.append(line.partition(", metadata")[0])

    def of(name: str) -> Counts:
        parts, sizes = [Counts()], {}
        for line in computations[name]:
            found = re.search(rf"{_NAME} = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)", line)
            label, result, kind, operands, attributes = found.groups()  # type: ignore[union-attr]
            sizes[label] = _bytes(result)
            if kind in ("call", "conditional", "while"):
                inner = list(map(of, re.findall(_NAME, attributes.partition(", control-")[0])))
                parts += [min(inner), Counts(branches=1)] if kind == "conditional" else inner
                parts.append(Counts(loops=kind == "while"))
            elif kind not in _LAUNCH_NOTHING:
                touched = [label, *re.findall(_NAME, operands)]
                parts.append(Counts(1, sum(map(sizes.__getitem__, touched))))
        return Counts(*map(sum, zip(*parts, strict=True)))

    return of("ENTRY")


def _bytes(types: str) -> int:
    return sum(
        _BITS.get(kind, int(re.sub(r"\D", "", kind) or 0))
        // 8
        * math.prod(map(int, filter(None, shape.split(","))))
        for kind, shape in re.findall(r"(\w+)\[([\d,]*)\]", types)
    )
