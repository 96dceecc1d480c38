"""One function transformation that swaps slow primitives for fast equivalents."""

import enum
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lipjax.execution import devices, kernels, planning
from lipjax.execution.graph import Graph, Model, Node, Value, primal, trace
from lipjax.execution.transforms import Axis

_ELEMENTWISE = {"abs", "add", "div", "logistic", "max", "min", "mul", "neg", "sub", "tanh"}
_ROUGH_WIDTH = 64  # Narrower dense layers are too cheap to be worth a rough derivative.


class Purpose(enum.Enum):
    """What a model is run for, which decides how far it may be rewritten."""

    VERDICT = "the same sums as the model's, at full precision"
    TRAINING = "the same values and derivatives, up to float32 rounding"
    ROUGH_TRAINING = "as for training, but wide dense layers in bfloat16 where that is faster"
    SEARCH = "the same values; the input's derivative only, in bfloat16 where that is faster"


def tuned(f: Model, *, bfloat16: bool = False) -> Model:
    """Return `f` with kernels that avoid the cliffs of XLA's CPU back end.

    Values and reverse-mode derivatives are `f`'s, up to rounding. Call it under `jax.jit`.
    On an accelerator, where the native kernels are right, this is `f` itself. With `bfloat16`,
    which is for training only, wide dense layers run in that type on CPUs that have it.

    >>> f = lambda x: lax.conv(x, jnp.ones((1, 1, 3, 3)), (1, 1), "SAME")
    >>> jax.jit(tuned(f))(jnp.ones((1, 1, 2, 2))).tolist()
    [[[[4.0, 4.0], [4.0, 4.0]]]]
    """
    if not devices.on_cpu():
        return f
    purpose = Purpose.ROUGH_TRAINING if bfloat16 else Purpose.TRAINING
    return lambda x: evaluate(trace(f, x.shape, x.dtype, keep_derivatives=True), x, purpose)


def compile_tuned(function: Callable, **options: Any) -> Any:
    """Return `jax.jit(function)`, with the compiler settings that the tuned kernels like best."""
    # By default XLA drops optimisation barriers before it fuses loops, and uses 256-bit vectors.
    settings = {
        "xla_disable_hlo_passes": "cse_barrier_expander",
        "xla_cpu_prefer_vector_width": 512,
    }
    return jax.jit(function, compiler_options=settings if devices.on_cpu() else None, **options)


def evaluate(graph: Graph, x: Array, purpose: Purpose) -> Array:
    """Evaluate `graph` at `x` with the fastest kernels that `purpose` allows."""
    evaluation = _Evaluation(graph, x, purpose)
    for node in graph.nodes:
        evaluation.run(node)
    return evaluation.arrays[graph.output]


