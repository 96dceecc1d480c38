"""One training loop, its objectives and checkpoints, and the fitting of ensembles."""

from lipjax.training.augmentation import FlipAndShift
from lipjax.training.bagging import bag, target_weights
from lipjax.training.checkpoints import restore, save
from lipjax.training.loop import train
from lipjax.training.objectives import Adversarial, Objective, Step, cross_entropy
from lipjax.training.schedules import constant, one_cycle
from lipjax.training.stacking import stack
from lipjax.training.theorems import bagging_bound, stacking_bound, stacking_budget

__all__ = [
    "Adversarial",
    "FlipAndShift",
    "Objective",
    "Step",
    "bag",
    "bagging_bound",
    "constant",
    "cross_entropy",
    "one_cycle",
    "restore",
    "save",
    "stack",
    "stacking_bound",
    "stacking_budget",
    "target_weights",
    "train",
]
