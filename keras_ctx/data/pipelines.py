"""A user's own `tf.data.Dataset`, read once in full so that it gets the checks that arrays get."""

import dataclasses
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_ctx import _checks, tasks
from keras_ctx.data import _labels
from keras_ctx.data.dataset import SPLITS, ClassNames, Loaded, Split, digest
from keras_ctx.data.loading import require_classes
from keras_ctx.data.splits import report_shared

SECONDS_TO_END = 10.0
"""How long a pipeline that might be endless is read before it is refused."""

_MAY_NOT_END = ("Generator", "Repeat", "ShuffleAndRepeat", "Random", "Range")  # kinds of data set
_USUAL_RANGES = (0.0, 1.0), (-1.0, 1.0), (0.0, 255.0)


class _Survey(NamedTuple):
    labels: np.ndarray
    digests: np.ndarray
    low: float
    high: float
    first: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Pipelines:
    """A training pipeline and any validation one, each of single float images and targets."""

    examples: list[Any]
    labels: list[np.ndarray]
    task: tasks.Task
    input_range: tuple[Any, Any]
    first: np.ndarray
    checksum: str
    sources: Sequence[Any]

    def is_random(self) -> bool:
        """Whether another pass gives other examples, in any order. It reads them all again."""
        return _checksum([_survey(source) for source in self.sources]) != self.checksum


def is_pipeline(source: Any) -> bool:
    parts = source if isinstance(source, list | tuple) else [source]
    return len(parts) in (1, 2) and all(hasattr(part, "element_spec") for part in parts)


def read_pipelines(
    source: Any, task: str | None, class_names: ClassNames, input_range: Any
) -> Pipelines:
    """Check one or two pipelines. `input_range` is what the model takes, if that is known."""
    given = list(source) if isinstance(source, list | tuple) else [source]
    sources = list(map(_unbatched, given))
    surveys = list(map(_survey, sources))
    if len({survey.first.shape for survey in surveys}) > 1:
        raise ValueError(f"Expected one image shape. Received: {[s.first.shape for s in surveys]}")
    for survey in surveys:
        input_range = _fitted_range(survey, input_range)
    names = _names(given, class_names)
    labels, found = _labels.parse([survey.labels for survey in surveys], task, names)
    require_classes(found, labels[0])
    report_shared({name: s.digests for name, s in zip(SPLITS, surveys, strict=False)})
    examples = [
        _with_targets(*parts, found) for parts in zip(sources, surveys, labels, strict=True)
    ]
    first, checksum = surveys[0].first, _checksum(surveys)
    return Pipelines(examples, labels, found, input_range, first, checksum, sources)


def spool(
    source: Any, task: str | None, input_range: Any, channels_first: bool
) -> tuple[Loaded, Any]:
    """Return one pass of the last pipeline, in 0-255 and in a temporary file, and its range."""
    pipeline = source[-1] if isinstance(source, list | tuple) else source
    with tempfile.TemporaryFile() as file:
        survey = _survey(_unbatched(pipeline), file)
        low, high = _fitted_range(survey, input_range)
        file.flush()
        images = np.memmap(file, "float32", "r+", shape=(len(survey.labels), *survey.first.shape))
    pixels = np.moveaxis(images, 1, -1) if channels_first else images
    pixels -= np.float32(low)
    pixels *= np.float32(255 / np.subtract(high, low))
    (labels,), found = _labels.parse([survey.labels], task, _names([pipeline], None))
    split = Split(pixels, np.arange(len(labels)), labels)
    return Loaded({"train": split}, found, pixels.shape[1:]), (low, high)


def _unbatched(pipeline: Any) -> Any:
    import tensorflow as tf

    spec = pipeline.element_spec
    is_pair = isinstance(spec, tuple) and len(spec) == 2
    if not (is_pair and all(isinstance(s, tf.TensorSpec) for s in spec)) or spec[
        0
    ].shape.rank not in (3, 4):
        raise ValueError(f"Expected a tf.data.Dataset of (image, label) pairs. Received: {spec}")
    length = int(pipeline.cardinality())
    if length == tf.data.INFINITE_CARDINALITY:
        raise ValueError("Expected a tf.data.Dataset of one epoch. This one repeats without end.")
    examples = pipeline.unbatch() if spec[0].shape.rank == 4 else pipeline
    examples = examples.map(lambda image, label: (tf.cast(image, "float32"), label))
    examples.may_not_end = length == tf.data.UNKNOWN_CARDINALITY and _may_not_end(pipeline)
    return examples


def _may_not_end(pipeline: Any) -> bool:
    import tensorflow as tf

    variant = tf.data.experimental.to_variant(pipeline)
    try:
        text = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=1).numpy()
    except tf.errors.OpError:
        return True
    return any(f"{kind}Dataset".encode() in text for kind in _MAY_NOT_END)


