"""Table 1 of the ensembles paper. docs/ensembles.md explains each key.

python -m experiments.mnist_ensembles --config configs/mnist_ensembles.py:cpu
"""

from ml_collections import ConfigDict

from experiments.launcher import preset_config

_TRAINING = {"batch_size": 128, "one_cycle": True, "flip": False, "shift": 0}

DEFAULTS = {
    "seed": 0,
    "seeds": 3,
    "dataset": "mnist",
    "train_examples": 0,  # All that are not held out.
    "validation": 5000,
    "score_on": "test",
    "examples": 500,
    "families": ("fnn", "cnn"),
    "fnn": {
        **_TRAINING,
        "hidden": ((256,), (256, 128, 64), (256, 128, 64, 64)),
        "epochs": (12,),
        "learning_rate": 3e-3,
    },
    "cnn": {
        **_TRAINING,
        "channels": ((8,), (16, 32), (16, 32, 32)),
        "hidden": ((), (64,), (64,)),
        "kernel_size": 5,
        "mean": 0.0,
        "std": 1.0,
        "epochs": (4,),
        "learning_rate": 4e-3,
    },
    "meta": {"hidden": (), "epochs": 20},
    "adversarial": {"members": False, "meta": False, "eps": 0.1, "steps": 7},
    "llc": {"eps": 0.1, "steps": 10},
    "fgsm": {"eps": 0.1},
    "pgd": {"eps": 0.01, "steps": 10, "step_size": 0.0025},
    "pgd_wide": {"eps": 0.1, "steps": 20, "step_size": 0.01},
    "auto": {"eps": 0.1, "steps": 30, "targets": 3},
}

PRESETS = {
    "quick": {
        "seeds": 1,
        "dataset": "mnist-sample",
        "validation": 1000,
        "examples": 100,
        "fnn.hidden": ((64,), (64, 64, 32), (64, 64, 32, 32)),
        "fnn.epochs": (5,),
        "fnn.learning_rate": 8e-3,
        "cnn.channels": ((8,), (8, 16), (8, 16, 16)),
        "cnn.hidden": ((), (32,), (32,)),
        "cnn.epochs": (3,),
        "cnn.learning_rate": 1e-2,
        "cnn.kernel_size": 3,
    },
    "cpu": {},
    "paper": {
        "seeds": 5,
        "examples": 10_000,
        "fnn.hidden": ((512,), (512, 256, 128), (512, 256, 128, 64)),
        "fnn.epochs": (100,),
        "fnn.learning_rate": 1e-3,
        "fnn.one_cycle": False,
        "cnn.channels": ((32,), (32, 64), (32, 64, 128)),
        "cnn.hidden": ((), (128,), (128,)),
        "cnn.epochs": (100,),
        "cnn.learning_rate": 1e-3,
        "cnn.one_cycle": False,
        "pgd.steps": 40,
        "pgd_wide.steps": 40,
        "auto.steps": 100,
        "auto.targets": 9,
    },
}


def get_config(preset: str = "quick") -> ConfigDict:
    return preset_config(DEFAULTS, PRESETS, preset)
