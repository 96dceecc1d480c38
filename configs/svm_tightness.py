"""Figures 1 and 2 of the OVANet paper. docs/ovanet.md explains each key.

python -m experiments.svm_tightness --config configs/svm_tightness.py:cpu
"""

from ml_collections import ConfigDict

from experiments.launcher import preset_config

DEFAULTS = {
    "seed": 0,
    "seeds": 1,
    "dataset": "mnist",
    "train_examples": 0,  # All that are not held out.
    "validation": 10_000,  # Nothing is chosen here, so these images give the bounds.
    "score_on": "test",
    "examples": 10_000,
    "confidence": 0.95,
    "weights": (0.001, 0.03, 1.0),
    "training": {"epochs": 10, "batch_size": 256, "learning_rate": 3e-3},
    "radii": {
        "l2": (0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 2.5),
        "linf": (0.0, 0.0125, 0.025, 0.0375, 0.05, 0.075, 0.1, 0.125, 0.15),
    },
    "pgd": {"steps": 20},
    "auto": {"steps": 2, "targets": 9},  # A linear margin takes one step.
}

PRESETS: dict[str, dict] = {
    "quick": {"dataset": "mnist-sample", "validation": 2000, "examples": 2000},
    "cpu": {},
    "paper": {"seeds": 5, "training.epochs": 100, "pgd.steps": 100},
}


def get_config(preset: str = "quick") -> ConfigDict:
    return preset_config(DEFAULTS, PRESETS, preset)
