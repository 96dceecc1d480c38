"""From a model to its steps, with the check that it treats each example alone."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lipjax.bounds import logs
from lipjax.bounds.folding import fold
from lipjax.bounds.rules import translate
from lipjax.bounds.steps import (
    Activation,
    Grouped,
    Linear,
    Mask,
    Move,
    Pool,
    Step,
    Sum,
    in_order,
    needs,
)
from lipjax.bounds.terms import Constant, Term, simplify
from lipjax.errors import InputError, UnsupportedOperationError
from lipjax.execution.graph import Graph, Model, trace

BATCH = 2
"""The smallest batch in which examples can be seen to mix."""

_NARROW = 2**13  # Up to this many elements in an array, checking a larger batch costs little.
_REMEDY = "Each example must be treated alone: use batch norm's running statistics."
_CHANGES = f"The model changes with the size of the batch. {_REMEDY}"


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A model's steps on `BATCH` examples, from the input to the output, and their source."""

    steps: tuple[Step, ...]
    graph: Graph

    @property
    def outputs(self) -> int:
        """The size of one example's output."""
        return self.steps[-1].size // BATCH

    @property
    def is_affine(self) -> bool:
        return not any(
            isinstance(step, Activation | Grouped) or (isinstance(step, Pool) and not step.sums)
            for step in self.steps
        )

    @property
    def everything(self) -> Mask:
        return np.ones(self.steps[-1].size, bool)


def trace_model(f: Model, x: Any, batch: int = BATCH) -> Graph:
    """Trace `f` on `batch` examples like those of `x`."""
    x = x if hasattr(x, "dtype") else np.asarray(x)
    if len(x.shape) < 2 or 0 in x.shape[1:] or not jnp.issubdtype(x.dtype, jnp.floating):
        raise InputError(
            f"x must be a batch of floats, of shape (examples, ...), but is {x.dtype} of shape "
            f"{x.shape}. Pass x[None] for one example, and convert integer images to floats."
        )
    return trace(f, (batch, *x.shape[1:]), x.dtype)


def read_graph(graph: Graph, *, products: bool = True, larger: Graph | None = None) -> Program:
    """Translate a model's graph into steps, or raise if it cannot be bounded.

    Args:
      graph: the model on `BATCH` examples.
      products: whether to multiply neighbouring linear steps out.
      larger: the model on more examples, to check that it does the same to each.
    """
    terms, last = _translated(graph)
    if larger is not None:
        other_terms, other_last = _translated(larger)
        _check_same(terms, other_terms)
        if larger.output.shape[1:] != graph.output.shape[1:] or (
            _growth(other_last) > _growth(last) + 1e-9
        ):
            raise UnsupportedOperationError(other_last.operation, other_last.layer, _CHANGES)
    return Program(tuple(in_order(fold(last, products=products))), graph)


def read_model(f: Model, x: Any, *, products: bool = True) -> Program:
    """Translate `f`, with every check that a proof needs."""
    graph = trace_model(f, x)
    if any(isinstance(array, jax.core.Tracer) for array in graph.constants.values()):
        raise InputError(
            "A proof needs the values of the weights, so it cannot run under jit, grad or vmap. "
            "Use lipjax.penalty there."
        )
    is_narrow = max(math.prod(value.shape) for value in graph.varying) <= _NARROW
    return read_graph(graph, products=products, larger=trace_model(f, x, 17 if is_narrow else 3))


def _translated(graph: Graph) -> tuple[list[Term], Step]:
    terms, output = simplify(graph)
    batch = graph.input.shape[0]
    if output.shape[:1] != (batch,) or 0 in output.shape:
        op, layer = (output.op, output.layer) if isinstance(output, Term) else ("constant", "")
        raise UnsupportedOperationError(
            op,
            layer,
            f"For a batch of {batch} examples the model returns shape {output.shape}. It must "
            "return one row for each, and not mix the examples of a batch.",
        )
    last = translate(terms, output)
    _check_separate(in_order(last), batch)
    return terms, last


def _check_separate(steps: Sequence[Step], batch: int) -> None:
    """Refuse a model in which the first or the last example's output reads another's input."""

    def example(step: Step, i: int) -> Mask:
        return np.repeat(np.arange(batch) == i, step.size // batch)

    ends = {i: needs(steps, example(steps[-1], i)) for i in (0, batch - 1)}
    if not any(
        np.any(need.get(steps[0], False) & ~example(steps[0], i)) for i, need in ends.items()
    ):
        return

    def is_shared(step: Step) -> bool:
        return bool(np.any(ends[0].get(step, False) & ends[batch - 1].get(step, False)))

    # Blame the first step that hands shared elements out to single examples.
    suspects = [s for s in steps if any(map(is_shared, s.operands)) and not is_shared(s)]
    moves = [step for step in steps if isinstance(step, Move)]
    culprit = (suspects or moves or [steps[-1]])[0]
    reason = f"It mixes the examples of a batch. {_REMEDY}"
    raise UnsupportedOperationError(culprit.operation, culprit.layer, reason)


def _check_same(terms: Sequence[Term], others: Sequence[Term]) -> None:
    """Refuse a model whose arithmetic differs for a larger batch, as x / len(x) does."""

    def summary(term: Term) -> tuple[Any, ...]:
        values = term.node.inputs if term.node else ()
        return term.op, *(
            str(arg.extremes)  # As text, NaN equals itself.
            for arg, value in zip(term.args, values, strict=False)
            if isinstance(arg, Constant) and jnp.issubdtype(value.dtype, jnp.floating)
        )

    seen = set(map(summary, terms))
    for term in others:
        if summary(term) not in seen:
            raise term.refusal(_CHANGES)


def _growth(last: Step) -> float:
    """Return the log of a crude ℓ∞ constant, with ones for all kernels.

    It shows a sum or a loop that gets longer with the batch, though its arithmetic is the same.
    """
    totals: dict[Step, float] = {}
    for step in in_order(last):
        earlier = [totals[operand] for operand in step.operands]
        if isinstance(step, Sum):
            totals[step] = logs.log_norm(earlier)
        elif isinstance(step, Linear):
            totals[step] = earlier[0] + logs.log(math.prod(step.kernel.shape[1:3]))
        elif isinstance(step, Move) or not earlier:
            totals[step] = max(earlier, default=0.0)
        else:
            totals[step] = earlier[0] + step.gain(np.ones(step.size, bool), math.inf)
    return totals[last]
