"""A model's arithmetic, redone in float64 on the same weights."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from lipjax.execution.graph import Graph, Node, Value, holds_code

_WIDE = np.dtype("float64")


def widened(graph: Graph) -> Graph:
    """Return the graph with float64 in place of every narrower float.

    Rounding stays wherever it is part of the function: in constants that decide a jump, and where
    the model lowers its own precision. Loops and callbacks run in their own types.
    """

    @functools.cache
    def twin(value: Value) -> Value:
        return Value(value.shape, _wide(value.dtype))

    def keeps_rounding(value: Value) -> bool:
        if not _is_float(value.dtype):
            return False
        is_lowered = value.dtype.itemsize < graph.input.dtype.itemsize
        return is_lowered if value in graph.varying else value in graph.decisive

    def widen(node: Node) -> Node:
        function, params = node.function, {name: _wide(p) for name, p in node.params.items()}
        if holds_code(node):
            function = functools.partial(_in_own_types, node.function)
            params = {**node.params, "own": tuple(value.dtype for value in node.inputs)}
        elif any(map(keeps_rounding, node.outputs)):
            function = functools.partial(_rounded, node.function)
            params["own"] = tuple(value.dtype for value in node.outputs)
        inputs, outputs = tuple(map(twin, node.inputs)), tuple(map(twin, node.outputs))
        return dataclasses.replace(
            node, function=function, params=params, inputs=inputs, outputs=outputs
        )

    constants = {
        twin(value): np.asarray(array, _WIDE) if _is_float(value.dtype) else array
        for value, array in graph.constants.items()
    }
    return Graph(twin(graph.input), twin(graph.output), tuple(map(widen, graph.nodes)), constants)


def _is_float(item: Any) -> bool:
    return isinstance(item, np.dtype) and jnp.issubdtype(item, jnp.floating)


def _wide(item: Any) -> Any:
    return _WIDE if _is_float(item) else item


def _cast(arrays: Sequence[Any], types: Sequence[Any]) -> list[Any]:
    pairs = zip(arrays, types, strict=True)
    return [jnp.asarray(array, kind) if _is_float(kind) else array for array, kind in pairs]


def _in_own_types(function: Callable, *arrays: Any, own: Sequence[Any], **params: Any) -> list[Any]:
    results = function(*_cast(arrays, own), **params)
    return _cast(results, [_wide(result.dtype) for result in results])


def _rounded(function: Callable, *arrays: Any, own: Sequence[Any], **params: Any) -> list[Any]:
    # XLA may drop a cast down and back up, but never this.
    return [
        lax.reduce_precision(result, jnp.finfo(kind).nexp, jnp.finfo(kind).nmant)
        if _is_float(kind)
        else result
        for result, kind in zip(function(*arrays, **params), own, strict=True)
    ]
