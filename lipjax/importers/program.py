"""A graph as steps that call converters, with shape arithmetic folded in NumPy."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lipjax.errors import InputError
from lipjax.importers import limits, tensors
from lipjax.importers.operators import OPERATORS, Operator
from lipjax.importers.operators.roles import Known, Like


@dataclasses.dataclass(frozen=True)
class Step:
    """One node. An empty name stands for an input or an output that is left out."""

    op: str
    layer: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    opset: int
    folded: bool = False

    @property
    def operator(self) -> Operator:
        return OPERATORS[self.op]

    @property
    def keywords(self) -> dict[str, Any]:
        context = {
            "xp": np if self.folded else jnp,
            "opset": self.opset,
            "outputs": len(self.outputs),
        }
        wanted = self.operator.signature.parameters
        return {**self.attributes, **{k: value for k, value in context.items() if k in wanted}}

    def reads(self, *roles: Any) -> set[str]:
        """Return the names of the inputs that have one of `roles`."""
        return {name for i, name in enumerate(self.inputs) if self.operator.role(i) in roles}

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        results = self.operator.convert(*arrays, **self.keywords)
        results = results if isinstance(results, tuple) else (results,)
        if self.folded and any(isinstance(result, jax.Array) for result in results):
            raise InputError("a shape, an index or an axis cannot be computed by this operator")
        return tuple(map(np.asarray, results)) if self.folded else results


def outline(x: Any, shape: Sequence[int] | None = None) -> np.ndarray:
    """Return an array with the type of `x` and its shape, or `shape`, that takes no memory."""
    return np.broadcast_to(np.zeros((), x.dtype), x.shape if shape is None else shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """Steps in order, with the constants that are not weights. Compared by identity."""

    steps: tuple[Step, ...]
    constants: Mapping[str, np.ndarray]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @classmethod
    def build(
        cls,
        steps: Sequence[Step],
        constants: Mapping[str, np.ndarray],
        inputs: Sequence[str],
        outputs: Sequence[str],
    ) -> tuple["Program", dict[str, np.ndarray]]:
        """Return the program and its weights: the arrays of floats that it only computes with."""
        _check_order(steps, [*constants, *inputs], outputs)
        known: set[str] = set()
        computed = set(outputs)
        marked = []
        for step in reversed(steps):
            folded = not known.isdisjoint(filter(None, step.outputs))
            values = set(step.inputs) - step.reads(Known, Like)
            known |= step.reads(Known) | (values if folded else set())
            computed |= set() if folded else values
            marked.append(dataclasses.replace(step, folded=folded))
            if not known.isdisjoint(inputs):
                raise InputError(
                    "a shape, an index or an exponent depends on the values of the input, through "
                    f"layer '{step.layer}' ({step.op}). That is not supported"
                )
        held = {n: tensors.without_rounding(n, a) for n, a in constants.items() if n in computed}
        weights = {
            name: array
            for name, array in held.items()
            if name not in known and array.size > 1 and tensors.is_float(array.dtype)
        }
        rest = {name: array for name, array in constants.items() if name not in weights}
        return cls(tuple(reversed(marked)), rest, tuple(inputs), tuple(outputs)), weights

    def run(
        self, arrays: Mapping[str, Any], apply: Callable[..., Sequence[Any]] = Step.__call__
    ) -> list[Any]:
        """Return the outputs, given inputs and weights, calling `apply(step, *operands)`."""
        values = {"": None, **self.constants, **arrays}
        for step in self.steps:
            operands = [
                outline(values[name]) if name and step.operator.role(i) is Like else values[name]
                for i, name in enumerate(step.inputs)
            ]
            try:
                with jax.named_scope(step.layer):
                    results = apply(step, *operands)
                for result in results:
                    limits.check_shape(result.shape[1:])
            except (ArithmeticError, LookupError, MemoryError, TypeError, ValueError) as error:
                shapes = ", ".join(str(x.shape) for x in operands if x is not None)
                raise InputError(
                    f"layer '{step.layer}' ({step.op}) cannot run on inputs of shape {shapes}: "
                    + " ".join(str(error).split()).rstrip(".")
                ) from error
            values.update((n, r) for n, r in zip(step.outputs, results, strict=False) if n)
            self._check_unread(step, step.outputs[len(results) :])
        return [values[name] for name in self.outputs]

    def _check_unread(self, step: Step, missing: Sequence[str]) -> None:
        for name in filter(None, missing):
            if name in self.outputs or any(name in later.inputs for later in self.steps):
                raise InputError(
                    f"the output '{name}' of layer '{step.layer}' ({step.op}) is not supported"
                )


def _check_order(steps: Sequence[Step], given: Sequence[str], outputs: Sequence[str]) -> None:
    defined = {"", *given}
    for reads, writes in [*((step.inputs, step.outputs) for step in steps), (outputs, ())]:
        faulty = [n for n in reads if n not in defined] + [n for n in writes if n and n in defined]
        if faulty:
            raise InputError(
                f"the value {faulty[0]!r} is not defined, once, before it is used. The graph is "
                "damaged, out of order or has sparse weights: export it again"
            )
        defined.update(writes)
