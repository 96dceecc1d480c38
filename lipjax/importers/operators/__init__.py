"""The table from ONNX operator to converter. A new operator is one entry here."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from lipjax.importers.operators import elementwise as ew
from lipjax.importers.operators import layers, rows, shapes, windows

OLDEST_OPSET = 9
NEWEST_OPSET = 29
"""The converters were checked against every version of their operators up to this opset."""

CONTEXT = ("xp", "opset", "outputs")
"""The keywords of a converter that are not attributes."""


@dataclasses.dataclass(frozen=True)
class Operator:
    """A converter (see `roles`), and a test of whether it suits any batch size (see `rows`)."""

    convert: Callable[..., Any]
    keeps_rows: rows.Test = rows.never

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.convert)

    @property
    def attributes(self) -> set[str]:
        """The names of the attributes that the converter honours."""
        return set(self.signature.parameters) - set(CONTEXT)

    def role(self, position: int) -> Any:
        """Return the annotation of an input."""
        inputs = [p for p in self.signature.parameters.values() if p.kind != p.KEYWORD_ONLY]
        return inputs[min(position, len(inputs) - 1)].annotation


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": ew.unary("abs"),
    "Add": ew.chained("add"),
    "And": ew.chained("logical_and"),
    "Cast": ew.cast,
    "Ceil": ew.unary("ceil"),
    "Celu": ew.celu,
    "Clip": ew.clip,
    "Div": ew.divide,
    "Elu": ew.elu,
    "Equal": ew.chained("equal"),
    "Erf": ew.activation(jax.lax.erf),
    "Exp": ew.unary("exp"),
    "Floor": ew.unary("floor"),
    "Gelu": ew.gelu,
    "Greater": ew.chained("greater"),
    "GreaterOrEqual": ew.chained("greater_equal"),
    "HardSigmoid": ew.hard_sigmoid,
    "HardSwish": ew.activation(jax.nn.hard_swish),
    "Identity": shapes.identity,
    "LeakyRelu": ew.leaky_relu,
    "Less": ew.chained("less"),
    "LessOrEqual": ew.chained("less_equal"),
    "Log": ew.unary("log"),
    "Max": ew.chained("maximum"),
    "Mean": ew.mean,
    "Min": ew.chained("minimum"),
    "Mish": ew.activation(jax.nn.mish),
    "Mod": ew.mod,
    "Mul": ew.chained("multiply"),
    "Neg": ew.unary("negative"),
    "Not": ew.unary("logical_not"),
    "Or": ew.chained("logical_or"),
    "Pow": ew.power,
    "PRelu": ew.prelu,
    "Reciprocal": ew.unary("reciprocal"),
    "Relu": ew.activation(jax.nn.relu),
    "Selu": ew.selu,
    "Sigmoid": ew.activation(jax.nn.sigmoid),
    "Softplus": ew.activation(jax.nn.softplus),
    "Softsign": ew.activation(jax.nn.soft_sign),
    "Sqrt": ew.unary("sqrt"),
    "Sub": ew.chained("subtract"),
    "Sum": ew.chained("add"),
    "Swish": ew.swish,
    "Tanh": ew.unary("tanh"),
    "Where": ew.where,
}

OPERATORS: dict[str, Operator] = {
    **{name: Operator(convert, rows.broadcast) for name, convert in _ELEMENTWISE.items()},
    "AveragePool": Operator(windows.average_pool, rows.first),
    "BatchNormalization": Operator(layers.batch_norm, rows.first),
    "CastLike": Operator(ew.cast_like, rows.first),
    "Concat": Operator(shapes.concat, rows.concat),
    "ConstantOfShape": Operator(shapes.constant_of_shape),
    "Conv": Operator(windows.conv, rows.first),
    "DepthToSpace": Operator(shapes.depth_to_space, rows.first),
    "Dropout": Operator(ew.dropout, rows.first),
    "Expand": Operator(shapes.expand),
    "Flatten": Operator(shapes.flatten),
    "Gather": Operator(shapes.gather, rows.along_axis),
    "Gemm": Operator(layers.gemm, rows.gemm),
    "GlobalAveragePool": Operator(windows.global_average_pool, rows.first),
    "GlobalMaxPool": Operator(windows.global_max_pool, rows.first),
    "InstanceNormalization": Operator(layers.instance_norm, rows.first),
    "LayerNormalization": Operator(layers.layer_norm, rows.layer_norm),
    "LogSoftmax": Operator(layers.softmax(jax.nn.log_softmax), rows.along_axis),
    "MatMul": Operator(layers.matmul, rows.matmul),
    "MaxPool": Operator(windows.max_pool, rows.first),
    "Pad": Operator(shapes.pad, rows.pad),
    "Range": Operator(shapes.arange),
    "ReduceMax": Operator(layers.reduction("max"), rows.reduction),
    "ReduceMean": Operator(layers.reduction("mean"), rows.reduction),
    "ReduceMin": Operator(layers.reduction("min"), rows.reduction),
    "ReduceProd": Operator(layers.reduction("prod"), rows.reduction),
    "ReduceSum": Operator(layers.reduction("sum"), rows.reduction),
    "Reshape": Operator(shapes.reshape),
    "Shape": Operator(shapes.shape),
    "Size": Operator(shapes.size),
    "Slice": Operator(shapes.slice_, rows.slice_),
    "Softmax": Operator(layers.softmax(jax.nn.softmax), rows.along_axis),
    "SpaceToDepth": Operator(shapes.space_to_depth, rows.first),
    "Split": Operator(shapes.split, rows.along_axis),
    "Squeeze": Operator(shapes.squeeze),
    "Tile": Operator(shapes.tile, rows.tile),
    "Transpose": Operator(shapes.transpose, rows.transpose),
    "Unsqueeze": Operator(shapes.unsqueeze),
}
