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
from lipjax.bounds.steps import MOST_GROUPS, Linear, Mask, Move, Step, Sum, needs
from lipjax.norms import dual


class Root(NamedTuple):
    """A dense step's kernel, with all that leads to it from the start of its stretch moved in.

    For each vector v, |Δ(v · step)| ≤ exp(scale) · ‖kernel · v‖₂ · ‖Δstart‖₂. `gross` is as in
    `rounding`.
    """

    kernel: np.ndarray
    scale: float
    gross: float


class Whitened(NamedTuple):
    """The log `gain` of a dense step's constant from `start`, and a root for each proof of one."""

    start: Step
    gain: float
    roots: Sequence[Root]


class Norms(Protocol):
    """Supplies the norms of linear steps: proved ones, or differentiable estimates."""

    p: float

    def linear(self, step: Linear, needed: Mask) -> Log: ...

    def stretches(self, steps: Sequence[Step], needed: Mapping[Step, Mask]) -> dict[Step, Whitened]:
        """Return a `Whitened` for each dense step that is bounded jointly with earlier ones."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Link:
    """`total` is the step's constant from the input.

    If the step ends an ensemble under `vmap`, `members` holds the walk of each of its groups.
    """

    parent: "Link | None"
    factor: Log
    support: Mask | None
    whitened: Whitened | None = None
    members: Mapping[int, Mapping[Step, "Link"]] | None = None
    total: Log = dataclasses.field(init=False)
    depth: int = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        total, depth = (self.parent.total, self.parent.depth) if self.parent else (0.0, 0)
        object.__setattr__(self, "total", total + self.factor)
        object.__setattr__(self, "depth", depth + 1)


def walk(steps: Sequence[Step], wanted: Mask, norms: Norms, split: bool = True) -> dict[Step, Link]:
    """Return the link of each step on which the `wanted` elements of the last one depend.

    With `split`, the members of an ensemble under `vmap` count as if they were unrolled.
    """
    needed = needs(steps, wanted)
    stretches = norms.stretches(steps, needed)
    ensembles = _ensembles(steps) if split else set()
    root = Link(None, 0.0, None)
    constant = Link(root, logs.ZERO, np.zeros(steps[0].size, bool))
    links = {steps[0]: root}
    for place, step in enumerate(steps[1:], 2):
        if step not in needed:
            continue
        if isinstance(step, Move | Sum):
            links[step] = _join(step, needed[step], links, norms.p) or constant
        else:
            links[step] = _follow(step, needed[step], links, norms, stretches.get(step)) or constant
        if step in ensembles:
            links[step] = _split(steps[:place], needed[step], links, norms)
    return links


def _follow(
    step: Step, needed: Mask, links: Mapping[Step, Link], norms: Norms, whitened: Whitened | None
) -> Link | None:
    """Link a step of one operand. Return None if its windows lie wholly in the padding."""
    (support,) = step.reads(needed)
    if not support.any():
        return None
    parent = links[step.operands[0]]
    if whitened:  # Nothing else reads the steps since `start`, so only their product is ever used.
        factor = whitened.gain - (parent.total - links[whitened.start].total)
    else:
        factor = (
            norms.linear(step, needed) if isinstance(step, Linear) else step.gain(needed, norms.p)
        )
    return Link(parent, factor, support, whitened)


def _ensembles(steps: Sequence[Step]) -> set[Step]:
    """Return the dense steps with several groups that lead to no other such step."""
    found: set[Step] = set()
    earlier: set[Step] = set()
    for step in reversed(steps):
        is_dense = isinstance(step, Linear) and not step.windows
        if is_dense and 1 < len(step.kernel) <= MOST_GROUPS and step not in earlier:  # type: ignore[attr-defined]
            found.add(step)
        if step in found or step in earlier:
            earlier.update(step.operands)
    return found


def _split(steps: Sequence[Any], needed: Mask, links: Mapping[Step, Link], norms: Norms) -> Link:
    """Link the last of `steps` straight to the input, by walking each of its groups alone."""
    step, members = steps[-1], {}
    for group in np.flatnonzero(step.selection(needed)[0]).tolist():
        own = np.zeros(step.size, bool)
        own[step.outputs[:, :, group]] = True
        members[group] = walk(steps, own & needed, norms, split=False)
    apart = logs.log_norm([member[step].total for member in members.values()], norms.p)
    total = logs.least(apart, links[step].total)
    return Link(links[steps[0]], total, needs(steps, needed)[steps[0]], members=members)


def _join(step: Move | Sum, needed: Mask, links: Mapping[Step, Link], p: float) -> Link | None:
    """Link a step that may have several operands. Return None if it reads none of them."""
    counts = step.copies(needed) if isinstance(step, Move) else [needed, needed]
    branches = [
        (links[operand], np.log(float(count.max())) / p, count > 0)
        for operand, count in zip(step.operands, counts, strict=True)
        if count.any()
    ]
    if len(branches) <= 1:
        return Link(*branches[0]) if branches else None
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
    return Link(parent, factor, readers > 0)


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
