"""Constants of linear functions of a model's output, such as the differences f_y − f_j.

The functions are pulled back through the linear steps at the end of the model. Wherever they
stand, Hölder's inequality bounds each by its length times the constant of that step. The
least of these bounds is kept.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy.spatial import distance

from lipjax.bounds import logs, rounding
from lipjax.bounds.logs import Log
from lipjax.bounds.program import BATCH, Program
from lipjax.bounds.steps import MOST_GROUPS, Linear, Move, Pool, Scale, Step, Sum
from lipjax.bounds.walk import Link, Norms, walk
from lipjax.bounds.windows import along_axes
from lipjax.norms import dual

_MOST_DENSE = 2  # Dense steps to pull back through: a stack's last layer, and its members'.
_MOST_VISITS = 1024
_DEEPEST = 160
_MOST_ENTRIES = 2**24


@dataclasses.dataclass(frozen=True)
class _Rows:
    """The functions exp(scale) · matrix[y] · step, one for each output y.

    `gross` bounds what their length would be without cancellation, and so their rounding error.
    """

    matrix: Any
    scale: Log = 0.0
    gross: float = 0.0
    dense: int = 0
    depth: int = 0

    def then(self, matrix: Any, step: Step, scale: Log = 0.0) -> "_Rows":
        """Return the functions exp(scale) · `matrix` of the operand of `step`."""
        matrix, size = logs.normalised(matrix)
        is_proof = logs.namespace(matrix, scale) is np
        gross = self.gross + (rounding.gross(step) if is_proof else 0.0)
        dense = self.dense + isinstance(step, Linear)
        return _Rows(matrix, self.scale + scale + size, gross, dense, self.depth + 1)


class Head:
    """Bounds linear functions of the output of `program`, with the norms of `norms`."""

    def __init__(self, program: Program, norms: Norms, examples: int = BATCH) -> None:
        self.program, self.norms, self.examples = program, norms, examples
        self.links = walk(program.steps, program.everything, norms)
        self._visits = 0
        self._log_error = math.log(4 * sum(map(rounding.relative_error, program.steps)))

    def total(self) -> Log:
        """Return the model's constant. A bag under `vmap` gets the weighted sum of its members'."""
        total = self.links[self.program.steps[-1]].total
        is_split = any(link.members for link in self.links.values())
        if not is_split or logs.namespace(total) is not np or self.program.outputs > MOST_GROUPS:
            return total
        return min(total, self._bound(functools.partial(rounding.matrix_norm, p=self.norms.p)))

    def pairwise(self, total: Log) -> Log:
        """Return log K, where K[y, j] bounds the constant of f_y − f_j. `total` is the model's."""
        q = dual(self.norms.p)
        bound = total + math.log(2) / q + np.zeros((self.program.outputs,) * 2)
        if BATCH * self.program.outputs**2 <= _MOST_ENTRIES:
            found = self._bound(functools.partial(_distances, q=q))
            bound = logs.least(bound, found)
        return logs.namespace(bound).where(np.eye(len(bound), dtype=bool), logs.ZERO, bound)

    def _bound(self, measure: Callable[[Any], Log]) -> Log:
        """Bound the functions' constants, given how `measure` turns a matrix into their lengths."""
        count, bounds = self.program.outputs, []
        for example in range(self.examples):
            self._visits = 0
            rows = _Rows(np.eye(count, BATCH * count, example * count))
            bounds.append(self._pull(self.program.steps[-1], rows, measure))
        return logs.log_norm(bounds, math.inf)

    def _pull(self, step: Step, rows: _Rows, measure: Callable[[Any], Log]) -> Log:
        self._visits += 1
        if step not in self.links:  # The output does not depend on it.
            return self._measured(rows, measure, logs.ZERO)
        total = self.links[step].total
        width = len(rows.matrix) * max((operand.size for operand in step.operands), default=0)
        affordable = (
            self._visits < _MOST_VISITS and rows.depth < _DEEPEST and width <= _MOST_ENTRIES
        )
        if rows.dense:  # Past the first dense step, each further one costs more and gains less.
            affordable = affordable and width * len(rows.matrix) <= _MOST_ENTRIES
        parts = self._parts(step, rows, measure) if affordable else None
        if parts is None:
            return self._measured(rows, measure, total)
        deeper = logs.log_norm(parts)
        if isinstance(step, Linear) and not rows.dense:  # ‖W·v‖ ≤ ‖W‖·‖v‖: it can only be less.
            return deeper
        here = self._measured(rows, measure, total)
        return logs.least(here, deeper)

    def _measured(self, rows: _Rows, measure: Any, total: Log) -> Log:
        length = measure(rows.matrix) + rows.scale
        if logs.namespace(length, total) is np:
            error = rows.gross + self._log_error
            length = logs.log_norm([length, error])
        return length + total

    def _parts(self, step: Step, rows: _Rows, measure: Any) -> list[Log] | None:
        """Return bounds whose sum is one for `rows`, from the steps before `step`."""
        matrix = rows.matrix
        if isinstance(step, Linear):
            can_pass = not step.windows and rows.dense < _MOST_DENSE
            return self._through_dense(step, rows, measure) if can_pass else None
        if isinstance(step, Scale):
            factor, scale = logs.normalised(step.factor.values)
            scaled = (matrix.reshape(-1, *step.factor.shape) * factor).reshape(matrix.shape)
            earlier = [rows.then(scaled, step, scale)]
        elif isinstance(step, Sum) and rows.dense < _MOST_DENSE:
            earlier = [
                dataclasses.replace(rows, matrix=sign * matrix, depth=rows.depth + 1)
                for sign in step.signs
            ]
        elif isinstance(step, Move):
            ends = np.cumsum([operand.size for operand in step.operands])
            gathered = _scattered(matrix, step.index, ends[-1])
            pieces = logs.namespace(matrix).split(gathered, ends[:-1], axis=1)
            earlier = [rows.then(piece, step) for piece in pieces]
        elif isinstance(step, Pool) and step.sums and not rows.dense:
            weight, scale = logs.normalised(np.asarray(step.weight))
            transposes = [
                m.T if isinstance(matrix, np.ndarray) else m.T.toarray() for m in step.incidence
            ]
            spread = along_axes(transposes, (matrix * weight).reshape(-1, *step.shape))
            earlier = [rows.then(spread.reshape(len(matrix), -1), step, scale)]
        else:
            return None
        return [self._pull(s, r, measure) for s, r in zip(step.operands, earlier, strict=True)]

    def _through_dense(self, step: Linear, rows: _Rows, measure: Any) -> list[Log]:
        blocks = rows.matrix[:, step.outputs[:, 0]]
        (operand,) = step.operands

        def jointly(blocks: Any, links: Mapping[Step, Link]) -> Log | None:
            """Bound `blocks` by the dense stretch that ends in `step`, if there is one."""
            found = links[step].whitened
            if found is None or found.roots[0].kernel.shape[::2] != blocks.shape[2:]:
                return None
            bounds = []
            for kernel, scale, gross in found.roots:
                pulled = _times(rows, blocks, kernel, step, scale)
                pulled = dataclasses.replace(pulled, gross=rows.gross + gross)
                bounds.append(self._measured(pulled, measure, links[found.start].total))
            return functools.reduce(logs.least, bounds)

        def alone(group: int, links: Mapping[Step, Link]) -> Log:
            own = slice(group, group + 1)
            if (joint := jointly(blocks[:, :, own], links)) is not None:
                return joint
            pulled = _times(rows, blocks[:, :, own], step.kernel[own, 0], step, step.scale)
            return self._measured(pulled, measure, links[operand].total)

        if members := self.links[step].members:
            return [alone(group, links) for group, links in members.items()]
        if (joint := jointly(blocks, self.links)) is not None:
            return [joint]
        pulled = _times(rows, blocks, step.kernel[:, 0], step, step.scale)
        matrix = _scattered(pulled.matrix, step.inputs.ravel(), operand.size)
        return [self._pull(operand, dataclasses.replace(pulled, matrix=matrix), measure)]


