"""Table 2 of the ensembles paper. docs/ensembles.md explains each key.

python -m experiments.cifar_ensembles --config configs/cifar_ensembles.py:cpu
"""

from ml_collections import ConfigDict

from experiments.launcher import preset_config

DEFAULTS = {
    "seed": 0,
    "seeds": 2,
    "dataset": "cifar10",
    "train_examples": 0,  # All that are not held out.
    "validation": 2000,
    "score_on": "test",
    "examples": 500,
    "families": ("cnn",),
    "cnn": {
        "channels": ((16,), (24, 48, 64), (24, 48, 64, 128)),
        "hidden": ((64,), (128,), (128,)),
        "kernel_size": 3,
        "mean": 0.47,
        "std": 0.25,
        "epochs": (3, 5, 5),
        "batch_size": 128,
        "learning_rate": 3e-3,
        "one_cycle": True,
        "flip": True,
        "shift": 0,
    },
    "meta": {"hidden": (), "epochs": 40},
    "adversarial": {"members": False, "meta": False, "eps": 0.01, "steps": 7},
    "llc": {"eps": 0.01, "steps": 10},
    "fgsm": {"eps": 0.1},
    "pgd": {"eps": 0.01, "steps": 10, "step_size": 0.0025},
    "pgd_wide": {"eps": 0.1, "steps": 20, "step_size": 0.01},
    "auto": {"eps": 0.01, "steps": 30, "targets": 3},
}

PRESETS = {
    "quick": {
        "seeds": 1,
        "train_examples": 10_000,
        "validation": 1000,
        "examples": 100,
        "cnn.channels": ((8,), (8, 16, 32), (8, 16, 32, 32)),
        "cnn.hidden": ((32,), (64,), (64,)),
        "cnn.epochs": (3,),
        "cnn.learning_rate": 5e-3,
    },
    "cpu": {},
    "paper": {
        "seeds": 5,
        "validation": 5000,
        "examples": 10_000,
        "cnn.channels": ((32,), (32, 64, 128), (32, 64, 128, 256)),
        "cnn.hidden": ((256,), (256,), (256,)),
        "cnn.epochs": (100,),
        "cnn.learning_rate": 1e-3,
        "cnn.one_cycle": False,
        "cnn.flip": False,
        "pgd.steps": 40,
        "pgd_wide.steps": 40,
        "auto.steps": 100,
        "auto.targets": 9,
    },
}


def get_config(preset: str = "quick") -> ConfigDict:
    return preset_config(DEFAULTS, PRESETS, preset)
