"""The step sizes and stopping rules of each attack."""

import math

from lipjax.attacks.ascent import Step

# A success must be this clear, in units of the logits, to hold however the model is batched.
_CLEAR = 1e-4

# (share of the steps taken, share of the margin that a run must have closed to go on).
_GIVE_UP = ((0.05, 0.3), (0.1, 0.5), (0.22, 0.7), (0.41, 0.85))


def constant(steps: int, size: float) -> list[Step]:
    """Return PGD's schedule. The last row only scores the last point."""
    return [Step(size, enough=_CLEAR)] * (steps + 1)


def adaptive(steps: int, *, patient: bool) -> list[Step]:
    """Return APGD's schedule, which gives up hopeless runs early unless it is `patient`."""
    schedule = constant(steps, 2.0)
    last = 0
    for due in checkpoints(steps):
        schedule[due], last = schedule[due]._replace(window=float(due - last)), due
    for share, closed in () if patient else _GIVE_UP:
        if (due := math.ceil(share * max(steps, 100))) < steps:
            schedule[due] = schedule[due]._replace(hopeless=closed)
    return schedule


def checkpoints(steps: int) -> list[int]:
    """Return the steps at which APGD reviews its step size.

    >>> checkpoints(100)
    [22, 41, 57, 70, 80, 87, 93, 99]
    """
    percents, gap = [22], 22
    while percents[-1] + (gap := max(gap - 3, 6)) <= 100:
        percents.append(percents[-1] + gap)
    return sorted({math.ceil(percent * steps / 100) for percent in percents})
