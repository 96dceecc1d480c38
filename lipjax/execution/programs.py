"""A model split into its structure, which is compiled once, and its weights, which are data."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lipjax.execution import devices
from lipjax.execution.graph import Graph, Model, Value, node_signature, run, signature, trace
from lipjax.execution.tuning import Purpose, evaluate
from lipjax.execution.widening import widened


@dataclasses.dataclass(frozen=True)
class Program:
    """A function `program(weights, x)`. Programs of equal structure are equal, and hash alike."""

    key: Hashable = dataclasses.field(repr=False)
    graph: Graph = dataclasses.field(compare=False, repr=False)
    slots: tuple[Value, ...] = dataclasses.field(compare=False, repr=False)

    def bind(self, weights: Sequence[Array]) -> Graph:
        constants = {**self.graph.constants, **dict(zip(self.slots, weights, strict=True))}
        return Graph(self.graph.input, self.graph.output, self.graph.nodes, constants)

    def __call__(self, weights: Sequence[Array], x: Array) -> Array:
        return self.bind(weights)(x)


def stage(
    f: Model, shape: Sequence[int], dtype: Any, purpose: Purpose, *, float64: bool = False
) -> tuple[Program, list[Array]]:
    """Return `f`, tuned for inputs of `shape`, as a program and its weights on the devices.

    All that does not depend on the input, such as transformed kernels, is computed here, once.
    With `float64`, run the program under `jax.enable_x64`.
    """
    graph = trace(f, shape, dtype, keep_derivatives=purpose is Purpose.SEARCH)
    with jax.enable_x64(float64 or jax.enable_x64.value):
        plain, weights = _separate(widened(graph) if float64 else graph)
        program, prepare = _tune(plain, purpose, jax.enable_x64.value)
        return program, devices.place(prepare(weights), devices.replicated_sharding())


def _separate(graph: Graph) -> tuple[Program, list[Any]]:
    """Take the weights out of a graph. Indices, masks and a few plain numbers stay in it."""
    # Copies, since a cached program outlives arrays that its user may change in place.
    fixed = {v: array.copy() for v, array in graph.constants.items() if _is_structure(v, array)}
    names: dict[Value, int] = {graph.input: 0}

    def name(value: Value) -> Hashable:
        content = signature(np.asarray(fixed[value])) if value in fixed else None
        return names.setdefault(value, len(names)), value.shape, value.dtype, content

    nodes = tuple((node_signature(n), *map(name, n.inputs + n.outputs)) for n in graph.nodes)
    key = _Key((name(graph.input), nodes, name(graph.output)))
    slots = tuple(value for value in names if value in graph.constants and value not in fixed)
    weightless = Graph(graph.input, graph.output, graph.nodes, fixed)
    return Program(key, weightless, slots), [graph.constants[value] for value in slots]


class _Key:
    """A deep tuple with its hash at hand, because every jitted call asks for it."""

    def __init__(self, content: Hashable) -> None:
        self.content, self.hash = content, hash(content)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self.content == other.content


def _is_structure(value: Value, array: Any) -> bool:
    if not isinstance(array, np.ndarray):
        return False
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return array.size <= 4096
    return value.ndim == 0 and abs(float(array)) in (0, np.inf)


@functools.lru_cache(maxsize=256)
def _tune(plain: Program, purpose: Purpose, x64: bool) -> tuple[Program, Callable[..., list[Any]]]:
    """Return the tuned program, and the function that turns plain weights into its weights."""
    source, found = plain.graph.input, []

    def prepare(weights: Sequence[Array]) -> list[Array]:
        tuned = trace(
            lambda x: evaluate(plain.bind(weights), x, purpose),
            source.shape,
            source.dtype,
            keep_derivatives=True,
        )
        nodes = tuple(node for node in tuned.nodes if node.outputs[0] in tuned.varying)
        arrays = run((n for n in tuned.nodes if n.outputs[0] not in tuned.varying), tuned.constants)
        read = [value for node in nodes for value in node.inputs] + [tuned.output]
        known = {value: arrays[value] for value in read if value in arrays}
        fixed = {v: array for v, array in known.items() if _is_structure(v, array)}
        slots = tuple(value for value in known if value not in fixed)
        graph = Graph(tuned.input, tuned.output, nodes, fixed)
        found.append(Program(_Key((plain.key, purpose, x64)), graph, slots))
        return [known[value] for value in slots]

    prepared = jax.jit(prepare)
    prepared.trace([jax.ShapeDtypeStruct(value.shape, value.dtype) for value in plain.slots])
    return found[0], prepared
