"""What is learned from an image: each task's targets, loss, metrics, decoding and pictures."""

from keras_ctx.tasks._classification import Classification
from keras_ctx.tasks._evaluation import Evaluation, Mistake
from keras_ctx.tasks._multilabel import MultiLabel
from keras_ctx.tasks._task import TASKS, Frame, Judged, Task, implied, named

__all__ = [
    "TASKS",
    "Classification",
    "Evaluation",
    "Frame",
    "Judged",
    "Mistake",
    "MultiLabel",
    "Task",
    "implied",
    "named",
]
