"""Pictures of the analyses. Each function returns a Matplotlib figure, without opening a window."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_ctx._display import new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def overlay(images: Any, maps: np.ndarray, opacity: float = 0.5) -> np.ndarray:
    """Tint (batch, H, W, C) images in 0-255 with (batch, H, W) maps in 0-1. Returns uint8 RGB."""
    import matplotlib

    images = np.asarray(images)
    if images.ndim != 4 or images.shape[:3] != maps.shape or images.shape[3] not in (1, 3):
        raise ValueError(
            f"Expected grey or RGB images, channels last, for maps of shape {maps.shape}. "
            f"Received: images.shape={images.shape}"
        )
    colours = 255 * matplotlib.colormaps["turbo"](maps)[..., :3]
    return np.asarray(np.clip((1 - opacity) * images + opacity * colours, 0, 255).round(), "uint8")


def plot_activation_maps(
    images: Any,
    maps: np.ndarray,
    channels: np.ndarray | None = None,
    titles: Sequence[str] | None = None,
) -> "Figure":
    """Show a row for each image: itself, its `class_activation_map`, and any `top_channels`."""
    columns = {"Image": overlay(images, maps, opacity=0), "Class activation": overlay(images, maps)}
    for rank in range(0 if channels is None else channels.shape[1]):
        columns[f"Top channel {rank + 1}"] = overlay(images, np.asarray(channels)[:, rank])
    figure, axes = new_figure(len(maps), len(columns), cell=(1.8, 1.9))
    for column, (title, pictures) in enumerate(columns.items()):
        axes[0, column].set_title(title, fontsize=10)
        for axis, picture in zip(axes[:, column], pictures, strict=True):
            axis.imshow(picture)
            axis.set(xticks=[], yticks=[])
    for axis, title in zip(axes[:, 0], titles or (), strict=False):
        axis.set_ylabel(title, parse_math=False)
    return figure


def plot_block_views(views: Mapping[str, Mapping[str, np.ndarray]], index: int = 0) -> "Figure":
    """Show the result of `block_views` for one image."""
    panels = [
        (name, view, kind) for name, view in views.items() for kind in _PANELS if kind in view
    ]
    columns = min(len(panels), 4)
    figure, axes = new_figure(-(-len(panels) // columns), columns, cell=(3.6, 3.1))
    for axis in axes.flat[len(panels) :]:
        axis.remove()
    for axis, (name, view, kind) in zip(axes.flat, panels, strict=False):
        picture, caption = _PANELS[kind]({key: value[index] for key, value in view.items()}, axis)
        figure.colorbar(picture, ax=axis, shrink=0.8)
        axis.set_title(f"{name}\n{caption}", fontsize=10, parse_math=False)
    return figure


def plot_correlation(correlations: Mapping[str, tuple[float, float]]) -> "Figure":
    """Show the result of `channel_correlation` as pairs of bars."""
    figure, ((axis,),) = new_figure(1, 1, cell=(6.5, 1.3 + 0.5 * len(correlations)))
    rows, values = np.arange(len(correlations)), np.array(list(correlations.values()))
    axis.barh(rows - 0.2, values[:, 0], 0.4, label="before")
    axis.barh(rows + 0.2, values[:, 1], 0.4, label="after")
    axis.set_yticks(rows, list(correlations), parse_math=False)
    axis.invert_yaxis()
    axis.set_xlabel("Mean absolute correlation between channels")
    figure.legend(loc="outside right upper")
    return figure


def plot_history(history: Any) -> "Figure":
    """Show each metric of a Keras history, or of its dict, by epoch."""
    curves = getattr(history, "history", history)
    names = sorted(
        name for name in curves if not name.startswith("val_") and "_correlation_" not in name
    )
    figure, (axes,) = new_figure(1, len(names), cell=(3.8, 3.2))
    for axis, name in zip(axes, names, strict=True):
        for key, label in ((name, "training"), (f"val_{name}", "validation")):
            if key in curves:
                axis.plot(range(1, len(curves[key]) + 1), curves[key], ".-", label=label)
        axis.set_title(name, parse_math=False)
        axis.set_xlabel("epoch")
        axis.locator_params(axis="x", integer=True)
        axis.grid(alpha=0.3)
    axes[0].legend()
    return figure


def _attention(view: Mapping[str, np.ndarray], axis: Any) -> tuple[Any, str]:
    order = np.argsort(view["means"])
    relative = view["attention"][np.ix_(order, order)] * len(order)
    axis.set(xlabel="sender, by mean", ylabel="receiver, by mean")
    picture = axis.imshow(relative, vmax=np.percentile(relative, 99))  # lone channels peak at C
    return picture, f"attention / uniform, spread {view['spread']:.2g}"


def _channel_weights(view: Mapping[str, np.ndarray], axis: Any) -> tuple[Any, str]:
    weights = np.atleast_2d(view["channel_weights"])
    axis.set_yticks(range(len(weights)), ["full", *(f"pooled {n}" for n in range(1, len(weights)))])
    axis.set_xlabel("channel")
    return axis.imshow(weights, aspect="auto", interpolation="nearest"), "channel weights"


def _mask(view: Mapping[str, np.ndarray], axis: Any) -> tuple[Any, str]:
    axis.set(xticks=[], yticks=[])
    return axis.imshow(view["mask"].mean(axis=-1)), "mask, mean of channels"


def _change(view: Mapping[str, np.ndarray], axis: Any) -> tuple[Any, str]:
    axis.set(xticks=[], yticks=[])
    return axis.imshow(np.abs(view["change"]).mean(axis=-1)), "size of the change, mean of channels"


_PANELS = {
    "attention": _attention,
    "channel_weights": _channel_weights,
    "mask": _mask,
    "change": _change,
}