def _batches(examples: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    import tensorflow as tf

    deadline = time.monotonic() + SECONDS_TO_END
    try:
        for batch in examples.batch(32).as_numpy_iterator():
            yield batch
            if examples.may_not_end and time.monotonic() > deadline:
                raise ValueError(
                    f"Expected a tf.data.Dataset of one epoch. This one has no known length, and "
                    f"had not ended after {SECONDS_TO_END:g} seconds. If it does end, state "
                    "its length: "
                    "`.apply(tf.data.experimental.assert_cardinality(count))`."
                )
    except tf.errors.InvalidArgumentError as error:
        raise ValueError(
            f"Cannot read the tf.data.Dataset as images and labels of one shape: {error.message}"
        ) from error


def _survey(examples: Any, file: Any = None) -> _Survey:
    digests: list[int] = []
    labels, extremes, first = [], [], None
    for images, batch in _batches(examples):
        first = images[0] if first is None else first
        if images.shape[1:] != first.shape:
            raise ValueError(
                f"Expected one image shape. Received: {first.shape}, {images.shape[1:]}"
            )
        labels.append(batch)
        digests += map(digest, images)
        extremes += [images.min(), images.max()]
        if file:
            file.write(images.tobytes())
    if first is None or (file is None and next(iter(examples), None) is None):
        raise ValueError(
            "The tf.data.Dataset is empty, or can be read only once. Give `from_generator` a "
            "function that starts a new generator on each call."
        )
    low, high = float(np.min(extremes)), float(np.max(extremes))
    return _Survey(np.concatenate(labels), np.array(digests, "uint64"), low, high, first)


def _fitted_range(survey: _Survey, input_range: Any) -> tuple[Any, Any]:
    """Return `input_range` if the pixels fit it, or else the one usual range that they fill."""
    low, high = survey.low, survey.high
    for black, white in _USUAL_RANGES if input_range is None else [input_range]:
        start, end = np.min(black), np.max(white)
        margin = (end - start) / 4  # resizing and augmentation overshoot
        is_inside = start - margin <= low and high <= end + margin
        if (black, white) == (0, 255):  # dark images are fine, and standardised ones are not
            fills = high > (1.25 if low >= 0 else 16)
        elif input_range is None:
            fills = high > end / 2 and (start == 0 or low < -0.6)
        else:
            fills = high - low > (end - start) / 16
        if is_inside and fills:
            return black, white
    received = f"The tf.data.Dataset has values from {low:g} to {high:g}"
    if input_range is None:
        raise ValueError(
            f"{received}. Pass `input_range=(black, white)`, the values that pixels of 0 and 255 "
            "became, so that files can be read in the same way later."
        )
    raise ValueError(
        f"Expected pixels from {input_range[0]} to {input_range[1]}, which is what the model "
        f"takes. {received}. A model that scales its input itself takes 0-255."
    )


def _names(pipelines: Sequence[Any], class_names: ClassNames) -> list[str] | None:
    """`image_dataset_from_directory` numbers each folder's classes by itself, and names them."""
    own = [list(p.class_names) for p in pipelines if getattr(p, "class_names", None)]
    if own and own[0] != own[-1]:
        raise ValueError(f"The pipelines number different classes: {own[0]} and {own[-1]}")
    if isinstance(class_names, Mapping):
        _checks.reject("class_names", "a list, in the order of the pipeline's labels", class_names)
    names = None if class_names is None else list(map(str, class_names))
    if own and names and any(n in own[0] and n != o for n, o in zip(names, own[0], strict=False)):
        _checks.reject("class_names", f"in the order of the pipeline's own, {own[0]}", class_names)
    return names or (own[0] if own else None)


def _with_targets(examples: Any, survey: _Survey, labels: np.ndarray, task: tasks.Task) -> Any:
    """Convert each label in the pipeline, as `parse` converted those of the survey."""
    import tensorflow as tf

    targets = task.targets(labels[:1], (), (0, 0))

    def convert(batch: np.ndarray) -> np.ndarray:
        return task.targets(_labels.parse([batch], task.name, task.class_names)[0][0], (), (0, 0))

    def with_targets(images: Any, batch: Any) -> tuple[Any, Any]:
        converted = tf.numpy_function(convert, [batch], targets.dtype, stateful=False)
        images = tf.ensure_shape(images, (None, *survey.first.shape))
        return images, tf.ensure_shape(converted, (None, *targets.shape[1:]))

    return examples.batch(128).map(with_targets).unbatch()


def _checksum(surveys: Sequence[_Survey]) -> str:
    """Return a checksum of the examples that does not depend on their order."""
    labels = ([digest(repr(label).encode()) for label in s.labels.tolist()] for s in surveys)
    pairs = (
        s.digests * (np.array(own, "uint64") | 1) for s, own in zip(surveys, labels, strict=True)
    )
    return "".join(f"{int(products.sum()):016x}" for products in pairs)
