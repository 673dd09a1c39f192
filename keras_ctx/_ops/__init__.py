"""Tensor functions with no weights, which the layers and the analyses share."""
