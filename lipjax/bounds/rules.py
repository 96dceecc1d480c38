"""The table from primitive to rule, and the translation of a model's terms into steps.

A rule looks at one term and returns a `Plan`: the earlier terms that it needs, and how to build
its step from them. A term without a rule is refused, never skipped.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import sparse

from lipjax.bounds import patterns, views
from lipjax.bounds.activations import Stretches
from lipjax.bounds.primitives import MOVES
from lipjax.bounds.steps import Activation, Grouped, Linear, Pool, Scale, Step, Sum, positions
from lipjax.bounds.terms import Constant, Term, check_finite
from lipjax.bounds.views import View, rearrange
from lipjax.bounds.windows import Window
from lipjax.errors import UnsupportedOperationError
from lipjax.execution.widening import keeps_precision

_PRODUCT = (
    "It multiplies or divides by a value that depends on the input, as attention, gates and "
    "batch norm in training mode do. That has no finite global Lipschitz constant."
)


class Plan(NamedTuple):
    """`build` takes one view for each of `sources`, and returns the term's view."""

    sources: Sequence[Term]
    build: Callable[..., View]


@dataclasses.dataclass
class Context:
    """What the rules share while they translate one model."""

    stretches: Stretches
    sorted: dict[Any, Step] = dataclasses.field(default_factory=dict)


def _step(kind: type[Step], term: Term, *operands: View, **fields: Any) -> Step:
    fields = {"size": term.size, "layer": term.layer, "operation": term.op, **fields}
    return kind(operands=tuple(view.step for view in operands), **fields)


def _single(kind: type[Step], term: Term, source: Term, **fields: Any) -> Plan:
    return Plan([source], lambda view: View(_step(kind, term, view, **fields)))


def _move(term: Term, _: Context) -> Plan:
    if not views.is_move(term):
        raise term.refusal("It does not just copy elements, to fixed and distinct places.")
    fills = views.fills(term)
    check_finite(term, *(fill for fill in fills if math.isnan(fill.magnitude)))
    # Infinite fills are for a maximum or a minimum to ignore.
    offset = max((fill.magnitude for fill in fills if fill.magnitude < math.inf), default=0.0)
    keeps_order = term.op in {"reshape", "squeeze"} and term.params.get("dimensions") is None
    if keeps_order or term.op == "squeeze":
        return Plan(term.variables, lambda view: view)
    how = functools.partial(views.moved, term)
    return Plan(term.variables, lambda *operands: rearrange(term, operands, how, offset))


def _affine(term: Term) -> Plan | None:
    """Match an elementwise operation between one variable and a constant."""
    if term.op not in {"add", "sub", "mul", "div", "neg"} or len(term.variables) != 1:
        return None
    if term.op == "div" and isinstance(term.args[0], Constant):
        return None
    constants = [arg for arg in term.args if isinstance(arg, Constant)]
    check_finite(term, *constants)
    offset = 0.0
    if term.op == "mul":
        factor = constants[0].values
    elif term.op == "div":
        with np.errstate(divide="ignore", over="ignore"):
            factor = 1 / constants[0].values
    else:
        negates = term.op == "neg" or (term.op == "sub" and isinstance(term.args[0], Constant))
        factor, offset = -1.0 if negates else 1.0, max((c.magnitude for c in constants), default=0)
    scale = Constant(np.asarray(factor) if np.isscalar(factor) else factor, term.shape)
    check_finite(term, scale)
    return _single(Scale, term, term.variables[0], factor=scale, offset=offset)


def _elementwise(term: Term, context: Context) -> Plan:
    stretches = context.stretches
    if term not in stretches.named and (plan := _affine(term)):
        return plan
    if pattern := patterns.recognise(term):
        check_finite(term, *pattern.factors)
        return Plan([pattern.source], functools.partial(_build_pattern, term, pattern))
    joins = term.op in _JOINS and len(term.variables) == 2
    if term in stretches.base:
        try:
            base, fields = stretches.prove(term)
            name = stretches.named.get(term, term.op)
            return _single(Activation, term, base, operation=name, **fields)
        except UnsupportedOperationError:
            if not (joins or views.is_move(term)):
                raise
    if joins:
        return _JOINS[term.op](term, context)
    if views.is_move(term):
        return _move(term, context)
    if term.op == "select_n":
        raise term.refusal("This `where` cannot be shown to be continuous where it switches.")
    raise term.refusal(_PRODUCT if term.op in {"mul", "div"} else "It has no rule for this use.")


