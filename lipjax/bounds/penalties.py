"""The same walk with differentiable norms, for training. Nothing here is a proof.

ℓ1 and ℓ∞ norms are exact. ℓ2 norms come from power iteration on the true operator, padding and
strides included, and so approach the norm from below.
"""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lipjax.bounds import logs
from lipjax.bounds.logs import Log
from lipjax.bounds.operators import ProductNorms, Selection
from lipjax.bounds.pairwise import Head
from lipjax.bounds.program import Program, read_graph, trace_model
from lipjax.bounds.steps import Linear
from lipjax.bounds.windows import Window
from lipjax.checks import check_count, check_norm
from lipjax.execution import Model
from lipjax.execution.graph import Graph, signature

State = dict[str, jax.Array]
"""The leading singular vector of each linear layer, as far as power iteration has found it."""

_COLD_ITERATIONS = 100
_LARGEST_SVD = 128


class Estimate(NamedTuple):
    """Differentiable estimates of a model's constants.

    Attributes:
      log_constant: the logarithm of the product of the layers' norms.
      log_pairwise: that of K[y, j], the constant of f_y − f_j, if it was asked for.
      state: what to pass to the next call.
    """

    log_constant: jax.Array
    log_pairwise: jax.Array | None
    state: State

    @property
    def pairwise(self) -> jax.Array | None:
        """K, with zeros on its diagonal."""
        return None if self.log_pairwise is None else jnp.exp(self.log_pairwise)


class _EstimatedNorms(ProductNorms):
    def __init__(self, program: Program, p: float, state: State, iterations: int) -> None:
        super().__init__(p)
        self.before, self.after, self.iterations = state, dict(state), iterations
        linear = [step for step in program.steps if isinstance(step, Linear)]
        self.numbers = {step: number for number, step in enumerate(linear)}

    def norm(self, kernel: Any, selection: Selection) -> Log:
        return super().norm(_as_jax(kernel), selection)

    def euclidean(self, kernel: jax.Array, selection: Selection) -> Log:
        windows = selection.step.windows
        if not windows and min(kernel.shape[2:]) == 1:
            return logs.log_lengths(kernel.reshape(len(kernel), -1), 2).max()
        part = zlib.crc32(selection.groups + selection.channels)
        name = f"{self.numbers[selection.step]}-{part:08x}"
        shape = len(kernel), math.prod(window.inputs for window in windows), kernel.shape[2]
        apply, fixed = _operator(windows), jax.lax.stop_gradient(kernel)
        advance = functools.partial(_advanced, functools.partial(apply, fixed))
        if name in self.before and self.before[name].shape == shape:
            vector, repeats = self.before[name].astype(kernel.dtype), self.iterations - 1
        elif not windows and min(kernel.shape[2:]) <= _LARGEST_SVD:
            singular = jnp.linalg.svd(logs.normalised(fixed[:, 0])[0], full_matrices=False)
            vector, repeats = singular[0][:, None, :, 0], 0
        else:
            noise = np.random.default_rng(0).standard_normal(shape)
            vector, repeats = _unit(jnp.asarray(noise, kernel.dtype)), _COLD_ITERATIONS
        vector = jax.lax.stop_gradient(vector)
        if repeats:
            vector = jax.lax.fori_loop(0, repeats, lambda _, v: advance(v), vector)
        image = apply(kernel, vector)
        self.after[name] = advance(vector, jax.lax.stop_gradient(image))
        return logs.log_lengths(image.reshape(len(image), -1), 2).max()


def _as_jax(kernel: Any) -> jax.Array:
    kernel = jnp.asarray(kernel)
    return kernel.astype(jnp.promote_types(kernel.dtype, jnp.float32))


def _operator(windows: Sequence[Window]) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """Return the map of (group, position, channel) arrays: a gather of patches, then a product."""
    if not windows:
        return lambda kernel, vector: vector @ kernel[:, 0]
    taps, size = np.zeros((1, 1), int), 1
    for window in windows:
        old, new = taps[:, None, :, None], window.taps[None, :, None, :]
        joint = np.where((old < 0) | (new < 0), -1, old * window.inputs + new)
        taps, size = joint.reshape(len(taps) * window.outputs, -1), size * window.inputs

    def apply(kernel: jax.Array, vector: jax.Array) -> jax.Array:
        patches = jnp.pad(vector, ((0, 0), (0, 1), (0, 0)))[:, taps % (size + 1)]
        flat = kernel.reshape(len(kernel), -1, kernel.shape[3])
        return patches.reshape(len(kernel), len(taps), -1) @ flat

    return apply