class _Evaluation:
    """The arrays of one pass. Images also stay in the kernels' layout from layer to layer.

    Whatever is computed in both layouts, or before a pooling and again after it, is dropped by
    the compiler where nothing reads it.
    """

    def __init__(self, graph: Graph, x: Array, purpose: Purpose) -> None:
        self.graph, self.purpose = graph, purpose
        self.arrays: dict[Value, Any] = {**graph.constants, graph.input: x}
        self.laid_out: dict[Value, tuple[tuple[int, ...], Array]] = {}
        is_rough = purpose is Purpose.SEARCH and kernels.has_fast_bfloat16()
        self.product = kernels.search_product if is_rough else kernels.exact_product

    def run(self, node: Node) -> None:
        if not (devices.on_cpu() and self._rewritten(node)):
            exact = self.purpose is Purpose.VERDICT and "precision" in node.params
            changes = {"precision": (lax.Precision.HIGHEST,) * 2} if exact else {}
            results = node.apply(*(self.arrays[value] for value in node.inputs), **changes)
            self.arrays.update(zip(node.outputs, results, strict=True))

    def _rewritten(self, node: Node) -> bool:
        if node.op == "gather":
            return self._permutation(node)
        types = {value.dtype for value in node.inputs + node.outputs}
        if types not in ({np.dtype("float32")}, {np.dtype("float64")}):
            return False
        rules = {
            "conv_general_dilated": self._convolution,
            "dot_general": self._dense,
            "reduce_window_max": self._max_pool,
        }
        return rules.get(node.op, self._elementwise)(node)

    def _read(self, value: Value, order: tuple[int, ...]) -> Array:
        held, array = self.laid_out.get(value, (None, None))
        if array is not None and held == order:
            return array
        return jnp.transpose(self.arrays[value], order) if value.ndim else self.arrays[value]

    def _write(self, node: Node, order: tuple[int, ...], array: Array) -> bool:
        self.laid_out[node.outputs[0]] = order, array
        self.arrays[node.outputs[0]] = array.transpose(np.argsort(order).tolist())
        return True

    def _elementwise(self, node: Node) -> bool:
        order = next((self.laid_out[v][0] for v in node.inputs if v in self.laid_out), None)
        if order is None or (function := _elementwise_function(node)) is None:
            return False
        return self._write(node, order, function(*(self._read(v, order) for v in node.inputs)))

    def _convolution(self, node: Node) -> bool:
        params, (image, weights) = node.params, node.inputs
        if image.ndim != 4 or params["batch_group_count"] > 1 or max(params["lhs_dilation"]) > 1:
            return False
        if weights in self.graph.varying:
            return False
        source, taps, result = ((*spec[2:], *spec[:2]) for spec in params["dimension_numbers"])
        x, kernel = self._read(image, source), self._read(weights, taps).mT
        settings = params["window_strides"], params["rhs_dilation"], params["padding"]
        rows, columns = map(Axis, x.shape[:2], kernel.shape[:2], *settings)
        conv = planning.Convolution(
            (rows, columns), x.shape[2], x.shape[3], kernel.shape[3], params["feature_group_count"]
        )
        best = planning.fastest(
            conv,
            direct=self.purpose is Purpose.VERDICT,
            fixed_weights=self.purpose in (Purpose.VERDICT, Purpose.SEARCH),
        )
        if best is None or not all(image.shape + weights.shape):
            return False
        return self._write(node, result, best(x, kernel, conv.axes, self.product))

    def _dense(self, node: Node) -> bool:
        x, weights = node.inputs
        (left, right), batches = node.params["dimension_numbers"]
        is_layer = weights.ndim == 2 and tuple(left) == (x.ndim - 1,) and not batches[0]
        if not is_layer or weights in self.graph.varying or min(weights.shape) < _ROUGH_WIDTH:
            return False
        matrix = jnp.moveaxis(self.arrays[weights], right[0], 0)
        rows = self.arrays[x].reshape(-1, len(matrix))
        if self.purpose is Purpose.ROUGH_TRAINING:
            result = kernels.rough_matmul(rows, matrix)
        elif self.product is kernels.search_product:
            result = self.product(rows, matrix, False)
        else:
            return False
        self.arrays[node.outputs[0]] = result.reshape(node.outputs[0].shape)
        return True

    def _permutation(self, node: Node) -> bool:
        (x, indices), numbers = node.inputs, node.params["dimension_numbers"]
        order = self.arrays[indices]
        if numbers != lax.GatherDimensionNumbers((0, 2), (1,), (1,)) or x.ndim != 3:
            return False
        if node.outputs[0].shape != x.shape or not isinstance(order, np.ndarray):
            return False
        if not np.array_equal(np.sort(order := order.ravel()), np.arange(x.shape[1])):
            return False
        self.arrays[node.outputs[0]] = kernels.permute(self.arrays[x], order, np.argsort(order))
        return True

    def _max_pool(self, node: Node) -> bool:
        params, value = node.params, node.inputs[0]
        window = tuple(params["window_dimensions"])
        pooled = [axis for axis, size in enumerate(window) if size > 1]
        is_tiling = window == tuple(params["window_strides"]) and not np.any(params["padding"])
        is_plain = max(*params["base_dilation"], *params["window_dilation"]) == 1
        if not (value.ndim == 4 and len(pooled) == 2 and is_tiling and is_plain):
            return False
        if math.prod(window) > 16 or not all(node.outputs[0].shape):
            return False
        order = (*pooled, *(axis for axis in range(4) if axis not in pooled))
        rows, columns = (node.outputs[0].shape[axis] * window[axis] for axis in pooled)
        value, later = self._before_monotone_steps(value, order)
        x = self._read(value, order)[:rows, :columns]
        x = kernels.max_pool(x, (window[pooled[0]], window[pooled[1]]))
        for step in reversed(later):
            x = step(x)
        return self._write(node, order, x)

    def _before_monotone_steps(
        self, value: Value, order: tuple[int, ...]
    ) -> tuple[Value, list[Callable[[Array], Array]]]:
        """Step back over ReLUs and biases, which are cheaper after a max-pool and the same."""
        later: list[Callable[[Array], Array]] = []
        while (node := self.graph.producers.get(value)) and len(self.graph.consumers[value]) == 1:
            if _is_relu(node):
                later.append(jax.nn.relu)
            elif node.op == "add" and _is_bias(node, order):
                later.append(self._read(node.inputs[1], order).__add__)
            else:
                break
            value = node.inputs[0]
        return value, later


def _is_bias(node: Node, order: tuple[int, ...]) -> bool:
    x, bias = node.inputs
    is_flat = bias.ndim == 4 and bias.shape[order[0]] == bias.shape[order[1]] == 1
    return is_flat and x.shape == node.outputs[0].shape


def _is_relu(node: Node) -> bool:
    """Say whether this is `jax.nn.relu`: its derivative rule, around a maximum with zero."""
    if node.op != "custom_jvp_call" or (body := primal(node)) is None:
        return False
    source = node.params["jvp_jaxpr_fun"].debug_info.func_src_info
    return (
        "jax/_src/" in source.replace("\\", "/")
        and [inner.op for inner in body.nodes] == ["max"]
        and [np.array_equal(constant, 0) for constant in body.constants.values()] == [True]
    )


def _elementwise_function(node: Node) -> Callable[..., Array] | None:
    if node.op in _ELEMENTWISE:
        return lambda *arrays: node.apply(*arrays)[0]
    return jax.nn.relu if _is_relu(node) else None
