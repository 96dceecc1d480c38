"""One training loop, its objectives and checkpoints, and the fitting of ensembles."""

from lipjax.training.adversarial import Adversarial
from lipjax.training.augmentation import FlipAndShift
from lipjax.training.bagging import bag, target_weights
from lipjax.training.certified import CertifiedMargin, train_certified
from lipjax.training.checkpoints import restore, save
from lipjax.training.hinge import CrammerSinger
from lipjax.training.lipschitz import LipschitzMargin, LipschitzPenalty
from lipjax.training.loop import train
from lipjax.training.objectives import Objective, Step, cross_entropy
from lipjax.training.orthogonal import orthogonal_muon
from lipjax.training.schedules import constant, one_cycle
from lipjax.training.stacking import stack
from lipjax.training.theorems import bagging_bound, stacking_bound, stacking_budget

__all__ = [
    "Adversarial",
    "CertifiedMargin",
    "CrammerSinger",
    "FlipAndShift",
    "LipschitzMargin",
    "LipschitzPenalty",
    "Objective",
    "Step",
    "bag",
    "bagging_bound",
    "constant",
    "cross_entropy",
    "one_cycle",
    "orthogonal_muon",
    "restore",
    "save",
    "stack",
    "stacking_bound",
    "stacking_budget",
    "target_weights",
    "train",
    "train_certified",
]