def _unit(vectors: jax.Array) -> jax.Array:
    """Scale each group to length 1, however small or large it is. Zero stays zero."""
    largest = jnp.abs(vectors).max(axis=(1, 2), keepdims=True)
    vectors = vectors / jnp.where(largest > 0, largest, 1)
    return vectors / jnp.maximum(jnp.sqrt(jnp.square(vectors).sum((1, 2), keepdims=True)), 1)


def _advanced(apply: Callable[..., jax.Array], vector: jax.Array, image: Any = None) -> jax.Array:
    """Take one step of power iteration. A zero kernel leaves the vector as it is."""
    (pulled,) = jax.linear_transpose(apply, vector)(
        _unit(apply(vector) if image is None else image)
    )
    return jnp.where(pulled.any(axis=(1, 2), keepdims=True), _unit(pulled), vector)


def _estimate(graph: Graph, p: float, state: State, iterations: int, pairwise: bool) -> Estimate:
    program = read_graph(graph)
    norms = _EstimatedNorms(program, p, state, iterations)
    head = Head(program, norms, examples=1)
    total = jnp.asarray(head.total(), float)
    return Estimate(total, head.pairwise(total) if pairwise else None, norms.after)


@dataclasses.dataclass(frozen=True)
class _Computation:
    """A function that equals any other with the same jaxpr."""

    key: Hashable
    function: Callable[..., Estimate] = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=64)
def _compiled(computation: _Computation) -> Callable[..., Estimate]:
    return computation.function


def _cold(f: Model, x: Any, norm: float) -> Estimate:
    """Estimate in one call, which is compiled once for all weights of the same model."""
    p, graph = check_norm(norm), trace_model(f, x)
    weights = {
        value: array
        for value, array in graph.constants.items()
        if isinstance(array, jax.core.Tracer)
        or (value.ndim and jnp.issubdtype(value.dtype, jnp.floating))
    }
    if not any(isinstance(array, jax.core.Tracer) for array in weights.values()):
        read_graph(graph, products=False)  # Refuses what only the weights' values can show.
    slots, fixed = list(weights), {v: a for v, a in graph.constants.items() if v not in weights}
    graph = dataclasses.replace(graph, constants=fixed)

    @jax.jit
    def compute(arrays: Sequence[jax.Array]) -> Estimate:
        constants = fixed | dict(zip(slots, arrays, strict=True))
        return _estimate(dataclasses.replace(graph, constants=constants), p, {}, 1, pairwise=False)

    traced = compute.trace(list(weights.values()))
    key = signature(traced.jaxpr), jax.tree.structure(traced.out_info)
    return _compiled(_Computation(key, compute))(list(weights.values()))


def penalty(f: Model, x: Any, norm: float = 2, log: bool = False) -> jax.Array:
    """Estimate the product of `f`'s layer norms, differentiably in the weights.

    It works under `jit` and `grad`, and holds no state: each call converges from scratch. A
    training loop is faster with `warm_start` and `estimate`.

    Args:
      f: any model that `upper_bound` accepts.
      x: a batch. Only its shape and its type count.
      norm: p, from 1 to `math.inf`.
      log: return the product's logarithm, which cannot overflow.

    >>> jax.grad(lambda w: penalty(lambda x: x @ w, np.zeros((1, 2))))(jnp.array([[3.0], [4.0]]))
    Array([[0.6],
           [0.8]], dtype=float32)
    """
    log_constant = _cold(f, x, norm).log_constant
    return log_constant if log else jnp.exp(log_constant)


def warm_start(f: Model, x: Any, norm: float = 2) -> State:
    """Return the converged state with which to call `estimate` for the first time."""
    return _cold(f, x, norm).state


def estimate(
    f: Model, x: Any, norm: float, state: State, *, pairwise: bool = True, iterations: int = 1
) -> Estimate:
    """Estimate `f`'s constants inside a training step, continuing power iteration from `state`.

    >>> f, x = lambda x: x @ jnp.array([[3.0, 0.0], [0.0, 4.0]]), np.zeros((1, 2))
    >>> found = estimate(f, x, 2, warm_start(f, x))
    >>> round(math.exp(found.log_constant), 4), found.pairwise.round(4).tolist()
    (4.0, [[0.0, 5.0], [5.0, 0.0]])
    """
    iterations = check_count("iterations", iterations)
    return _estimate(trace_model(f, x), check_norm(norm), state, iterations, pairwise)