def _build_pattern(term: Term, pattern: patterns.Pattern, view: View) -> View:
    rows = rearrange(term, [view], lambda elements: elements[pattern.members])
    groups = len(pattern.members)
    fields = {"operation": pattern.name, "constant": pattern.constant, "offset": pattern.offset}
    step = _step(Grouped, term, rows, size=groups * pattern.width, groups=groups, **fields)
    view = View(step, pattern.index, term.layer, term.op)
    for factor in pattern.factors:
        view = View(_step(Scale, term, view, factor=factor))
    return view


def _sum(term: Term, _: Context) -> Plan:
    signs = (1, -1 if term.op == "sub" else 1)
    return Plan(term.variables, lambda a, b: View(_step(Sum, term, a, b, signs=signs)))


def _sorting(term: Term, context: Context, key: Any, rows: Callable[..., Any], pick: Any) -> Plan:
    """Plan `term` as a `pick` from sorted `rows`. Terms with one `key` share the sort.

    Sorting is 1-Lipschitz in every norm. So a maximum has constant 1, and so do a maximum and
    the matching minimum together, while two copies of the maximum count as two copies.
    """

    def build(*operands: View) -> View:
        shape = rows(*(operand.elements for operand in operands)).shape
        if key not in context.sorted:
            context.sorted[key] = _step(
                Grouped,
                term,
                rearrange(term, operands, rows),
                size=math.prod(shape),
                groups=shape[0],
                constant=lambda _: 1.0,
            )
        return View(context.sorted[key], pick(positions(shape)).ravel(), term.layer, term.op)

    return Plan(term.variables, build)


def _extreme(term: Term) -> Callable[[np.ndarray], np.ndarray]:
    return lambda ranks: ranks[:, -1 if term.op.endswith("max") else 0]


def _extreme_of_two(term: Term, context: Context) -> Plan:
    key = frozenset(term.variables)
    return _sorting(term, context, key, lambda a, b: np.stack([a, b], axis=1), _extreme(term))


def _extreme_of_axes(term: Term, context: Context) -> Plan:
    source, axes = term.variables[0], tuple(sorted(term.params["axes"]))
    members = views.runs(source.shape, axes)
    return _sorting(term, context, (source, axes), lambda a: a[members], _extreme(term))


def _sort(term: Term, context: Context) -> Plan:
    if len(term.args) != 1:
        raise term.refusal("Sorting one array by another is not continuous.")
    source, axes = term.variables[0], (term.params["dimension"],)
    members = views.runs(source.shape, axes)
    back = np.argsort(members.ravel())
    return _sorting(term, context, (source, axes), lambda a: a[members], lambda _: back)


def _axis_sum(term: Term, _: Context) -> Plan:
    source = term.variables[0]
    incidence = tuple(
        sparse.csr_array(np.ones((1, n))) if axis in term.params["axes"] else sparse.eye_array(n)
        for axis, n in enumerate(source.shape)
    )
    return _single(Pool, term, source, incidence=incidence or (sparse.eye_array(1),), sums=True)


def _pool(term: Term, _: Context) -> Plan:
    source, params = term.variables[0], term.params
    axes = zip(
        source.shape,
        term.shape,
        params["window_dimensions"],
        params["window_strides"],
        [low for low, _ in params["padding"]],
        params["window_dilation"],
        params["base_dilation"],
        strict=True,
    )
    incidence = tuple(Window(*axis).incidence for axis in axes)
    return _single(Pool, term, source, incidence=incidence, sums=term.op.endswith("sum"))


def _grouped(array: Any, *groups: Any) -> Any:
    """Transpose and reshape `array`, so that each of `groups` of axes becomes one axis."""
    sizes = [math.prod(array.shape[axis] for axis in group) for group in groups]
    return array.transpose([axis for group in groups for axis in group]).reshape(sizes)


def _dense(term: Term, _: Context) -> Plan:
    if len(term.variables) != 1:
        raise term.refusal(_PRODUCT)
    side = 0 if isinstance(term.args[0], Term) else 1
    source, weights = term.variables[0], term.args[1 - side]
    assert isinstance(weights, Constant)
    check_finite(term, weights)
    summed, paired = term.params["dimension_numbers"]
    free = [
        [axis for axis in range(len(arg.shape)) if axis not in (*summed[i], *paired[i])]
        for i, arg in enumerate(term.args)
    ]
    # The result's axes are the paired ones, then the left operand's free ones, then the right's.
    shared, *own = np.split(np.arange(len(term.shape)), np.cumsum([len(paired[0]), len(free[0])]))
    return _single(
        Linear,
        term,
        source,
        operation="dense",
        kernel=_grouped(weights.full, paired[1 - side], (), summed[1 - side], free[1 - side]),
        windows=(),
        inputs=_grouped(positions(source.shape), free[side], (), paired[side], summed[side]),
        outputs=_grouped(positions(term.shape), own[side], (), shared, own[1 - side]),
    )


