"""Why an audit says little, in sentences that name a remedy."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from lipjax.auditing.wording import (
    at_least,
    number,
    percent,
    percent_at_least,
    percent_at_most,
    radius_name,
)

if TYPE_CHECKING:
    from lipjax.auditing.results import Audit


def diagnose(result: Audit) -> list[str]:
    """Return a note for each thing that keeps the result from being useful."""
    notes = (_near_chance(result), _unproved(result), _vacuous(result))
    return [note for note in notes if note]


def _near_chance(result: Audit) -> str | None:
    # What the model would score if its answers had nothing to do with the inputs.
    truths, answers = (
        np.bincount(classes, minlength=result.classes) / len(classes)
        for classes in (result.labels, result.predictions)
    )
    chance = float(truths @ answers)
    if chance == 1 or result.clean_accuracy > chance + 0.2 * (1 - chance):
        return None
    return (
        f"Clean accuracy is {percent(result.clean_accuracy)}, near chance or below it "
        f"({percent(chance)} for these answers). The preprocessing (scale, mean and std, channel "
        "order) or the class order is probably wrong."
    )


def _unproved(result: Audit) -> str | None:
    if result.obstacle is None:
        return None
    return (
        f"No proof is possible, so nothing is certified; the attacks still ran. {result.obstacle}"
    )


def _vacuous(result: Audit) -> str | None:
    vacuous = [
        tally
        for tally in result.tallies
        if tally.undecided > max(9 * tally.certified, 0.05 * len(result.labels)) and tally.eps > 0
    ]
    if result.bound is None or not vacuous:
        return None
    tally = min(vacuous, key=lambda tally: tally.eps)
    sentences = [
        f"The bound is vacuous at radius {radius_name(tally.eps)}: it certifies "
        f"{percent_at_least(tally.certified_accuracy)} of the examples, though "
        f"{percent_at_most(tally.unbroken_accuracy)} withstood the attacks."
    ]
    typical = float(np.median(result.radius[result.distance > tally.eps]))
    if typical > 0:
        sentences.append(
            f"To certify half of those it must fall {number(tally.eps / typical)}-fold."
        )
    worst = sorted(result.layers, key=lambda layer: -layer.log10_factor)[:3]
    if blamed := [
        f"{layer.name or layer.operation} (×{number(layer.factor)})"
        for layer in worst
        if layer.factor > 1.01
    ]:
        sentences.append(f"Most to blame: {', '.join(blamed)}.")
    if result.bound.value > 1.2 * result.witnessed_constant:
        sentences.append(
            f"The true constant may be as low as {at_least(result.witnessed_constant)}, so the "
            'tight method (--tight, or method="tight") may prove more.'
        )
    sentences.append(
        "For a real gain, train with lipjax.penalty or with layers of bounded norm, or audit a "
        "smaller radius."
    )
    if result.norm == math.inf:
        sentences.append("Lipschitz bounds are usually much looser in ℓ∞ than in ℓ2.")
    return " ".join(sentences)
