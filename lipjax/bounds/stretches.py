"""Finding the stretches of dense layers and monotone activations that LipSDP's bound covers."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lipjax.bounds import logs
from lipjax.bounds.steps import MOST_GROUPS, Activation, Linear, Mask, Move, Scale, Step

_WIDEST = 4096


class Member(NamedTuple):
    """A dense step, and the log of the largest slope between it and the one before."""

    step: Linear
    slope: float


def dense_stretches(steps: Sequence[Step], needed: Mapping[Step, Mask]) -> list[list[Member]]:
    """Return each longest run of two or more dense steps whose insides nothing else reads."""
    readers = collections.Counter(operand for step in needed for operand in step.operands)
    runs: dict[Step, list[Member]] = {}
    for step in steps:
        if step in needed and _is_dense(step):
            assert isinstance(step, Linear)
            earlier, slope = _feeder(step, needed, readers) or (None, 0.0)
            runs[step] = [*(runs.pop(earlier) if earlier else []), Member(step, slope)]
    return [run for run in runs.values() if len(run) > 1]


def _is_dense(step: Step) -> bool:
    return isinstance(step, Linear) and not step.windows and len(step.kernel) <= MOST_GROUPS


def _feeder(
    step: Linear, needed: Mapping[Step, Mask], readers: Mapping[Step, int]
) -> tuple[Step, float] | None:
    """Return the dense step whose channels reach those of `step` one to one, and their slope."""
    elements, slope = step.inputs[:, :, step.selection(needed[step])[0]], 0.0
    (earlier,) = step.operands
    while readers[earlier] == 1 and earlier in needed and elements.shape[-1] <= _WIDEST:
        if isinstance(earlier, Linear):
            groups, channels = earlier.selection(needed[earlier])
            lined_up = np.array_equal(earlier.outputs[:, :, groups][..., channels], elements)
            return (earlier, slope) if lined_up and _is_dense(earlier) else None
        if isinstance(earlier, Activation) and earlier.monotone:
            slope += float(logs.log(earlier.steepest))
        elif isinstance(earlier, Scale) and earlier.factor.scalar is not None:
            slope += float(logs.log(abs(earlier.factor.scalar)))  # A common sign changes no norm.
        elif isinstance(earlier, Move) and len(earlier.operands) == 1:
            elements = earlier.index[elements]
            if elements.min() < 0:
                return None
        else:
            return None
        (earlier,) = earlier.operands
    return None
