"""Upper confidence bounds on a population's risk, from a held-out sample.

The sample must be independent of the model: used neither to train nor to choose it. If the best of
M models is picked on the same sample, pass `models=M`, which divides δ = 1 − confidence by M.
"""

import math
import numbers
from typing import Any

import numpy as np
from scipy import special

from lipjax.checks import check_count
from lipjax.errors import InputError


def _delta(confidence: float, models: int) -> float:
    if not isinstance(confidence, numbers.Real) or not 0 < float(confidence) < 1:
        raise InputError(
            f"confidence must be a fraction in (0, 1), such as 0.95; got {confidence!r}."
        )
    return (1 - float(confidence)) / check_count("models", models)


def clopper_pearson(errors: int, count: int, confidence: float = 0.95, models: int = 1) -> float:
    """Return the exact one-sided bound on an error rate: the r with P(Bin(count, r) ≤ errors) = δ.

    >>> round(clopper_pearson(100, 10_000), 6)
    0.011797
    """
    delta, count = _delta(confidence, models), check_count("count", count)
    if check_count("errors", errors, least=0) > count:
        raise InputError(f"There cannot be {errors} errors among {count} examples.")
    return 1.0 if errors == count else float(special.betainccinv(errors + 1, count - errors, delta))


def mcdiarmid(
    mean_loss: float, count: int, confidence: float = 0.95, models: int = 1, ceiling: float = 1.0
) -> float:
    """Return mean_loss + B·√(ln(2/δ) / 2n), at most B, for a loss in [0, B] (Proposition 2).

    >>> round(mcdiarmid(0.0, 10_000), 6)
    0.013581
    """
    spread = math.log(2 / _delta(confidence, models)) / (2 * check_count("count", count))
    return min(mean_loss + ceiling * math.sqrt(spread), ceiling)


def dkw(error_rates: Any, count: int, confidence: float = 0.95, models: int = 1) -> np.ndarray:
    """Return error_rates + √(ln(1/δ) / 2n), which holds at every radius at once.

    This is the one-sided Dvoretzky–Kiefer–Wolfowitz inequality, with Massart's constant.

    >>> dkw([0.0, 1.0], 10_000).round(6).tolist()
    [0.012239, 1.0]
    """
    delta = min(_delta(confidence, models), 0.5)  # Massart's proof needs δ ≤ ½.
    spread = math.log(1 / delta) / (2 * check_count("count", count))
    return np.minimum(np.asarray(error_rates, float) + math.sqrt(spread), 1.0)
