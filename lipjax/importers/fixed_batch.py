"""Runs a graph that was exported for one batch size on a batch of any length.

The graph goes on seeing the shapes that it was exported with, so its hard-coded sizes stay
true, while the arrays behind them hold all the examples. A node that treats each row on its own
runs on those arrays as they are, which gives the ordinary JAX program that bounds and fast
kernels know. Any other node is mapped over the examples if the exported size is 1, and
refused if it is larger, because one example's result might then depend on its neighbours.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from lipjax.errors import InputError
from lipjax.importers.operators import rows
from lipjax.importers.program import Program, Step, outline

_RESHAPES = {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}


@dataclasses.dataclass(frozen=True)
class _Batch:
    """An array, examples first, that stands for a tensor of `shape` in the exported graph."""

    array: Any
    shape: tuple[int, ...]

    @property
    def dtype(self) -> Any:
        return self.array.dtype


def run(program: Program, weights: Mapping[str, Any], x: Any, shape: tuple[int, ...]) -> Any:
    """Apply `program`, whose input has `shape`, to each example in `x`."""
    size = shape[0] if len(shape) == x.ndim else 1
    apply = functools.partial(_apply, size, len(x))
    (y,) = program.run({**weights, program.inputs[0]: _Batch(x, shape)}, apply)
    if not isinstance(y, _Batch):
        raise InputError("its output does not depend on its input")
    return y.array


def _apply(size: int, count: int, step: Step, *operands: Any) -> Sequence[Any]:
    varies = [isinstance(operand, _Batch) for operand in operands]
    if not any(varies):
        return step(*operands)
    outlines = [outline(x) if isinstance(x, _Batch) else x for x in operands]
    arrays = [x.array if isinstance(x, _Batch) else x for x in operands]
    if step.op in _RESHAPES or step.op == "Expand":
        (target,) = dataclasses.replace(step, folded=True)(*outlines)
        if step.op in _RESHAPES:
            return [_store(arrays[0], target.shape, size)]
        if target.ndim == arrays[0].ndim and target.shape[:1] == operands[0].shape[:1] == (size,):
            return [_Batch(jnp.broadcast_to(arrays[0], (count, *target.shape[1:])), target.shape)]

    call = step.operator.signature.bind(*outlines, **step.keywords)
    call.apply_defaults()
    in_rows = all(x.shape[:1] == (size,) for x in operands if isinstance(x, _Batch))
    if in_rows and step.operator.keeps_rows(rows.Call(outlines, varies, call.arguments)):
        return [_Batch(y, (size, *y.shape[1:])) for y in step(*arrays)]
    if size > 1:
        raise _mixing(size)

    def on_example(*examples: Any) -> Sequence[Any]:
        parts = iter(examples)
        return step(
            *(next(parts).reshape(x.shape) if isinstance(x, _Batch) else x for x in operands)
        )

    results = jax.vmap(on_example)(*(x.array for x in operands if isinstance(x, _Batch)))
    return [_store(y, y.shape[1:], size) for y in results]


def _store(array: Any, shape: tuple[int, ...], size: int) -> _Batch:
    if shape[:1] == (size,):
        return _Batch(array.reshape(len(array), *shape[1:]), shape)
    if size > 1:
        raise _mixing(size)
    return _Batch(array.reshape(len(array), *shape), shape)


def _mixing(size: int) -> InputError:
    return InputError(
        f"it works across the first axis, which is taken as a batch of {size} examples. Export "
        "the model with a batch axis first, of size 1 or of free size"
    )
