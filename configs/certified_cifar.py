"""Certifiable networks on CIFAR-10. docs/certified.md explains each key.

python -m experiments.certified --config configs/certified_cifar.py:cpu
"""

from ml_collections import ConfigDict

from experiments.launcher import preset_config

_SHORT = {"pool": 1, "shift": 0, "learning_rate": 0.05, "epochs": 4}

DEFAULTS = {
    "seed": 0,
    "seeds": 1,
    "dataset": "cifar10",
    "train_examples": 0,  # All.
    "validation": 5000,
    "score_on": "test",
    "radii": ("4/255", "36/255", "72/255"),
    "mean": 0.47,
    "flip": True,
    "batch_size": 500,
    "radius": 0.3,
    "temperature": 0.13,
    "target": 0.0,
    "model": {
        "stages": ((4, 128, 4), (2, 256, 2), (2, 512, 0)),
        "pool": 1,
        "hidden": (256,),
        "shift": 2,
        "learning_rate": 0.04,
        "epochs": 80,
    },
    "cooling": {"epochs": 6, "temperature": 0.06, "learning_rate": 0.01},
    "study": {
        "members": 3,
        "meta_examples": 15_000,
        "member": {**_SHORT, "stages": ((4, 64, 1), (2, 128, 0)), "hidden": (128,)},
        # Each of these two costs what the members cost together.
        "single": {**_SHORT, "stages": ((4, 128, 1), (2, 224, 0)), "hidden": (128,)},
        "ovanet": {**_SHORT, "stages": ((4, 32, 1), (2, 64, 0)), "hidden": (64,)},
    },
}

PRESETS = {
    "quick": {
        "batch_size": 250,
        "temperature": 0.2,
        "model.stages": ((4, 64, 1), (2, 128, 0)),
        "model.hidden": (128,),
        "model.shift": 0,
        "model.epochs": 3,
        "cooling.epochs": 0,
        "study.members": 0,
    },
    "cpu": {},
    "paper": {
        "model.stages": ((2, 256, 8), (2, 512, 8), (2, 1024, 4), (2, 2048, 0)),
        "model.hidden": (2048, 2048, 2048),
        "model.shift": 4,
        "model.learning_rate": 0.02,
        "model.epochs": 600,
        "cooling.epochs": 0,
    },
}


def get_config(preset: str = "quick") -> ConfigDict:
    return preset_config(DEFAULTS, PRESETS, preset)
