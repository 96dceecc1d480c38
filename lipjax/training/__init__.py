"""One training loop, its objectives and checkpoints, and the fitting of ensembles."""

from lipjax.training.augmentation import FlipAndShift
from lipjax.training.checkpoints import restore, save
from lipjax.training.loop import train
from lipjax.training.objectives import Objective, Step, cross_entropy
from lipjax.training.schedules import constant, one_cycle

__all__ = [
    "FlipAndShift",
    "Objective",
    "Step",
    "constant",
    "cross_entropy",
    "one_cycle",
    "restore",
    "save",
    "train",
]
