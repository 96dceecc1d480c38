"""Certifiable networks on MNIST. docs/certified.md explains each key.

python -m experiments.certified --config configs/certified_mnist.py:cpu
"""

from ml_collections import ConfigDict

from experiments.launcher import preset_config

_DENSE = {"stages": (), "pool": 1, "shift": 0, "learning_rate": 0.08, "epochs": 8}

DEFAULTS = {
    "seed": 0,
    "seeds": 1,
    "dataset": "mnist",
    "train_examples": 0,  # All.
    "validation": 5000,
    "score_on": "test",
    "radii": ("1.5", "1.58", "2"),
    "mean": 0.13,
    "flip": False,
    "batch_size": 1000,
    "radius": 2.0,
    "temperature": 0.15,
    "target": 1.58,
    "model": {**_DENSE, "hidden": (512,) * 6, "epochs": 60, "learning_rate": 0.06},
    "cooling": {"epochs": 0, "temperature": 0.1, "learning_rate": 0.01},
    "study": {
        "members": 3,
        "meta_examples": 30_000,
        "member": {**_DENSE, "hidden": (256,) * 4},
        # Each of these two costs what the members cost together.
        "single": {**_DENSE, "hidden": (512,) * 4},
        "ovanet": {**_DENSE, "hidden": (104,) * 4},
    },
}

PRESETS = {
    "quick": {
        "dataset": "mnist-sample",
        "validation": 1000,
        "batch_size": 250,
        "model.hidden": (256,) * 4,
        "model.epochs": 15,
        "study.members": 0,
    },
    "cpu": {},
    "paper": {"seeds": 3, "model.hidden": (1024,) * 12, "model.epochs": 500, "model.shift": 1},
}


def get_config(preset: str = "quick") -> ConfigDict:
    return preset_config(DEFAULTS, PRESETS, preset)
