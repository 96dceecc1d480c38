"""Flax modules, and `Network`, which joins a module and its weights into a model."""

from lipjax.models.ensembles import Bagging, Stacking
from lipjax.models.networks import Bag, Network, Stack, bind, initialise
from lipjax.models.orthogonal import (
    HalfAbs,
    L2Pool,
    MaxMin,
    OrthogonalCNN,
    OrthogonalDense,
    OrthogonalMLP,
    ShiftMix,
    SpaceToDepth,
)
from lipjax.models.ovanet import OVANet, mnist_cnn
from lipjax.models.plain import CNN, MLP
from lipjax.models.registry import register
from lipjax.models.vgg import VGG11

__all__ = [
    "CNN",
    "MLP",
    "VGG11",
    "Bag",
    "Bagging",
    "HalfAbs",
    "L2Pool",
    "MaxMin",
    "Network",
    "OVANet",
    "OrthogonalCNN",
    "OrthogonalDense",
    "OrthogonalMLP",
    "ShiftMix",
    "SpaceToDepth",
    "Stack",
    "Stacking",
    "bind",
    "initialise",
    "mnist_cnn",
    "register",
]
