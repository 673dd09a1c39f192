"""Telling splits by their names, cutting one, and finding images that they share."""

import itertools
import re
import warnings
from collections.abc import Mapping

import numpy as np

from keras_ctx.data.dataset import Split
from keras_ctx.tasks import Classification, Task

USUAL_NAMES = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "dev", "eval"),
    "test": ("test", "testing"),
}


def role(name: str) -> str | None:
    """Return the split that a name such as "val", "seg_train" or "TestSet" stands for."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    stems = {re.sub("(set|data|dataset|images|imgs)$", "", word) for word in words}
    roles = [split for split, names in USUAL_NAMES.items() if stems.intersection(names)]
    return roles[0] if len(roles) == 1 else None


def hold_out(
    split: Split, fraction: float, seed: int, task: Task, contents: np.ndarray | None = None
) -> tuple[Split, Split]:
    """Cut a validation split with `fraction` of each stratum, and at least one image of each.

    Images with the same `contents`, by default identical ones, stay on one side.
    """
    contents = split.contents() if contents is None else contents
    _, first, group = np.unique(contents, return_index=True, return_inverse=True)
    strata = task.strata(split.labels)
    order = np.random.default_rng(seed).permutation(len(split))
    order = order[first[group[order]] == order]
    order = order[np.argsort(strata[order], kind="stable")]
    if isinstance(task, Classification):
        _require_two_each(task.class_names, task.counts(split.labels[order]))
    held = np.zeros(len(first), bool)
    for members in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        held[group[members[: min(max(round(fraction * len(members)), 1), len(members) - 1)]]] = True
    if not held.any():
        raise ValueError(f"There are too few different images to hold some out: {len(first)}.")
    return split.subset(np.flatnonzero(~held[group])), split.subset(np.flatnonzero(held[group]))


def report_shared(contents: Mapping[str, np.ndarray]) -> None:
    """Warn of images that are in two of the user's own splits."""
    for (earlier, seen), (later, own) in itertools.combinations(contents.items(), 2):
        if count := int(np.isin(own, seen).sum()):
            warnings.warn(
                f"{count:,} of the {len(own):,} {later} images are also in the {earlier} split, "
                f"so the {later} figures will be too good.",
                stacklevel=3,
            )


def _require_two_each(names: list[str], counts: np.ndarray) -> None:
    if scarce := [name for name, count in zip(names, counts, strict=True) if count < 2]:
        raise ValueError(
            "Expected at least two different images in each class, one to train on and one to "
            f"validate. These classes have fewer: {scarce}"
        )
