"""Table 1 of the OVANet paper. docs/ovanet.md explains each key.

python -m experiments.ovanet_cifar --config configs/ovanet_cifar.py:cpu
"""

from ml_collections import ConfigDict

from experiments.launcher import preset_config

DEFAULTS = {
    "seed": 0,
    "seeds": 1,
    "dataset": "cifar10",
    "train_examples": 0,  # All that are not held out.
    "validation": 2000,
    "score_on": "test",
    "examples": 200,
    "confidence": 0.95,
    "width": {"cnn": 8, "ovanet": 4},  # Narrow, for two cores. The paper has 64 and 32.
    "mean": 0.47,
    "std": 0.25,
    "weights": (0.0, 0.0005, 0.001, 0.005),
    "training": {"epochs": 4, "batch_size": 128, "learning_rate": 3e-3},
    "flip": True,
    "shift": 0,
    "radii": (1.0, 2.0, 3.0, 4.0),  # Over 255.
    "pgd": {"steps": 5},
    "auto": {"steps": 5, "targets": 1},
}

PRESETS = {
    "quick": {
        "train_examples": 10_000,
        "examples": 50,
        "width.cnn": 4,
        "width.ovanet": 2,
        "weights": (0.003,),
        "training.epochs": 2,
        "training.batch_size": 64,
    },
    "cpu": {},
    "paper": {
        "validation": 5000,
        "examples": 1000,
        "width.cnn": 64,
        "width.ovanet": 32,
        "weights": (0.0, 0.0001, 0.0005, 0.001),
        "training.epochs": 100,
        "training.learning_rate": 3e-4,
        "shift": 4,
        "pgd.steps": 40,
        "auto.steps": 100,
        "auto.targets": 9,
    },
}


def get_config(preset: str = "quick") -> ConfigDict:
    return preset_config(DEFAULTS, PRESETS, preset)
