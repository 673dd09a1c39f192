"""The layer that carries class names in a file of format 1, or in a model built by hand."""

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
