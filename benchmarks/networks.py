"""The benchmark's networks, in stock Flax layers."""

from typing import Any

import flax.linen as nn
import jax

Layer = tuple[Any, ...]


def _convs(*widths: int, size: int = 3) -> tuple[Layer, ...]:
    """Return convolutions with ReLU, where a width of 0 stands for a 2×2 max-pool."""
    return tuple(("conv", width, size) if width else ("pool",) for width in widths)


NETWORKS: dict[str, tuple[str, tuple[Layer, ...]]] = {
    "MLP": ("mnist", (("dense", 512), ("dense", 512))),
    "CNN": ("mnist", (*_convs(32, 0, 64, 0, size=5), ("dense", 128))),
    # VGG11 at half width, as in the OVANet paper's sub-networks.
    "VGG": ("cifar10", _convs(32, 0, 64, 0, 128, 128, 0, 256, 256, 0, 256, 256, 0)),
    # ResNet-8 at twice the usual width, with batch norm folded away as for deployment.
    "ResNet": (
        "cifar10",
        (("conv", 32, 3), ("block", 32, 1), ("block", 64, 2), ("block", 128, 2), ("mean",)),
    ),
    "hardMLP": ("mnist", (("dense", 256), ("dense", 256))),
    "hardCNN": ("mnist", (*_convs(8, 0, 16, 0, size=5), ("dense", 64))),
}
HARDENED = ("hardMLP", "hardCNN")
"""Adversarially trained, so that attacks meet plateaus. They test strength more than speed."""


class FlaxNetwork(nn.Module):
    layers: tuple[Layer, ...]
    outputs: int = 10

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for kind, *sizes in self.layers:
            if kind == "dense":
                x = nn.relu(nn.Dense(sizes[0])(x.reshape(len(x), -1)))
            elif kind == "conv":
                x = nn.relu(nn.Conv(sizes[0], (sizes[1],) * 2)(x))
            elif kind == "pool":
                x = nn.max_pool(x, (2, 2), (2, 2))
            elif kind == "mean":
                x = x.mean((1, 2))
            else:
                width, stride = sizes
                inner = nn.relu(nn.Conv(width, (3, 3), stride, padding=1)(x))
                inner = nn.Conv(width, (3, 3))(inner)
                x = nn.relu(inner + (nn.Conv(width, (1, 1), stride)(x) if stride > 1 else x))
        return nn.Dense(self.outputs)(x.reshape(len(x), -1))
