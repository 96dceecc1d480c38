"""A classifier's logits, whether or not it ends in a softmax."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from lipjax.errors import InputError
from lipjax.execution.graph import Graph, Model, Node, Value, trace


def as_logits(f: Model) -> Model:
    """Return the model of `f`'s logits, of shape (examples, classes).

    A final softmax or log-softmax over the classes, or the sigmoid of a single output, is
    stripped: it changes no prediction, and it hides the margins. A single logit z becomes the
    two logits (0, z).

    >>> import jax
    >>> as_logits(jax.nn.sigmoid)(np.array([[3.0]], "float32")).tolist()
    [[0.0, 3.0]]
    """

    def logits(x: Any) -> Any:
        graph = trace(f, x.shape, x.dtype, keep_derivatives=True)
        rows = _rows(graph.output, len(x))
        z = graph.ending_at(_before_squashing(graph, rows))(x).reshape(rows)
        return jnp.concatenate([jnp.zeros_like(z), z], axis=1) if rows[1] == 1 else z

    return logits


def _rows(output: Value, count: int) -> tuple[int, int]:
    shape = output.shape
    is_float = jnp.issubdtype(output.dtype, jnp.floating)
    if not is_float or shape[:1] != (count,) or sum(size != 1 for size in shape[1:]) > 1:
        raise InputError(
            f"A classifier must return float scores of shape (examples, classes), but for {count} "
            f"examples this one returns {output.dtype} of shape {shape}. Pass a model of logits."
        )
    return count, math.prod(shape[1:])


def _before_squashing(graph: Graph, rows: tuple[int, int]) -> Value:
    """Return the last value that has the output's predictions and is not squashed."""
    value = graph.output
    while (inner := _squashed(graph, _unreshaped(graph, value), rows)) is not None:
        value = inner
        if rows[1] == 1:  # The threshold is ½ after a sigmoid and 0 before it: strip one only.
            break
    return value


def _squashed(graph: Graph, value: Value, rows: tuple[int, int]) -> Value | None:
    if rows[1] == 1:
        node = _made_by(graph, value, "logistic")
        return node.inputs[0] if node else None
    if log := _made_by(graph, value, "log"):
        return _softmax_input(graph, _unreshaped(graph, log.inputs[0]), rows)
    if (node := _made_by(graph, value, "sub")) and _is_log_sum_exp(graph, node, rows):
        return _unshifted(graph, node.inputs[0], rows)
    return _softmax_input(graph, value, rows)


def _softmax_input(graph: Graph, value: Value, rows: tuple[int, int]) -> Value | None:
    node = _made_by(graph, value, "div")
    exp = node and _made_by(graph, node.inputs[0], "exp")
    if node and exp and _summed_exponents(graph, node.inputs[1], rows) is exp.inputs[0]:
        return _unshifted(graph, exp.inputs[0], rows)
    return None


def _summed_exponents(graph: Graph, value: Value, rows: tuple[int, int]) -> Value | None:
    """Return z, if `value` is each example's sum of exp(z)."""
    terms = _reduced(graph, value, "reduce_sum", rows)
    exp = terms and _made_by(graph, terms, "exp")
    return exp.inputs[0] if exp else None


def _is_log_sum_exp(graph: Graph, difference: Node, rows: tuple[int, int]) -> bool:
    log = _made_by(graph, _unreshaped(graph, difference.inputs[1]), "log")
    if log is None or not _is_column(difference.inputs[1], rows):
        return False
    return _summed_exponents(graph, log.inputs[0], rows) is difference.inputs[0]


def _unshifted(graph: Graph, value: Value, rows: tuple[int, int]) -> Value:
    """Undo the subtraction of each row's maximum, which a stable softmax starts with."""
    node = _made_by(graph, value, "sub")
    is_shift = node and _reduced(graph, node.inputs[1], "reduce_max", rows) is node.inputs[0]
    return node.inputs[0] if node and is_shift else value


def _reduced(graph: Graph, value: Value, op: str, rows: tuple[int, int]) -> Value | None:
    """Return the scores of which `value` holds one reduction per example, if it does."""
    if not _is_column(value, rows):
        return None
    value = _unreshaped(graph, value)
    if (node := _made_by(graph, value, "max")) and _is_minus_infinity(graph, node.inputs[0]):
        value = node.inputs[1]
    node = _made_by(graph, value, op)
    if node is None or math.prod(node.inputs[0].shape) != math.prod(rows):
        return None
    over_classes = _is_column(value, rows) and node.inputs[0].shape[0] == rows[0]
    return node.inputs[0] if over_classes and (0 not in node.params["axes"]) else None


def _is_column(value: Value, rows: tuple[int, int]) -> bool:
    return value.shape[:1] == rows[:1] and math.prod(value.shape) == rows[0]


def _is_minus_infinity(graph: Graph, value: Value) -> bool:
    constant = graph.constants.get(value)
    return isinstance(constant, np.ndarray) and bool(np.all(constant == -np.inf))


def _made_by(graph: Graph, value: Value, op: str) -> Node | None:
    node = graph.producers.get(value)
    return node if node and node.op == op else None


def _unreshaped(graph: Graph, value: Value) -> Value:
    """Step back over operations that keep every element, in the same order."""
    while node := graph.producers.get(value):
        source = node.inputs[0] if node.inputs else None
        keeps_order = node.op in {"squeeze", "broadcast_in_dim", "stop_gradient", "copy"} or (
            node.op == "reshape" and node.params["dimensions"] is None
        )
        if not (source and keeps_order and math.prod(source.shape) == math.prod(value.shape)):
            break
        value = source
    return value
