"""Judging a trained model on labelled images."""

import dataclasses
from typing import Any

from keras_ctx import applications, data, tasks
from keras_ctx.data import pipelines
from keras_ctx.data.dataset import ClassNames, Loaded, Request
from keras_ctx.data.loading import as_dataset, as_loaded, read
from keras_ctx.data.names import matched, natural, renamed
from keras_ctx.recipes._inputs import ModelLike, known_range
from keras_ctx.recipes.inference import Runner


def evaluate(
    model: ModelLike,
    dataset: Any,
    *,
    class_names: ClassNames = None,
    image_size: int | tuple[int, int] | None = None,
    task: str | None = None,
    outputs: str | None = None,
    input_range: tuple[Any, Any] | None = None,
    bit_depth: int | None = None,
    precision: str | None = None,
) -> tasks.Evaluation:
    """Return the task's metrics, each class's, the confusion matrix and the worst mistakes.

    The data's classes are matched to the model's by name, and it need not have them all.

    Args:
        model: A model or its `.keras` file.
        dataset: The result of `data.load`, a source for it, or a `tf.data.Dataset`. Its test split
            is judged, or else its validation split. A source with no splits is judged whole.
        class_names: As in `data.load`. For a model that carries no names, they give its order.
        image_size, task, outputs, input_range, bit_depth: As in `fit` and `data.load`. A model
            that `fit` trained carries them.
        precision: `"float32"` keeps a large job of classification out of bfloat16, which gives the
            same best class but moves probabilities by a few percent of their value.

    Example:

    >>> model = applications.CifarResNet(8, classes=2)
    >>> result = recipes.evaluate(model, "photos")
    >>> list(result.metrics), list(result.per_class), result.confusion.shape
    (['top1', 'top5'], ['cat', 'dog'], (2, 2))
    """
    own_size = dataset.image_shape[:2] if isinstance(dataset, data.Dataset) else None
    runner = Runner(model, image_size or own_size, input_range, bit_depth, precision)
    loaded = _read(dataset, runner, task or runner.card.task, class_names, input_range)
    runner.size = runner.size or loaded.image_shape[:2]
    runner.card = dataclasses.replace(runner.card, bit_depth=loaded.bit_depth)
    done = runner.task(loaded.task.name, outputs)
    if runner.card.class_names or len(done.class_names) != len(loaded.task.class_names):
        aliases = applications.default_names(len(done.class_names), identifiers=True)
        loaded = matched(loaded, done.class_names, () if runner.card.class_names else aliases)
    else:
        _require_plain_order(loaded.task.class_names, class_names)
        done = dataclasses.replace(done, class_names=loaded.task.class_names)

    *_, (name, split) = loaded.splits.items()
    batches = runner.on_split(split, done)
    result = done.judge(tasks.Judged(y, split.labels[rows], frames) for rows, y, frames in batches)
    return dataclasses.replace(
        result,
        mistakes=[mistake._replace(file=split.file(mistake.row)) for mistake in result.mistakes],
        split="all" if name == "train" else name,
        picture=split.image,
    )


def _read(
    dataset: Any, runner: Runner, task: str | None, class_names: ClassNames, input_range: Any
) -> Loaded:
    if isinstance(dataset, data.Dataset):
        return as_loaded(as_dataset(dataset, task, class_names))
    if pipelines.is_pipeline(dataset):
        taken = known_range(runner.model, input_range)
        loaded, taken = pipelines.spool(dataset, task, taken, runner.inputs.is_channels_first)
        # Its images are already as the model takes them.
        runner.inputs = dataclasses.replace(runner.inputs, range=taken)
        runner.card = dataclasses.replace(runner.card, crop=1.0)
        return renamed(loaded, class_names)
    return read(
        dataset, Request(runner.size, task, runner.card.bit_depth, class_names, judges=True)
    )


def _require_plain_order(names: list[str], given: ClassNames) -> None:
    if given is None and names == sorted(names) != sorted(names, key=natural):
        raise ValueError(
            f"The model carries no class names, and its outputs may follow {names[:4]} or the "
            "order of their numbers. Pass `class_names` in the order of its outputs."
        )