def _convolution(term: Term, _: Context) -> Plan:
    (source, weights), params = term.args, term.params
    if isinstance(weights, Term) or isinstance(source, Constant):
        raise term.refusal("Its kernel depends on the input.")
    if params["batch_group_count"] != 1:
        raise term.refusal("It has batch groups, which mix the examples of a batch.")
    check_finite(term, weights)
    image, kernel, result = params["dimension_numbers"]
    groups = params["feature_group_count"]

    def layout(shape: tuple[int, ...], axes: Sequence[int]) -> np.ndarray:
        index = _grouped(positions(shape), axes[:1], axes[2:], axes[1:2])
        return index.reshape(*index.shape[:2], groups, -1)

    axes = zip(
        [source.shape[axis] for axis in image[2:]],
        [term.shape[axis] for axis in result[2:]],
        [weights.shape[axis] for axis in kernel[2:]],
        params["window_strides"],
        [low for low, _ in params["padding"]],
        params["rhs_dilation"],
        params["lhs_dilation"],
        strict=True,
    )
    taps = _grouped(weights.full, kernel[2:], kernel[1:2], kernel[:1])
    return _single(
        Linear,
        term,
        source,
        operation="convolution",
        kernel=taps.reshape(*taps.shape[:2], groups, -1).transpose(2, 0, 1, 3),
        windows=tuple(Window(*axis) for axis in axes),
        inputs=layout(source.shape, image),
        outputs=layout(term.shape, result),
    )


Rule = Callable[[Term, Context], Plan]

_JOINS: dict[str, Rule] = {"add": _sum, "sub": _sum, "max": _extreme_of_two, "min": _extreme_of_two}

RULES: dict[str, Rule] = {
    **dict.fromkeys(MOVES, _move),
    **dict.fromkeys(["dynamic_slice", "dynamic_update_slice", "gather", "scatter"], _move),
    **dict.fromkeys(["reduce_window_max", "reduce_window_min", "reduce_window_sum"], _pool),
    **dict.fromkeys([*_JOINS, "div", "mul", "select_n"], _elementwise),
    "conv_general_dilated": _convolution,
    "dot_general": _dense,
    "reduce_max": _extreme_of_axes,
    "reduce_min": _extreme_of_axes,
    "reduce_sum": _axis_sum,
    "sort": _sort,
}
"""Other elementwise functions of one array are covered by their formula: see `slopes`."""


def _plan(term: Term, context: Context, precision: Any) -> Plan:
    if term.op == "convert_element_type":
        raise term.refusal(
            f"A cast from {term.variables[0].dtype} to {term.dtype} rounds, and so is not "
            f"continuous. Keep the model in {precision}, the type of its input."
        )
    rule = RULES.get(term.op, _elementwise if term in context.stretches.base else None)
    if rule is None or not jnp.issubdtype(term.dtype, jnp.floating):
        raise term.refusal("It has no finite global Lipschitz constant, or no rule in lipjax.")
    if not keeps_precision(term.dtype, precision):
        raise term.refusal(f"It rounds to {term.dtype}, a lower precision than the input's.")
    if term.size == 0:  # An empty slice, as in a roll by zero: it reads nothing.
        return Plan(term.variables[:1], lambda view: View(view.source, np.zeros(0, np.int32)))
    return rule(term, context)


def translate(terms: Sequence[Term], output: Term | Constant) -> Step:
    """Return the step that computes `output`, or raise for the first term that has no rule."""
    source = View(Step(operands=(), size=terms[0].size, layer="", operation="input"))
    if isinstance(output, Constant):
        check_finite(terms[0], output)
        nothing = np.full(math.prod(output.shape), -1)
        return View(source.source, nothing, "", "constant", output.magnitude).step
    context = Context(Stretches(terms))
    plans: dict[Term, Plan] = {}
    wanted, refusal = {output}, None
    for term in reversed(terms[1:]):
        if term in wanted:
            try:
                plans[term] = _plan(term, context, terms[0].dtype)
                wanted.update(plans[term].sources)
            except UnsupportedOperationError as error:
                refusal = error
                wanted.update(arg for arg in term.variables if arg.dtype != bool)
    if refusal:
        raise refusal
    built = {terms[0]: source}
    for term, plan in reversed(plans.items()):
        built[term] = plan.build(*(built[earlier] for earlier in plan.sources))
    return built[output].step
