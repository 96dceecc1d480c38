"""Table 2 of the OVANet paper: the settings of Table 1, on digits, which must not be mirrored.

python -m experiments.ovanet_cifar --config configs/ovanet_svhn.py:cpu
"""

from ml_collections import ConfigDict

from configs import ovanet_cifar
from experiments.launcher import preset_config

DEFAULTS = ovanet_cifar.DEFAULTS | {"dataset": "svhn", "validation": 1000, "flip": False}

PRESETS: dict[str, dict] = {
    "quick": ovanet_cifar.PRESETS["quick"] | {"training.epochs": 6, "weights": (0.0005,)},
    # As many as the sample behind the docs leaves, so that the full set takes no longer.
    "cpu": {"train_examples": 7000, "training.epochs": 6, "training.batch_size": 64},
    "paper": ovanet_cifar.PRESETS["paper"],
}


def get_config(preset: str = "quick") -> ConfigDict:
    return preset_config(DEFAULTS, PRESETS, preset)
