"""A convolution on images `[batch, height, width, channels]`: an additive reindexing, a linear map and a ReLU."""

from __future__ import annotations

from hypergraph import Term, axes, convolution, elementwise, typed

batch, height, width, channels, filters, window = axes("batch height width channels filters window")

SMALL = {"batch": 2, "height": 32, "width": 32, "channels": 3, "filters": 8, "window": 5}
PUBLISHED = {"batch": 128, "height": 224, "width": 224, "channels": 3, "filters": 64, "window": 11}
"""AlexNet's first layer, as torchvision has it."""


def model(stride: int = 4, padding: int = 2) -> Term:
    layer = convolution(channels, filters, (window, window), stride=stride, padding=padding, bias=True, name="conv")
    return typed((batch, height, width, channels)) @ layer @ elementwise("relu")
