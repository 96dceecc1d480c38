"""Sizes that govern rounding errors: of a proof's own products, and of a model's outputs."""

import math
from collections.abc import Mapping

import numpy as np

from lipjax.bounds import logs
from lipjax.bounds.logs import ROUNDOFF
from lipjax.bounds.matrices import spectral_norm
from lipjax.bounds.program import BATCH, Program
from lipjax.bounds.steps import Linear, Move, Pool, Scale, Step
from lipjax.bounds.walk import Link


def gross(step: Step) -> float:
    """Bound the log of any p-norm of a linear step, with the signs of all its factors dropped."""
    if isinstance(step, Linear):
        if step.parts:
            return sum(map(gross, step.parts))
        size = np.abs(step.kernel, dtype=float)
        return float(logs.log(max(size.sum((1, axis)).max() for axis in (2, 3))))
    if isinstance(step, Scale):
        return float(logs.log(step.factor.magnitude))
    everything = np.ones(step.size, bool)
    if isinstance(step, Pool):
        return max(float(step.gain(everything, p)) for p in (1, math.inf))
    assert isinstance(step, Move)
    return math.log(max(1, *(count.max() for count in step.copies(everything))))


def relative_error(step: Step) -> float:
    """Bound the float64 error of applying `step` or its transpose, relative to `gross`."""
    if isinstance(step, Linear):
        own = step.kernel.shape[1] * sum(step.kernel.shape[2:])
        return sum(map(relative_error, step.parts)) or ROUNDOFF * (own + 8)
    is_sum = isinstance(step, Move | Pool)
    return ROUNDOFF * (8 + is_sum * max(step.size, *(s.size for s in step.operands), 0))


def folding_error(step: Linear) -> float:
    """Bound the log of the norm by which a product of kernels differs from the exact one."""
    if sum(isinstance(part, Linear) for part in step.parts) < 2:
        return logs.ZERO  # Scaling errs relative to each entry, which every margin covers.
    return math.log(relative_error(step)) + gross(step)


def matrix_norm(matrix: np.ndarray, p: float) -> float:
    """Bound the log of a matrix's operator norm."""
    at_one, at_infinity = (logs.log(np.abs(matrix).sum(axis).max()) for axis in (0, 1))
    return logs.interpolate(at_one, at_infinity, p, logs.log(spectral_norm(matrix[None])))


def output_scale(program: Program, links: Mapping[Step, Link], p: float) -> tuple[float, float]:
    """Return (log B, e): float64 outputs at x err by at most e · (L·‖x‖ + B), to first order.

    L is the constant of the last link. B is what the model's constants would add to its output if
    none cancelled. An error made at a step reaches the output as a move of the input would.
    """
    added, error = {program.steps[0]: logs.ZERO}, ROUNDOFF
    for step in (step for step in program.steps[1:] if step in links):
        link, earlier = links[step], [s for s in step.operands if s in links]
        own = float(logs.log(step.offset))
        if isinstance(step, Linear):
            own = _offset(step)
            # A step that cancels, like a product of kernels that is nearly zero, errs as if not.
            lost = gross(step) - link.factor if link.factor > logs.ZERO / 2 else 0.0
            error += relative_error(step) * math.exp(min(max(lost, 0.0), 700))
        else:
            error += relative_error(step) + ROUNDOFF * step.size
        inherited = logs.log_norm([added[s] for s in earlier])
        # How the step amplifies a change in its operands. A join weighs them by their constants.
        carried = logs.log_norm([links[s].total for s in earlier])
        gain = link.total - carried if earlier else 0.0
        own += math.log(step.size / BATCH) / p
        added[step] = float(logs.log_norm([inherited + gain, own]))
    return added[program.steps[-1]], error


def _offset(step: Linear) -> float:
    """Bound the log of the largest constant that the parts of `step` add to one element."""
    offset = logs.ZERO
    for part in step.parts:
        carried = offset + gross(part) if offset > logs.ZERO / 2 else offset
        offset = float(logs.log_norm([carried, logs.log(part.offset)]))
    return offset
