"""What is learned from an image: each task's targets, loss, metrics, decoding and pictures."""

from keras_ctx.tasks._classification import Classification
from keras_ctx.tasks._detection import Detection, Found, Objects
from keras_ctx.tasks._evaluation import Evaluation, Mistake
from keras_ctx.tasks._multilabel import MultiLabel
from keras_ctx.tasks._segmentation import VOID, Mask, Segmentation, Segments
from keras_ctx.tasks._task import TASKS, Box, Frame, Judged, Task, implied, named

__all__ = [
    "TASKS",
    "VOID",
    "Box",
    "Classification",
    "Detection",
    "Evaluation",
    "Found",
    "Frame",
    "Judged",
    "Mask",
    "Mistake",
    "MultiLabel",
    "Objects",
    "Segmentation",
    "Segments",
    "Task",
    "implied",
    "named",
]
