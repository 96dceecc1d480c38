"""A traced model as expressions in its input, with constants evaluated and duplicates merged."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lipjax.bounds.primitives import ARITHMETIC, LOGIC, MOVES, aligned
from lipjax.bounds.slopes import OPS
from lipjax.errors import InputError, UnsupportedOperationError
from lipjax.execution.graph import Graph, Node, Value, node_signature
from lipjax.execution.widening import keeps_precision, rounded_values, roundings

Shape = tuple[int, ...]

ELEMENTWISE = OPS | {"clamp", "integer_pow", "sign"}
"""`sign` has no rule, but may stand in a branch that is never taken."""

_IDENTITIES = {"copy", "device_put", "name", "optimization_barrier", "reshard", "stop_gradient"}
_IDENTITIES |= {"sharding_constraint"}
_RANDOM = {"random_bits", "random_gamma", "rng_bit_generator", "rng_uniform", "threefry2x32"}


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    """An array that does not depend on the input. `array` broadcasts to `shape`.

    It is a NumPy array, or a tracer when the weights are being differentiated or compiled.
    """

    array: Any
    shape: tuple[int, ...]

    @property
    def known(self) -> bool:
        return isinstance(self.array, np.ndarray)

    @property
    def values(self) -> Any:
        """`array`, in float64 if it is known."""
        return self.array.astype(np.float64, copy=False) if self.known else self.array

    @property
    def full(self) -> Any:
        return (np if self.known else jnp).broadcast_to(self.array, self.shape)

    @functools.cached_property
    def extremes(self) -> tuple[float, float]:
        """The least and the greatest element; zeros where they are not known."""
        if not self.known or self.array.size == 0:
            return 0.0, 0.0
        return float(self.array.min()), float(self.array.max())

    @property
    def scalar(self) -> float | None:
        """The value of every element, if they are known and all the same."""
        low, high = self.extremes
        return low if self.known and low == high else None

    @property
    def magnitude(self) -> float:
        return max(map(abs, self.extremes))


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """An array that depends on the input: result number `result` of one primitive."""

    op: str
    args: tuple["Term | Constant", ...]
    shape: tuple[int, ...]
    dtype: Any
    layer: str = ""
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    result: int = 0
    node: Node | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def variables(self) -> list["Term"]:
        return [arg for arg in self.args if isinstance(arg, Term)]

    def refusal(self, reason: str) -> UnsupportedOperationError:
        return UnsupportedOperationError(self.op, self.layer, reason)

    def __repr__(self) -> str:
        return f"Term({self.op}, {self.shape})"


def simplify(graph: Graph) -> tuple[list[Term], Term | Constant]:
    """Return the terms of `graph` in the order of evaluation, the input first, and its output."""
    source = Term("input", (), graph.input.shape, graph.input.dtype)
    known: dict[Value, Term | Constant] = {graph.input: source}
    known |= {value: _constant(array, value.shape) for value, array in graph.constants.items()}
    made: dict[Hashable, Term] = {None: source}
    rounded = rounded_values(graph)
    for node in graph.nodes:
        args = tuple(known[value] for value in node.inputs)
        results: list[Any]
        if node.op in _RANDOM:
            reason = "The model draws random numbers. Put dropout and the like in inference mode."
            raise UnsupportedOperationError(node.op, node.layer, reason)
        if node.op in _IDENTITIES:
            results = list(args)
        elif all(isinstance(arg, Constant) for arg in args):
            results = _evaluate(node, args)
            if not rounded.isdisjoint(node.outputs):
                results = [_rounded(c, v.dtype) for c, v in zip(results, node.outputs, strict=True)]
        elif (same := _passed_through(node, args, source.dtype)) is not None:
            results = [same]
        else:
            results = _intern(node, args, made)
        known.update(zip(node.outputs, results, strict=True))
    return list(made.values()), known[graph.output]


def check_finite(term: Term, *constants: Constant) -> None:
    """Refuse weights that define no real function."""
    if not all(math.isfinite(end) for constant in constants for end in constant.extremes):
        place = f" of layer '{term.layer}'" if term.layer else ""
        raise InputError(
            f"The weights{place} (operation '{term.op}') hold NaN or infinity, so the model has no "
            "Lipschitz constant. Training has probably diverged: use an earlier checkpoint."
        )


def _rounded(constant: Constant, dtype: Any) -> Constant:
    if not (constant.known and jnp.issubdtype(dtype, jnp.floating)):
        return constant
    with np.errstate(over="ignore"):  # Infinity is refused where it is used.
        array = functools.reduce(np.ndarray.astype, roundings(dtype), constant.array)
    return Constant(array, constant.shape)


def _constant(array: Any, shape: tuple[int, ...]) -> Constant:
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended)
    return Constant(
        array if isinstance(array, jax.core.Tracer) or is_key else np.asarray(array), shape
    )


def _passed_through(node: Node, args: tuple[Any, ...], precision: Any) -> Term | Constant | None:
    """Return the argument that `node` hands on unchanged, if there is one."""
    output = node.outputs[0]
    if node.op == "convert_element_type":
        exact = all(keeps_precision(value.dtype, precision) for value in (args[0], output))
        return args[0] if exact else None
    if node.op in {"add", "sub"} and isinstance(args[1], Constant):
        is_zero = args[1].array.size == 1 and args[1].scalar == 0
        return args[0] if is_zero and args[0].shape == output.shape else None
    if node.op == "select_n" and isinstance(args[0], Constant):
        which, cases = args[0].scalar, dict(enumerate(args[1:]))
        chosen = None if which is None else cases.get(int(which))
        return chosen if chosen is not None and chosen.shape == output.shape else None
    return None


def _intern(node: Node, args: tuple[Any, ...], made: dict[Hashable, Term]) -> list[Term]:
    """Return the terms of `node`, reusing those of an equal node."""
    if node.op in ELEMENTWISE:
        args = tuple(_spread(arg, node, made) for arg in args)
        return [_elementwise(node, args, node.outputs[0].shape, made)]
    return [_term(node, args, v.shape, i, made) for i, v in enumerate(node.outputs)]


def _term(node: Node, args: tuple[Any, ...], shape: Shape, result: int, made: dict) -> Term:
    def name(arg: Term | Constant) -> Hashable:
        is_number = isinstance(arg, Constant) and arg.shape == () and arg.scalar is not None
        return arg.scalar if is_number else arg  # type: ignore[union-attr]

    dtype = node.outputs[result].dtype
    term = Term(node.op, args, shape, dtype, node.layer, node.params, result, node)
    return made.setdefault((node_signature(node), result, *map(name, args)), term)


def _elementwise(node: Node, args: tuple[Any, ...], shape: Shape, made: dict) -> Term:
    """Compute before transposing, since `vmap` scatters transposes through an activation."""
    variables = [arg for arg in args if isinstance(arg, Term)]
    orders = {v.params["permutation"] if v.op == "transpose" else None for v in variables}
    if len(orders) > 1 or None in orders:
        return _term(node, args, shape, 0, made)
    back = np.argsort(variables[0].params["permutation"]).tolist()

    def before(arg: Term | Constant) -> Term | Constant:
        if isinstance(arg, Term):
            return arg.args[0]
        array = arg.array.transpose(back) if arg.array.ndim else arg.array
        return Constant(array, tuple(arg.shape[axis] for axis in back)) if arg.shape else arg

    inner = _elementwise(node, tuple(map(before, args)), variables[0].args[0].shape, made)
    outer = dataclasses.replace(variables[0], args=(inner,), dtype=inner.dtype)
    return made.setdefault((inner, *back), outer)


def _spread(arg: Term | Constant, node: Node, made: dict[Hashable, Term]) -> Term | Constant:
    """Spell out the broadcast that an elementwise primitive applies to a variable."""
    shape = node.outputs[0].shape
    if isinstance(arg, Constant) or arg.shape == shape:
        return arg
    params = {"shape": shape, "broadcast_dimensions": tuple(range(len(arg.shape)))}
    spread = Term("broadcast_in_dim", (arg,), shape, arg.dtype, node.layer, params)
    return made.setdefault((arg, shape), spread)


def _evaluate(node: Node, args: tuple[Any, ...]) -> list[Constant]:
    """Evaluate a node of constants: in float64, or in the caller's trace if one is a tracer."""
    if node.op == "broadcast_in_dim":
        compact = (1,) * (len(args[0].shape) - args[0].array.ndim) + args[0].array.shape
        arrays = [aligned(args[0].array.reshape(compact), node.params)]
    elif not all(arg.known for arg in args):
        arrays = node.apply(*_as_traced(node, args))
    else:
        with np.errstate(all="ignore"):  # NaN and infinity are refused where they are used.
            arrays = _evaluate_known(node, args)
    return [_constant(a, value.shape) for a, value in zip(arrays, node.outputs, strict=True)]


