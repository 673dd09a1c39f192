"""The layer that lets a `.keras` file carry what is needed to use it."""

from collections.abc import Sequence
from typing import Any

import keras


@keras.saving.register_keras_serializable(package="keras_ctx")
class Metadata(keras.layers.Identity):
    """Passes class scores through unchanged, and is saved with the model.

    Args:
        class_names: One for each score.
        crop: The central fraction of each side that validation images were cut to.
    """

    def __init__(self, class_names: Sequence[str], crop: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.class_names = tuple(map(str, class_names))
        self.crop = crop

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "class_names": list(self.class_names), "crop": self.crop}

    @classmethod
    def of(cls, model: keras.Model) -> "Metadata | None":
        """Return the layer that `model` ends in, if it ends in one."""
        last = model.layers[-1] if model.layers else None
        if isinstance(last, keras.Model):
            return cls.of(last)
        return last if isinstance(last, cls) else None
