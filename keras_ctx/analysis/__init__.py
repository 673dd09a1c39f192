"""See what a model and its blocks do."""

from keras_ctx.analysis._activation_maps import class_activation_map, top_channels
from keras_ctx.analysis._correlation import ChannelCorrelation, Correlation, channel_correlation
from keras_ctx.analysis._cost import Cost, cost
from keras_ctx.analysis._plots import (
    overlay,
    plot_activation_maps,
    plot_block_views,
    plot_correlation,
    plot_history,
)
from keras_ctx.analysis._views import block_views

__all__ = [
    "ChannelCorrelation",
    "Correlation",
    "Cost",
    "block_views",
    "channel_correlation",
    "class_activation_map",
    "cost",
    "overlay",
    "plot_activation_maps",
    "plot_block_views",
    "plot_correlation",
    "plot_history",
    "top_channels",
]