def _times(rows: _Rows, blocks: Any, kernel: Any, step: Linear, scale: Log) -> _Rows:
    """Pull (function, repeat, group, out) `blocks` of `rows` through a (group, in, out) kernel."""
    kernel, size = logs.normalised(kernel)
    pulled = blocks.transpose(1, 2, 0, 3) @ kernel.swapaxes(1, 2)
    return rows.then(pulled.transpose(2, 0, 1, 3).reshape(len(blocks), -1), step, scale + size)


def _scattered(matrix: Any, index: np.ndarray, size: int) -> Any:
    """Add column i of `matrix` to column `index[i]` of zeros, and drop it where that is −1."""
    if np.array_equal(index, np.arange(size)):
        return matrix
    xp = logs.namespace(matrix)
    total = xp.zeros((len(matrix), size + 1), matrix.dtype)
    if xp is np:
        np.add.at(total.T, index, matrix.T)
        return total[:, :-1]
    return total.at[:, index].add(matrix)[:, :-1]


def _distances(matrix: Any, q: float) -> Log:
    """Return log ‖matrix[y] − matrix[j]‖_q for all y and j."""
    if not isinstance(matrix, np.ndarray):
        return logs.log_lengths(matrix[:, None] - matrix, q)
    matrix = matrix[:, matrix.any(axis=0)]
    if matrix.size == 0:
        return np.full((len(matrix),) * 2, logs.ZERO)
    if q in (1, 2, math.inf):
        return logs.log(distance.squareform(distance.pdist(matrix, "minkowski", p=q)))
    return np.stack([logs.log_lengths(matrix - row, q) for row in matrix])
