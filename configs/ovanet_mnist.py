"""Figures 3 and 4 and Tables 3 to 5 of the OVANet paper. docs/ovanet.md explains each key.

python -m experiments.ovanet_mnist --config configs/ovanet_mnist.py:cpu
"""

from ml_collections import ConfigDict

from experiments.launcher import preset_config

DEFAULTS = {
    "seed": 0,
    "seeds": 3,
    "table_seeds": 1,
    "dataset": "mnist",
    "train_examples": 0,  # All that are not held out.
    "validation": 5000,
    "score_on": "test",
    "examples": 500,
    "confidence": 0.95,
    "widths": (10, 20, 40),
    "norms": ("l2", "linf"),
    "defences": ("none", "lmt", "lp"),
    "training": {"epochs": 2, "batch_size": 128, "learning_rate": 4e-3},
    "l2": {
        "weight": 0.05,
        "margin": 0.5,
        "bound_radii": (0.1, 0.25, 0.5),
        "attack_radii": (0.5, 1.0, 1.5, 2.0),
        "selection_radius": 1.0,
    },
    "linf": {
        "weight": 0.003,
        "margin": 0.02,
        "bound_radii": (0.005, 0.01, 0.02),
        "attack_radii": (0.01, 0.1, 0.2, 0.3),
        "selection_radius": 0.1,
    },
    "adversarial": {"width": 20, "norm": "linf", "eps": 0.1, "steps": 5},
    "pgd": {"steps": 20},
    "auto": {"steps": 20, "targets": 2},
}

PRESETS = {
    "quick": {
        "seeds": 1,
        "dataset": "mnist-sample",
        "validation": 1000,
        "examples": 100,
        "widths": (20,),
        "norms": ("l2",),  # Each further norm or defence compiles for half a minute.
        "defences": ("lp",),
        "training.epochs": 2,
        "training.batch_size": 64,
        "training.learning_rate": 6e-3,
        "adversarial.steps": 2,
        "pgd.steps": 10,
        "auto.steps": 10,
        "auto.targets": 1,
    },
    "cpu": {},
    "paper": {
        "seeds": 5,
        "table_seeds": 5,
        "examples": 10_000,
        "widths": (20, 40, 80, 160, 320),
        "training.epochs": 50,
        "training.learning_rate": 1e-3,
        "adversarial.width": 80,
        "adversarial.eps": 0.3,
        "adversarial.steps": 40,
        "pgd.steps": 40,
        "auto.steps": 100,
        "auto.targets": 9,
    },
}


def get_config(preset: str = "quick") -> ConfigDict:
    return preset_config(DEFAULTS, PRESETS, preset)
