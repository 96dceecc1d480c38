"""What an audit found."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
from tabulate import tabulate

from lipjax.auditing import diagnosis, wording

if TYPE_CHECKING:
    from lipjax.bounds import Bound, Layer
    from lipjax.errors import UnsupportedOperationError
    from lipjax.estimates import Witness


@dataclasses.dataclass(frozen=True)
class Tally:
    """The verdicts at one radius. Robust accuracy lies in [certified, unbroken] accuracy.

    `risk_bound` bounds, at the audit's confidence, the share of the whole population that can
    be misclassified within this radius. It needs examples held out from training and selection.
    """

    eps: float
    certified: int
    undecided: int
    broken: int
    certified_accuracy: float
    unbroken_accuracy: float
    risk_bound: float


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """For each example, the distance to the nearest mistake is between `radius` and `distance`.

    `certified`, `broken`, `undecided`, `accuracy` and `risk_bound` have a leading axis for the
    radii if `eps` was a list.

    Attributes:
        labels, predictions: the true class, and the model's answer on the clean input.
        radius: proved. No change shorter than this alters the answer; 0 where misclassified.
        distance: witnessed. The length of `inputs - x`; 0 where misclassified, and infinite
            where no adversarial input is known.
        inputs: the nearest misclassified input that was found, else the clean one.
        adversarial_predictions: the model's answer on `inputs`.
        bound: the proved constant of the logits, or None.
        obstacle: the operation that prevented a proof, or None.
        witness: two inputs that show a lower bound on that constant.
        tallies: the counts at each radius, in the order of `eps`.
    """

    eps: float | tuple[float, ...]
    norm: float
    confidence: float
    classes: int
    labels: np.ndarray
    predictions: np.ndarray
    radius: np.ndarray
    distance: np.ndarray
    inputs: np.ndarray
    adversarial_predictions: np.ndarray
    bound: Bound | None
    obstacle: UnsupportedOperationError | None
    witness: Witness
    tallies: tuple[Tally, ...]

    @property
    def certified(self) -> np.ndarray:
        """Per example: proved to be classified correctly throughout the ball."""
        return self.radius > np.asarray(self.eps)[..., None]

    @property
    def broken(self) -> np.ndarray:
        """Per example: `inputs` is inside the ball and misclassified."""
        return self.distance <= np.asarray(self.eps)[..., None]

    @property
    def undecided(self) -> np.ndarray:
        """Per example: neither proved nor broken."""
        return ~(self.certified | self.broken)

    @property
    def clean_accuracy(self) -> float:
        return float(np.mean(self.predictions == self.labels))

    @property
    def accuracy(self) -> tuple[Any, Any]:
        """The interval that holds the robust accuracy: (certified, unbroken)."""
        return self._each("certified_accuracy"), self._each("unbroken_accuracy")

    @property
    def risk_bound(self) -> Any:
        """See `Tally`."""
        return self._each("risk_bound")

    @property
    def proved_constant(self) -> float | None:
        return None if self.bound is None else float(self.bound.value)

    @property
    def layers(self) -> list[Layer]:
        """The rows of `bound` whose factors multiply to it; a branched block is one row."""
        return [] if self.bound is None else [row for row in self.bound.layers if row.trunk]

    @property
    def witnessed_constant(self) -> float:
        return float(self.witness.value)

    @property
    def notes(self) -> list[str]:
        """What stands in the way of a useful result, and what to do about it."""
        return diagnosis.diagnose(self)

    def _each(self, field: str) -> Any:
        values = [getattr(tally, field) for tally in self.tallies]
        return np.array(values) if isinstance(self.eps, tuple) else values[0]

    def __repr__(self) -> str:
        norm = wording.norm_name(self.norm)
        rows = [
            (
                wording.radius_name(tally.eps),
                *(f"{count:,}" for count in (tally.certified, tally.undecided, tally.broken)),
                f"{wording.percent_at_least(tally.certified_accuracy)} to "
                f"{wording.percent_at_most(tally.unbroken_accuracy)}",
                wording.percent_at_most(tally.risk_bound),
            )
            for tally in self.tallies
        ]
        heads = [f"{norm} radius", "certified", "undecided", "broken", "robust accuracy"]
        heads.append(f"risk bound ({100 * self.confidence:g}%)")
        proved = self.proved_constant
        return "\n".join(
            [
                f"Audit of {len(self.labels):,} examples; clean accuracy "
                f"{wording.percent(self.clean_accuracy)}",
                tabulate(rows, heads, disable_numparse=True, stralign="right"),
                f"{norm} Lipschitz constant of the logits: at least "
                f"{wording.at_least(self.witnessed_constant)} (witnessed), "
                + (
                    "none proved"
                    if proved is None
                    else f"at most {wording.at_most(proved)} (proved)"
                ),
                *self.notes,
            ]
        )
