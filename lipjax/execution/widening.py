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

    Rounding stays for the `rounded_values`. Loops and callbacks run in their own types.
    """
    rounded = rounded_values(graph)

    @functools.cache
    def twin(value: Value) -> Value:
        return Value(value.shape, _wide(value.dtype))

    def widen(node: Node) -> Node:
        function, params = node.function, {name: _wide(p) for name, p in node.params.items()}
        if holds_code(node):
            function = functools.partial(_in_own_types, node.function)
            params = {**node.params, "own": tuple(value.dtype for value in node.inputs)}
        elif not rounded.isdisjoint(node.outputs):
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


def rounded_values(graph: Graph) -> set[Value]:
    """Return the results whose rounding is part of the function, and not an error in it.

    They are those in a lower precision than the input's, and constants that decide a jump or are
    cast to a type that may not hold them. A proof and the float64 logits must round the same ones.
    """

    def is_rounded(node: Node, value: Value) -> bool:
        is_lowered = value.dtype.itemsize < graph.input.dtype.itemsize
        if is_lowered or value in graph.varying:
            return is_lowered
        if node.op == "convert_element_type":
            source = node.inputs[0].dtype
            if not (_is_float(source) and keeps_precision(value.dtype, source)):
                return True
        return node.op == "iota" or value in graph.decisive

    floats = ((value, node) for value, node in graph.producers.items() if _is_float(value.dtype))
    return {value for value, node in floats if is_rounded(node, value)}


def keeps_precision(dtype: Any, original: Any) -> bool:
    """Say whether `dtype` holds every float of type `original`."""
    if not jnp.issubdtype(dtype, jnp.floating):
        return False
    new, old = jnp.finfo(dtype), jnp.finfo(original)
    return bool(new.nmant >= old.nmant and new.maxexp >= old.maxexp)


def roundings(dtype: Any) -> list[np.dtype]:
    """Return the types to round to in turn: narrow floats are computed in float32 first."""
    return [np.dtype("float32"), dtype] if dtype.itemsize < 4 else [dtype]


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
    return [
        functools.reduce(_nearest, roundings(kind), result) if _is_float(kind) else result
        for result, kind in zip(function(*arrays, **params), own, strict=True)
    ]


def _nearest(array: Any, dtype: np.dtype) -> Any:
    """Round float64 values to those of `dtype`. XLA may drop a cast down and back up."""
    if dtype == _WIDE:
        return array
    info = jnp.finfo(dtype)
    # The range is handled apart, as `reduce_precision` would flush subnormal numbers to zero.
    normal = lax.reduce_precision(array, jnp.finfo(_WIDE).nexp, info.nmant)
    normal = jnp.where(abs(normal) > float(info.max), normal * np.inf, normal)
    spacing = float(info.smallest_subnormal)
    return jnp.where(abs(array) < float(info.tiny), jnp.round(array / spacing) * spacing, normal)
