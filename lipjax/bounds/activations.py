"""Elementwise stretches of a model that are functions of one array."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lipjax.bounds import slopes
from lipjax.bounds.slopes import Formula, NoSlopeError
from lipjax.bounds.terms import ELEMENTWISE, Constant, Term, check_finite, simplify
from lipjax.execution.graph import trace

# Interval arithmetic cannot tame these at infinity, so they are recognised by their whole formula.
_NAMED: dict[str, Callable[..., Any]] = {
    "logistic": lambda x: 1 / (1 + jnp.exp(-x)),
    "mish": jax.nn.mish,
    "soft_sign": jax.nn.soft_sign,
    "squareplus": jax.nn.squareplus,
}
_LONGEST_FORMULA = 128
_MOST_VARIANTS = 8192


class Stretches:
    """Finds, for an elementwise term, the nearest earlier term of which it is a function."""

    def __init__(self, terms: Iterable[Term]) -> None:
        self.base: dict[Term, Term] = {}
        self.named: dict[Term, str] = {}
        self.depth: dict[Term, int] = {}
        for term in terms:
            base = self._nearest(term) if term.op in ELEMENTWISE else None
            self.depth[term] = 0 if base is None else self.depth[base] + 1
            if base is not None:
                self.base[term] = base

    def _nearest(self, term: Term) -> Term | None:
        for name, template in _templates(term.dtype).items():
            found: list[Term] = []
            if _matches(template, term, found):
                self.named[term] = name
                return found[0]
        bases = set(term.variables)
        while len(bases) > 1 or any(base.dtype == bool for base in bases):
            deepest = max(bases, key=self.depth.__getitem__)
            if deepest not in self.base:
                return None
            bases = bases - {deepest} | {self.base[deepest]}
        return bases.pop()

    def prove(self, term: Term) -> tuple[Term, dict[str, Any]]:
        """Return a base of `term`, and the fields of the `Activation` from it to `term`.

        A stretch with no finite slope may have one on the values that reach it, as in
        exp(−|x|), so the base moves back until a proof succeeds.
        """
        base, first_failure = term, None
        while base in self.base:
            base = self.base[base]
            lines = self._lines(term, base)
            if len(lines) > _LONGEST_FORMULA:
                break
            try:
                return base, self._slopes(lines)
            except NoSlopeError as failure:
                first_failure = first_failure or failure
        raise term.refusal(str(first_failure or "Its formula is too long to analyse."))

    def _args(self, term: Term) -> tuple[Term | Constant, ...]:
        return (self.base[term],) if term in self.named else term.args

    def _lines(self, term: Term, base: Term) -> list[Term | Constant]:
        """Return the terms and constants from `base` to `term`, each after its arguments."""
        ordered: dict[Term | Constant, None] = {base: None}
        pending: list[Term | Constant] = [term]
        while pending:
            last = pending[-1]
            args = self._args(last) if isinstance(last, Term) else ()
            missing = [arg for arg in args if arg not in ordered]
            if missing:
                pending += missing
            else:
                ordered[pending.pop()] = None
        return list(ordered)

    def _slopes(self, lines: list[Any]) -> dict[str, Any]:
        constants = [line for line in lines if isinstance(line, Constant)]
        for constant in constants:
            if np.isnan(constant.magnitude):
                check_finite(lines[-1], constant)
        # A weight under differentiation has no value: check the formula with 1 in its place.
        arrays = [
            c.scalar if c.scalar is not None else c.values if c.known else 1.0 for c in constants
        ]
        table = np.stack([a.ravel() for a in np.broadcast_arrays(0.0, *arrays)], axis=1)
        variants = np.unique(table, axis=0)[:, 1:].tolist()
        if len(variants) > _MOST_VARIANTS:
            raise NoSlopeError(f"Its parameters take more than {_MOST_VARIANTS} distinct values.")
        proved = [slopes.prove_slopes(self._formula(lines, row)) for row in variants]
        low, high = min(s.low for s in proved), max(s.high for s in proved)
        known = all(constant.known for constant in constants)
        return {
            "steepest": max(-low, high) if known else self._sampled_slope(lines),
            "monotone": known and low >= 0,
            "offset": max(s.offset for s in proved),
        }

    def _formula(self, lines: list[Any], constants: list[float]) -> Formula:
        formula: list[tuple[Any, ...]] = [("x",)]
        place, values = {lines[0]: 0}, iter(constants)
        for line in lines[1:]:
            if isinstance(line, Constant):
                formula.append(("constant", next(values)))
            else:
                formula += self._spelled(line, [place[a] for a in self._args(line)], len(formula))
            place[line] = len(formula) - 1
        return tuple(formula)

    def _spelled(self, term: Term, args: list[int], start: int) -> list[tuple[Any, ...]]:
        """Return the lines of a formula, numbered from `start`, that compute `term`."""
        if term.op == "clamp":
            return [("max", args[0], args[1]), ("min", start, args[2])]
        if term.op == "integer_pow" and 0 < abs(power := term.params["y"]) <= 8:
            factors = [args[0], *range(start, start + abs(power) - 1)]
            products = [("mul", factor, args[0]) for factor in factors[:-1]]
            return [*products, ("reciprocal" if power < 0 else "max", factors[-1])]
        if term.op == "select_n" and term.node and term.node.inputs[0].dtype != bool:
            raise NoSlopeError("It selects by an integer, not by a condition.")
        return [(self.named.get(term, term.op), *args)]

    def _sampled_slope(self, lines: list[Any]) -> jax.Array:
        """Estimate the steepest slope from a few points, differentiably in the constants."""
        shape = np.broadcast_shapes(*(c.array.shape for c in lines if isinstance(c, Constant)))
        points = np.sinh(np.linspace(-4, 4, 32)).reshape(-1, *(1,) * len(shape))
        x = jnp.broadcast_to(jnp.asarray(points, lines[0].dtype), (len(points), *shape))

        def evaluate(x: jax.Array) -> jax.Array:
            arrays = {lines[0]: x}
            for term in (line for line in lines[1:] if isinstance(line, Term)):
                assert term.node is not None
                args = [
                    arrays[a] if isinstance(a, Term) else jnp.full(x.shape, a.array, value.dtype)
                    for a, value in zip(self._args(term), term.node.inputs, strict=False)
                ]
                name = self.named.get(term)
                arrays[term] = _NAMED[name](*args) if name else term.node.apply(*args)[0]
            return arrays[lines[-1]]

        return jnp.abs(jax.jvp(evaluate, (x,), (jnp.ones_like(x),))[1]).max()


@functools.cache
def _templates(dtype: Any) -> dict[str, Any]:
    """Return the terms to which the installed JAX traces the named activations."""
    if not jnp.issubdtype(dtype, jnp.floating):
        return {}
    return {name: simplify(trace(f, (2,), dtype))[1] for name, f in _NAMED.items()}


def _matches(template: Term | Constant, term: Term | Constant, found: list[Term]) -> bool:
    """Say whether `term` is `template` applied to one term, which is then left in `found`."""
    if isinstance(template, Constant) or isinstance(term, Constant):
        both = isinstance(template, Constant) and isinstance(term, Constant)
        return both and term.scalar is not None and term.scalar == template.scalar  # type: ignore[union-attr]
    if template.op == "input":
        found[:] = found or [term]
        return found[0] is term
    same_op = template.op == term.op and template.params.get("y") == term.params.get("y")
    if not same_op or len(template.args) != len(term.args) or term.op not in ELEMENTWISE:
        return False
    for args in [term.args, term.args[::-1]][: 2 if term.op in {"add", "mul"} else 1]:
        attempt = list(found)
        if all(_matches(a, b, attempt) for a, b in zip(template.args, args, strict=True)):
            found[:] = attempt
            return True
    return False
