"""A config's data, cut so that nothing is chosen on the images that are scored."""

import functools
from typing import NamedTuple

from ml_collections import ConfigDict

import lipjax
from lipjax.checks import check_count
from lipjax.datasets import Split
from lipjax.errors import InputError


class Data(NamedTuple):
    """`validation` is the end of the training set. `scored` is the test set, unless tuning."""

    train: Split
    validation: Split
    scored: Split
    classes: int


def load(config: ConfigDict, *, hold_out: bool = True) -> Data:
    """Return the data that the keys `dataset`, `train_examples`, `validation`, `score_on` name.

    Without `hold_out`, for a run that chooses nothing, the validation data is trained on too.
    """
    keys = config.dataset, config.train_examples, config.validation, config.score_on
    return _load(*keys, hold_out)


def check(config: ConfigDict) -> None:
    """Refuse bad values of those keys, without reading any data."""
    if config.dataset not in lipjax.datasets.NAMES:
        raise InputError(f"dataset must be one of {lipjax.datasets.NAMES}; got {config.dataset!r}.")
    if config.score_on not in ("test", "validation"):
        raise InputError(f"score_on must be test or validation; got {config.score_on!r}.")
    check_count("train_examples", config.train_examples, least=0)
    check_count("validation", config.validation)


@functools.lru_cache(maxsize=1)
def _load(name: str, train_examples: int, validation: int, score_on: str, hold_out: bool) -> Data:
    data = lipjax.datasets.load(name)
    train, held_out = data.train.hold_out(validation)
    train = train if hold_out else data.train
    scored = data.test if score_on == "test" else held_out
    return Data(train[: train_examples or None], held_out, scored, len(data.class_names))
