"""Certify first, attack what is left, and check the two against each other."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from lipjax import attacks, checks
from lipjax.auditing.breaking import Breaker
from lipjax.auditing.results import Audit, Tally
from lipjax.certificates import certify
from lipjax.checks import Clip
from lipjax.errors import InputError, SoundnessError, UnsupportedOperationError
from lipjax.estimates import lower_bound
from lipjax.execution import Model, as_logits
from lipjax.execution.graph import Remembered

MAX_RADII = 100
_WITNESS_STEPS = 10


def audit(
    f: Model,
    x: Any,
    y: Any,
    eps: float | Sequence[float],
    norm: float = 2,
    *,
    clip: Clip = (0, 1),
    method: str = "pairwise",
    attack: str = "auto",
    steps: int | None = None,
    confidence: float = 0.95,
    key: Array | None = None,
    progress: bool = False,
) -> Audit:
    """Give each example one verdict: certified, broken or undecided.

    If no bound can be proved, nothing is certified, the attacks still run, and the result's
    `obstacle` names the operation.

    Args:
      f: the classifier.
      x: a batch of inputs, held out from training.
      y: their integer labels.
      eps: a radius in the units of `x`, or a list of them, which share the work.
      norm: 1, 2 or `math.inf`.
      clip: the valid range of the inputs, or None.
      method: that of `certify`; "tight" spends seconds to certify more.
      attack: "auto", or the weaker "pgd" or "fgsm".
      steps: in each run of the attack.
      confidence: of the risk bound.
      key: the source of the searches' random points.
      progress: report progress on stderr.

    Raises:
      SoundnessError: if a witness contradicts a proof, which is a fault in lipjax.

    >>> x, y = np.array([[0.6, 0.4], [0.9, 0.1]], "float32"), np.array([0, 0])
    >>> result = audit(lambda x: x, x, y, eps=[0.1, 0.2])
    >>> result.certified.tolist(), result.broken.tolist()
    ([[True, True], [False, True]], [[False, False], [True, False]])
    """
    x = checks.check_inputs(x, clip)
    x = x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False)
    radii, norm = _check_radii(eps), checks.check_norm(norm, searchable=True)
    if not 0 < confidence < 1:
        raise InputError(f"confidence must lie between 0 and 1, such as 0.95; got {confidence!r}.")
    f = Remembered(f)
    breaker = Breaker(f, x, norm)
    y = checks.check_labels(y, len(x), breaker.classes)

    def attacker(x: np.ndarray, y: np.ndarray, eps: float) -> attacks.Attack:
        return attacks.attack(f, x, y, eps, norm, attack, steps=steps, clip=clip, key=key)

    attacker(x[:1], y[:1], 0)  # Refuses wrong options now, even if all is certified later.
    breaker.start(y)
    if progress:
        print(f"Proving a bound, and certifying {len(x):,} examples.", file=sys.stderr)
    try:
        certificate, obstacle = certify(f, x, y, norm=norm, method=method), None
    except UnsupportedOperationError as error:
        certificate, obstacle = None, error
    radius = np.zeros(len(x)) if certificate is None else np.asarray(certificate.radius, float)
    breaker.run(attacker, radii, radius, progress)

    def tally(eps: float) -> Tally:
        certified, broken = int(np.sum(radius > eps)), int(np.sum(breaker.distance <= eps))
        return Tally(
            eps=eps,
            certified=certified,
            undecided=len(x) - certified - broken,
            broken=broken,
            certified_accuracy=certified / len(x),
            unbroken_accuracy=(len(x) - broken) / len(x),
            risk_bound=1.0 if certificate is None else certificate.risk_bound(eps, confidence),
        )

    result = Audit(
        eps=tuple(radii) if np.ndim(eps) else radii[0],
        norm=norm,
        confidence=confidence,
        classes=breaker.classes,
        labels=y,
        predictions=breaker.predictions,
        radius=radius,
        distance=breaker.distance,
        inputs=breaker.inputs,
        adversarial_predictions=breaker.answers,
        bound=None if certificate is None else certificate.bound,
        obstacle=obstacle,
        witness=lower_bound(as_logits(f), x, norm, steps=_WITNESS_STEPS, key=key),
        tallies=tuple(map(tally, radii)),
    )
    _cross_check(result)
    return result


def _check_radii(eps: Any) -> list[float]:
    radii = [checks.check_radius(radius) for radius in (eps if np.ndim(eps) else [eps])]
    if not 1 <= len(radii) <= MAX_RADII:
        raise InputError(f"eps must hold from 1 to {MAX_RADII} radii, but holds {len(radii)}.")
    return radii


def _cross_check(result: Audit) -> None:
    """Both sides already carry their rounding allowance, so any overlap is a fault."""
    plea = "This is a fault in lipjax: please report it, and trust no certificate of this model."
    proved = math.inf if result.proved_constant is None else result.proved_constant
    if result.witnessed_constant > proved:
        raise SoundnessError(
            f"The witnessed constant {result.witnessed_constant} exceeds the proved one, "
            f"{proved}. {plea}"
        )
    if (contradicted := np.flatnonzero(result.distance < result.radius)).size:
        i = contradicted[0]
        raise SoundnessError(
            f"Example {i} is certified to radius {result.radius[i]} but is misclassified at "
            f"distance {result.distance[i]}. {plea}"
        )
