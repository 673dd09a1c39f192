"""Running a trained model on image files."""

from typing import Any

from keras_ctx import _checks
from keras_ctx.recipes._inputs import ModelLike
from keras_ctx.recipes.inference import Paths, Runner, listed


def predict(
    model: ModelLike,
    paths: Paths,
    top: int = 5,
    *,
    image_size: int | tuple[int, int] | None = None,
    task: str | None = None,
    outputs: str | None = None,
    input_range: tuple[Any, Any] | None = None,
    bit_depth: int | None = None,
    precision: str | None = None,
) -> dict[str, Any]:
    """Return the model's answer for each file, read as it was in training.

    For classes, the answer is a list of the likeliest (name, probability).

    Args:
        model: A model or its `.keras` file. Without saved class names, 1000 classes are taken to
            be ImageNet's, and any other count is numbered.
        paths: Image files, or folders of them.
        top: How many classes to list.
        image_size, task, outputs, input_range, bit_depth: As in `fit` and `data.load`. A model
            that `fit` trained carries them.
        precision: `"float32"` keeps a large job of classification out of bfloat16, which gives the
            same best class but moves probabilities by a few percent of their value.

    Example:

    >>> model = applications.ResNet20(weights="cifar100")
    >>> for file, best in recipes.predict(model, "photos/cat", top=3).items():
    ...     name, probability = best[0]
    """
    _checks.integer("top", top)
    files, runner = listed(paths), Runner(model, image_size, input_range, bit_depth, precision)
    return dict(zip(files, runner.answers(files, runner.task(task, outputs), top), strict=True))
