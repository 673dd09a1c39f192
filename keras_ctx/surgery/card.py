"""What a model carries so that it can be used: its task, its class names, and how it reads images.

Keras has no place for such notes. A layer's name is the one text that it saves, restores without
this package, and keeps through `compile`. So a model with a card writes one more layer into its
config: a stock `Identity` at the end, whose name is the card. Its graph in memory is unchanged.
A model whose class writes its own config has no room for a layer, and adds the card to its name.
"""

import base64
import dataclasses
import functools
import json
from typing import Any

import keras

from keras_ctx.layers import Metadata
from keras_ctx.surgery import ends, graph

PIXELS = (0.0, 255.0)
_PREFIX = "keras_ctx_card_"


@dataclasses.dataclass(frozen=True)
class Card:
    """The defaults describe a model that carries nothing.

    Attributes:
        task: The name of the task.
        class_names: One for each class.
        outputs: What the model gives, if its graph cannot say.
        image_size: The (height, width) that it was trained at.
        channels: How many its images had.
        input_range: The values of black and of white: two numbers, or two for each channel.
        crop: The central fraction of each side that it sees.
        interpolation: How images are resized. `"bicubic"` is timm's way.
        bit_depth: How many bits of a 16-bit file are in use.
    """

    task: str | None = None
    class_names: list[str] | None = None
    outputs: str | None = None
    image_size: tuple[int, int] | None = None
    channels: int | None = None
    input_range: tuple[Any, Any] = PIXELS
    crop: float = 1.0
    interpolation: str = "bilinear"
    bit_depth: int | None = None

    @classmethod
    def of(cls, model: keras.Model) -> "Card":
        """Return the card that `model` was given or saved with, or an empty one."""
        hook, last = vars(model).get("get_config"), _last(model)
        if isinstance(hook, _ConfigWithCard) and hook.last is last:
            return hook.card
        if isinstance(last, Metadata):
            return cls(class_names=list(last.class_names), crop=last.crop)
        for name in (getattr(last, "name", ""), model.name):
            if _PREFIX in name:
                return cls.from_name(name)
        card = cls.of(last) if isinstance(last, keras.Model) else cls()
        is_scaled = card.input_range != PIXELS and ends.scales_pixels(model)
        return dataclasses.replace(card, input_range=PIXELS) if is_scaled else card

    @classmethod
    def from_name(cls, name: str) -> "Card":
        if _PREFIX not in name:
            return cls()
        fields = json.loads(base64.urlsafe_b64decode(name.partition(_PREFIX)[2] + "=="))
        if unknown := fields.keys() - {field.name for field in dataclasses.fields(cls)}:
            raise ValueError(
                f"A newer keras_ctx saved this model, with {unknown}. Upgrade to use it."
            )
        size = fields["image_size"] and tuple(fields["image_size"])
        return cls(**fields | {"image_size": size, "input_range": tuple(fields["input_range"])})

    def as_name(self) -> str:
        """Return the card in the few characters that every backend allows in a layer's name."""
        text = json.dumps(dataclasses.asdict(self), separators=(",", ":"))
        return _PREFIX + base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")

    def give(self, model: keras.Model) -> None:
        """Make this the card of `model`, and of each file that is saved from it."""
        if self != Card() or Card.of(model) != Card():
            vars(model)["get_config"] = _ConfigWithCard(model, self)


class _ConfigWithCard:
    """Stands in for one model's `get_config`."""

    def __init__(self, model: keras.Model, card: Card) -> None:
        functools.update_wrapper(self, type(model).get_config)  # Keras reads its attributes
        self.model, self.card, self.last = model, card, _last(model)

    def __call__(self) -> dict[str, Any]:
        model, last = self.model, self.last
        config: dict[str, Any] = type(model).get_config(model)
        if last is not _last(model):  # it has been extended since
            return config
        if not (graph.has_graph(model) and type(model).__module__.startswith("keras.")):
            name = model.name.partition(f"_{_PREFIX}")[0]
            return (
                config | {"name": f"{name}_{self.card.as_name()}"} if "name" in config else config
            )
        is_card = isinstance(last, Metadata) or getattr(last, "name", "").startswith(_PREFIX)
        outputs = last.input if is_card else graph.outputs_of(model)  # type: ignore[union-attr]
        dtype = keras.tree.flatten(outputs)[0].dtype
        layer = keras.layers.Identity(name=self.card.as_name(), dtype=dtype)
        if isinstance(model, keras.Sequential):
            kept = config["layers"][:-1] if is_card else config["layers"]
            return config | {"layers": [*kept, keras.saving.serialize_keras_object(layer)]}
        longer = keras.Model(graph.inputs_of(model), layer(outputs)).get_config()
        return config | {key: longer[key] for key in ("layers", "input_layers", "output_layers")}


def _last(model: keras.Model) -> keras.Operation | None:
    """Return the operation that gives all of the model's outputs, if one does."""
    if not graph.has_graph(model):
        return None
    first, *others = map(graph.source_of, keras.tree.flatten(graph.outputs_of(model)))
    return first if all(other is first for other in others) else None
