"""The box operations, against torchvision 0.29's results on the same random inputs."""

import numpy as np
import pytest
from keras import ops

from keras_ctx._ops import boxes
from tests.helpers import ROOT, as_float64

pytestmark = pytest.mark.every_backend

THEIRS = dict(np.load(ROOT / "tests/fixtures/torchvision_boxes.npz"))
CODING = (10, 10, 5, 5)


def tensor(name):
    return ops.convert_to_tensor(THEIRS[name])


def assert_theirs(result, name):
    np.testing.assert_allclose(as_float64(result), THEIRS[name], rtol=1e-5, atol=1e-4)


def test_anchors():
    assert_theirs(boxes.anchors((5, 7), 8, (16, 32), (0.5, 1, 2)), "anchors")


def test_coding():
    first, second = tensor("boxes")[0], tensor("boxes")[1]
    assert_theirs(boxes.encode(first, second, CODING), "encoded")
    assert_theirs(boxes.decode(tensor("deltas"), second, CODING), "decoded")


def test_matching():
    overlaps = boxes.iou(tensor("true"), tensor("anchors")[None])
    assert_theirs(boxes.match(overlaps, 0.3, 0.7, keeps_best=True), "anchor_matches")
    assert_theirs(boxes.match(overlaps, 0.5, 0.5, keeps_best=False), "region_matches")


def test_suppression():
    is_valid = ops.ones((2, 60), "bool")
    assert_theirs(boxes.suppress(tensor("boxes"), is_valid, 0.2), "kept")
    assert_theirs(
        boxes.suppress(tensor("boxes"), is_valid, 0.2, tensor("groups")), "kept_in_groups"
    )


def test_roi_align():
    assert_theirs(boxes.roi_align(tensor("features"), tensor("boxes")[:, :12] / 8, 3), "pooled")
