"""Choosing a bag's weights."""

import itertools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from lipjax.checks import check_inputs, check_labels
from lipjax.errors import InputError
from lipjax.execution import Model
from lipjax.models import Bag, Bagging, bind
from lipjax.models.ensembles import SETTINGS
from lipjax.models.networks import output_shape
from lipjax.training.members import gather, outputs
from lipjax.training.theorems import bagging_bound, check_numbers

_LINE_SEARCHES = 300


def bag(
    members: Sequence[Model],
    constants: Any = None,
    weights: Any = "inverse",
    *,
    target: float | None = None,
    x: Any = None,
    y: Any = None,
) -> Bag:
    """Return the weighted average of the members' outputs, as a model with `.weights`.

    Args:
      members: trained models of any architecture, whose outputs have one shape.
      constants: their Lipschitz constants, estimated or proved. Equal or given weights need none.
      weights: `"inverse"` (in proportion to 1/L_i), `"equal"`, `"reversed"` (the inverse weights,
        with the largest going to the largest constant), or numbers, which are scaled to sum to 1.
      target: instead, search for the most accurate weights with `Σ w_i L_i ≤ target`.
      x: inputs on which that accuracy is measured; use validation data.
      y: their labels.

    >>> bag([lambda x: x, lambda x: 3 * x], constants=[1, 3]).weights.tolist()
    [0.75, 0.25]
    """
    modules, variables, shape = gather(members)
    if target is None and x is None and y is None:
        chosen = _named_weights(weights, constants, len(members)).astype(np.float32)
    elif target is None or x is None or y is None or not _is_default(weights):
        raise InputError("To search for weights, pass target, x and y together, and no weights.")
    else:
        x = check_inputs(x)
        limits = check_numbers("constants", constants, len(members))
        chosen, shape = target_weights(outputs(members, x), y, limits, target), x.shape[1:]
    variables.setdefault(SETTINGS, {})["weights"] = chosen
    model = bind(Bagging(modules), variables, shape)
    if shape is not None:
        output_shape(model, shape)  # Members that do not fit each other fail here, not later.
    return cast(Bag, model)


def target_weights(logits: Sequence[Any], y: Any, constants: Any, target: float) -> np.ndarray:
    """Return the most accurate weights found whose Theorem 2 bound is at most `target`.

    This is Lemma 1's use: moving weight to members with small constants lowers the bound. The
    allowed weights form a polytope, which is searched line by line, each line exactly. With two
    members one line covers it; with more, the result is the best on 300 lines.

    Args:
      logits: for each member, its logits (examples, classes).
      y: the examples' labels.
      constants: the members' constants.
      target: the limit on `Σ w_i L_i`.
    """
    limits = check_numbers("constants", constants, len(logits))
    if not target >= limits.min():
        raise InputError(
            f"No weights meet the target {target}: Theorem 2 is never below the smallest "
            f"constant, {limits.min():g}. Raise the target, or use lipjax.stack."
        )
    leads = _leads(logits, y)
    corners = _corners(limits, target)
    rng = np.random.default_rng(0)

    def accuracy(w: np.ndarray) -> float:
        return float(np.mean((leads @ w).min(axis=0) > 0))

    def somewhere() -> np.ndarray:
        return rng.dirichlet(np.full(len(corners), 1 / len(corners))) @ corners

    best = max([corners.mean(axis=0), *corners], key=accuracy)
    edges = itertools.islice(itertools.combinations(corners, 2), _LINE_SEARCHES // 3)
    for ends in itertools.islice(itertools.chain(edges, itertools.repeat(None)), _LINE_SEARCHES):
        start, end = ends or (best if rng.random() < 0.5 else somewhere(), somewhere())
        found = start + _best_on_line(leads @ start, leads @ end) * (end - start)
        best = max(best, found, key=accuracy)
    rounded = best.clip(0).astype(np.float32)
    while bagging_bound(rounded, limits) > target:
        rounded = np.nextafter(rounded, np.float32(0))
    return rounded


def _is_default(weights: Any) -> bool:
    return isinstance(weights, str) and weights == "inverse"


def _named_weights(weights: Any, constants: Any, count: int) -> np.ndarray:
    if constants is not None:
        check_numbers("constants", constants, count)
    if not isinstance(weights, str):
        shares = check_numbers("weights", weights, count)
    elif weights == "equal":
        shares = np.ones(count)
    elif weights in ("inverse", "reversed"):
        limits = check_numbers("constants", constants, count, positive=True)
        shares = limits.min() / limits
        if weights == "reversed":
            ascending = np.argsort(limits, kind="stable")
            shares[ascending] = shares[ascending[::-1]]
    else:
        raise InputError(
            f"Unknown weights {weights!r}. Use 'inverse', 'equal', 'reversed' or numbers."
        )
    if not shares.any():
        raise InputError("The weights are all zero. Give at least one member a positive weight.")
    return shares / shares.sum()


def _leads(logits: Sequence[Any], y: Any) -> np.ndarray:
    """Return `z_y − z_j`, by rival j, example and member."""
    shapes = {np.shape(z) for z in logits}
    if len(shapes) > 1:
        raise InputError(f"A bag's members must have outputs of one shape, but give {shapes}.")
    z = np.stack(logits, axis=-1).astype(np.float64)
    if z.shape[1] == 1:  # One logit stands for two classes.
        z = np.concatenate([np.zeros_like(z), z], axis=1)
    count, classes, _ = z.shape
    y, rows = check_labels(y, count, classes), np.arange(count)
    rivals = (y + np.arange(1, classes)[:, None]) % classes
    return z[rows, y] - z[rows, rivals]


def _corners(limits: np.ndarray, target: float) -> np.ndarray:
    """Return the vertices of {w ≥ 0, Σ w_i = 1, Σ w_i L_i ≤ target}."""
    alone = np.eye(len(limits))
    within, beyond = np.flatnonzero(limits <= target), np.flatnonzero(limits > target)
    mixed = [
        alone[i] + (target - limits[i]) / (limits[j] - limits[i]) * (alone[j] - alone[i])
        for i in within
        for j in beyond
    ]
    return np.array([*alone[within], *mixed])


def _best_on_line(first: np.ndarray, last: np.ndarray) -> float:
    """Return the t in [0, 1] at which most examples have all leads `(1−t)·first + t·last` > 0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        crossing = first / (first - last)
    # Leads are linear in t, so each example is right on one interval.
    opens = np.where(first > 0, 0, np.where(last > 0, crossing, 1)).max(axis=0)
    closes = np.where(last > 0, 1, np.where(first > 0, crossing, 0)).min(axis=0)
    opens, closes = np.sort(opens[opens < closes]), np.sort(closes[opens < closes])
    cuts = np.unique(np.concatenate([[0, 1], opens, closes]))
    middles = (cuts[1:] + cuts[:-1]) / 2
    return middles[np.argmax(np.searchsorted(opens, middles) - np.searchsorted(closes, middles))]