def _as_traced(node: Node, args: tuple[Constant, ...]) -> list[Any]:
    return [
        arg.full.astype(value.dtype) if arg.known else arg.full
        for arg, value in zip(args, node.inputs, strict=True)
    ]


def _evaluate_known(node: Node, args: tuple[Constant, ...]) -> list[Any]:
    op, dtype = node.op, node.outputs[0].dtype
    floats = [jnp.issubdtype(value.dtype, jnp.floating) for value in node.inputs]
    if op in MOVES:
        moved = MOVES[op](node.params, *(_widened(a, f) for a, f in zip(args, floats, strict=True)))
        return moved if isinstance(moved, list) else [moved]
    if op in LOGIC:
        return [np.asarray(LOGIC[op](*(arg.array for arg in args)))]
    if op in ARITHMETIC and all(floats):
        return [np.asarray(ARITHMETIC[op](*(arg.values for arg in args)))]
    if op == "iota":
        axes = {"shape": node.params["shape"], "broadcast_dimensions": [node.params["dimension"]]}
        count = np.arange(axes["shape"][node.params["dimension"]]).astype(dtype)
        return [aligned(count, axes)]
    if op == "convert_element_type" and jnp.issubdtype(dtype, jnp.floating):
        return [args[0].array if floats[0] else args[0].values]  # `simplify` does the rounding.
    with jax.ensure_compile_time_eval():
        if not (any(floats) and _widens(node)):
            return node.apply(*_as_traced(node, args))
        wide = {"preferred_element_type": np.dtype("float64")}
        with jax.enable_x64():
            arrays = [_widened(a, f) for a, f in zip(args, floats, strict=True)]
            return node.apply(*arrays, **{k: v for k, v in wide.items() if k in node.params})


def _widened(constant: Constant, is_float: bool) -> np.ndarray:
    return np.broadcast_to(constant.values, constant.shape) if is_float else constant.full


def _widens(node: Node) -> bool:
    """Say whether `node` computes the same real function when its floats are widened."""
    typed = {"bitcast_convert_type", "complex", "convert_element_type", "nextafter"}
    has_body = any("jaxpr" in name or name == "branches" for name in node.params)
    return not (has_body or node.op in typed or "callback" in node.op or node.op == "ffi_call")
