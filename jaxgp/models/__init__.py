"""Linen networks initialised as their infinite-width limits assume, and the matching prior."""

from jaxgp.models.convnet import ConvNet, LeNet
from jaxgp.models.mlp import MLP
from jaxgp.models.precision import matching_precision

__all__ = ["MLP", "ConvNet", "LeNet", "matching_precision"]
