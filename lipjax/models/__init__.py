"""Flax modules, and `Network`, which joins a module and its weights into a model."""

from lipjax.models.ensembles import Bagging, Stacking
from lipjax.models.networks import Bag, Network, Stack, bind, initialise
from lipjax.models.plain import CNN, MLP
from lipjax.models.registry import register

__all__ = [
    "CNN",
    "MLP",
    "Bag",
    "Bagging",
    "Network",
    "Stack",
    "Stacking",
    "bind",
    "initialise",
    "register",
]
