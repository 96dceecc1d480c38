"""Rearrangements of a step's result, kept as index arrays until something computes on them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from lipjax.bounds.primitives import LOGIC, MOVES
from lipjax.bounds.steps import Move, Step, positions
from lipjax.bounds.terms import Constant, Term

# For primitives that take indices, which of their arguments are data.
_INDEXED = {"dynamic_slice": 1, "dynamic_update_slice": 2, "gather": 1}
_OUT_OF_BOUNDS = -2


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """Elements `index` of `source` (all of them, in order, if None), −1 being a constant."""

    source: Step
    index: np.ndarray | None = None
    layer: str = ""
    operation: str = ""
    offset: float = 0.0

    @property
    def elements(self) -> np.ndarray:
        return positions([self.source.size]) if self.index is None else self.index

    @functools.cached_property
    def step(self) -> Step:
        """The step whose result is this view."""
        if self.index is None or np.array_equal(self.index, positions([self.source.size])):
            return self.source
        return _move([self.source], self.index, self.layer, self.operation, self.offset)


def _move(sources: Sequence[Step], index: np.ndarray, layer: str, op: str, offset: float) -> Move:
    return Move(
        operands=tuple(sources),
        size=index.size,
        layer=layer,
        operation=op,
        offset=offset,
        index=index,
    )


def rearrange(
    term: Term, views: Sequence[View], how: Callable[..., np.ndarray], offset: float = 0.0
) -> View:
    """Return the view that `how` makes of the flat index arrays of `views`."""
    sources = list(dict.fromkeys(view.source for view in views))
    starts = dict(zip(sources, np.cumsum([0, *(s.size for s in sources)]).tolist(), strict=False))
    arrays = [np.where(v.elements < 0, -1, v.elements + starts[v.source]) for v in views]
    index = how(*arrays).ravel()
    offset = max(offset, *(view.offset for view in views))
    if len(sources) == 1:
        return View(sources[0], index, term.layer, term.op, offset)
    return View(_move(sources, index, term.layer, term.op, offset))


def is_move(term: Term) -> bool:
    """Say whether `term` only copies elements, to places that do not depend on the input."""
    if term.op in MOVES:
        return True
    controls = [arg for i, arg in enumerate(term.args) if not _is_data(term, i)]
    is_plain = term.op == "scatter" and term.params["update_jaxpr"] is None  # Not `.at[].apply`.
    overwrites = is_plain and term.params["unique_indices"]
    return (term.op in _INDEXED or term.op == "select_n" or overwrites) and all(
        isinstance(arg, Constant) and arg.known for arg in controls
    )


def _is_data(term: Term, i: int) -> bool:
    if term.op in {"select_n", "scatter"}:
        return i != (term.op == "scatter")
    return i < _INDEXED.get(term.op, len(term.args))


def fills(term: Term) -> list[Constant]:
    """Return the constants that the move `term` puts among its elements."""
    args = enumerate(term.args)
    return [arg for i, arg in args if isinstance(arg, Constant) and _is_data(term, i)]


def moved(term: Term, *indices: np.ndarray) -> np.ndarray:
    """Apply the move `term` to one index array for each of its variables."""
    remaining = iter(indices)
    arrays: list[Any] = []
    for i, arg in enumerate(term.args):
        if isinstance(arg, Term):
            arrays.append(next(remaining).reshape(arg.shape).astype(np.int32, copy=False))
        else:
            arrays.append(np.full(arg.shape, -1, np.int32) if _is_data(term, i) else arg.full)
    if term.op == "select_n":
        return np.broadcast_to(LOGIC["select_n"](*arrays), term.shape)
    if term.op in MOVES:
        result = MOVES[term.op](term.params, *arrays)
        return result[term.result] if isinstance(result, list) else result
    assert term.node is not None
    changed = {"fill_value": _OUT_OF_BOUNDS} if term.op == "gather" else {}
    with jax.ensure_compile_time_eval():
        index = np.asarray(term.node.apply(*arrays, **changed)[0])
    if (index == _OUT_OF_BOUNDS).any():
        fill = term.params["fill_value"]
        if fill is None or math.isnan(fill):
            raise term.refusal("An index is out of bounds, so the result holds NaN.")
    return np.maximum(index, -1)


def origin(term: Term) -> tuple[Term, np.ndarray]:
    """Step back over moves of one variable. Return it, and its element at each of `term`'s."""
    index = positions([term.size])
    while is_move(term) and len(term.variables) == 1:
        earlier = moved(term, positions(term.variables[0].shape)).ravel()[index]
        if (earlier < 0).any():
            break
        term, index = term.variables[0], earlier
    return term, index


def runs(shape: Sequence[int], axes: Sequence[int]) -> np.ndarray:
    """Return the elements that a reduction over `axes` combines, one row for each result."""
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    sizes = [math.prod(shape[axis] for axis in group) for group in (kept, axes)]
    return positions(shape).transpose([*kept, *axes]).reshape(sizes)
