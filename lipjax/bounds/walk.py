"""One pass over the steps, which composes their constants. Proofs and penalties share it.

Each step gets a `Link` to its nearest dominator, the last step through which every path from the
input passes, with the guarantee

    ‖Δstep‖ ≤ exp(factor) · ‖Δparent on `support`‖,

where only the needed elements of the step count.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from lipjax.bounds import logs
from lipjax.bounds.logs import Log
from lipjax.bounds.steps import Linear, Mask, Move, Step, Sum, needs
from lipjax.norms import dual


class Whitened(NamedTuple):
    """A dense step, with all that leads to it from `start` moved into its kernel.

    For each vector v, |Δ(v · step)| ≤ exp(scale) · ‖kernel · v‖₂ · ‖Δstart‖₂. `gain` is the log of
    the constant from `start`, and `gross` is as in `rounding`.
    """

    start: Step
    kernel: np.ndarray
    scale: float
    gross: float
    gain: float


class Norms(Protocol):
    """Supplies the norms of linear steps: proved ones, or differentiable estimates."""

    p: float

    def linear(self, step: Linear, needed: Mask) -> Log: ...

    def stretches(self, steps: Sequence[Step], needed: Mapping[Step, Mask]) -> dict[Step, Whitened]:
        """Return a `Whitened` for each dense step that is bounded jointly with earlier ones."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Link:
    """`total` is the step's constant from the input."""

    parent: "Link | None"
    factor: Log
    support: Mask | None
    total: Log
    depth: int
    whitened: Whitened | None = None


def walk(steps: Sequence[Step], wanted: Mask, norms: Norms) -> dict[Step, Link]:
    """Return the link of each step on which the `wanted` elements of the last one depend."""
    needed = needs(steps, wanted)
    stretches = norms.stretches(steps, needed)
    root = Link(None, 0.0, None, 0.0, 0)
    links = {steps[0]: root}
    for step in (step for step in steps[1:] if step in needed):
        mask, whitened = needed[step], stretches.get(step)
        if isinstance(step, Move | Sum):
            parent, factor, support = _join(step, mask, links, norms.p) or (root, logs.ZERO, None)
        else:
            (support,) = step.reads(mask)
            if not support.any():  # A window that lies wholly in the padding.
                parent, factor = root, logs.ZERO
            elif whitened:
                # Nothing else reads the steps since `start`, so only their product is ever used.
                parent = links[step.operands[0]]
                factor = whitened.gain - (parent.total - links[whitened.start].total)
            else:
                parent = links[step.operands[0]]
                is_linear = isinstance(step, Linear)
                factor = norms.linear(step, mask) if is_linear else step.gain(mask, norms.p)  # type: ignore[arg-type]
        if support is None or not support.any():
            support = np.zeros(steps[0].size, bool)
        links[step] = Link(
            parent, factor, support, parent.total + factor, parent.depth + 1, whitened
        )
    return links


def _join(
    step: Move | Sum, needed: Mask, links: Mapping[Step, Link], p: float
) -> tuple[Link, Log, Mask] | None:
    """Link a step that may have several operands. Return None if it reads none of them."""
    counts = step.copies(needed) if isinstance(step, Move) else [needed, needed]
    branches = [
        (links[operand], np.log(float(count.max())) / p, count > 0)
        for operand, count in zip(step.operands, counts, strict=True)
        if count.any()
    ]
    if len(branches) <= 1:
        return branches[0] if branches else None
    parent = functools.reduce(_common_ancestor, (link for link, _, _ in branches))
    gains, supports = [], []
    for link, gain, support in branches:
        while link is not parent:
            link, gain, support = link.parent, gain + link.factor, link.support  # type: ignore[assignment]
        gains.append(gain)
        supports.append(support)
    reads = np.stack(supports)
    readers = reads.sum(axis=0)
    if isinstance(step, Sum):  # Hölder's inequality if the branches read disjoint elements.
        factor = logs.log_norm(gains, dual(p) if readers.max() <= 1 else 1)
    else:  # ‖Δ‖ᵖ ≤ Σ_i |Δparent_i|ᵖ · (the sum of gainᵖ over the branches that read i).
        teams = [[g for g, read in zip(gains, team, strict=True) if read] for team in _teams(reads)]
        factor = logs.log_norm([logs.log_norm(team, p) for team in teams], np.inf)
    return parent, factor, readers > 0


def _teams(reads: np.ndarray) -> np.ndarray:
    """Return each distinct set of branches that read one element, as rows of booleans."""
    if reads.all(axis=0).any():
        return np.ones((1, len(reads)), bool)
    if reads.sum(axis=0).max() <= 1:
        return np.eye(len(reads), dtype=bool)
    packed = np.ascontiguousarray(np.packbits(reads, axis=0).T)
    _, first = np.unique(packed.view(f"V{packed.shape[1]}"), return_index=True)
    return reads[:, first].T


def _common_ancestor(a: Any, b: Any) -> Link:
    while a is not b:
        a, b = (a.parent, b) if a.depth > b.depth else (a, b.parent)
    return a
