"""The converters against the `onnx` package's own node tests and schemas."""

import collections
import functools
import importlib
import warnings
from pathlib import Path

import jax
import numpy as np
import onnx
import onnx.backend.test.case.node as node_cases
import pytest

from lipjax.errors import InputError
from lipjax.importers import reading
from lipjax.importers.operators import NEWEST_OPSET, OLDEST_OPSET, OPERATORS

MODULES = {
    "And": "and_",
    "BatchNormalization": "batch_normalization",
    "GreaterOrEqual": "greater_or_equal",
    "InstanceNormalization": "instance_normalization",
    "LessOrEqual": "less_or_equal",
    "Not": "not_",
    "Or": "or_",
    "Range": "rangeop",
}
PLAIN_TYPES = {
    getattr(onnx.TensorProto, name)
    for name in onnx.TensorProto.DataType.keys()  # noqa: SIM118
    if name in ("FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "BOOL")
    or name.removeprefix("U") in ("INT8", "INT16", "INT32", "INT64")
}


@functools.cache
def cases(op):
    # Importing a module makes its cases; `collect_testcases` would make every operator's.
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module(f"{node_cases.__name__}.{MODULES.get(op, op.lower())}")
    return [
        case
        for case in node_cases._NodeTestCases
        if [node.op_type for node in case.model.graph.node] == [op] and "expanded" not in case.name
    ]


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def refusal(case):
    """Return the words with which a case must be refused, or None if it must pass."""
    graph = case.model.graph
    if "training" in case.name:
        return "training mode"
    if "argmax" in case.name:
        return "the output 'z'"
    if any(v.type.tensor_type.elem_type not in PLAIN_TYPES for v in [*graph.input, *graph.output]):
        return "element type"
    return None


def prepare(case):
    """Return the weights of a case, with its inputs among them, and a function of them."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    for entry in model.opset_import:  # A case states the opset that last changed its operator.
        entry.version = max(entry.version, OLDEST_OPSET)
    for info, value in zip(model.graph.input, case.data_sets[0][0], strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(as_array(value), info.name))
    contents = reading.read(model, [value.name for value in model.graph.output], Path())
    return contents.weights, contents.program.run


def holds_tensors(case):
    return all(value.type.HasField("tensor_type") for value in case.model.graph.input)


@pytest.mark.parametrize("op", sorted([*OPERATORS, "Constant"]))
def test_node_tests_of_the_onnx_package(op):
    chosen = [case for case in cases(op) if holds_tensors(case)]
    passing = [case for case in chosen if not refusal(case)]
    assert passing
    with jax.enable_x64():
        weights, runs = zip(*map(prepare, passing), strict=True)
        results = jax.jit(lambda ws: [run(w) for run, w in zip(runs, ws, strict=True)])(weights)
        for case in filter(refusal, chosen):
            with pytest.raises(InputError, match=refusal(case)):  # noqa: PT012
                arrays, run = prepare(case)
                jax.eval_shape(run, arrays)
    for case, outputs in zip(passing, results, strict=True):
        for got, wanted in zip(outputs, map(as_array, case.data_sets[0][1]), strict=True):
            half = wanted.dtype.name in ("float16", "bfloat16")
            dtype = np.float32 if half else wanted.dtype
            assert (got.shape, got.dtype) == (wanted.shape, dtype), case.name
            rtol = float(jax.numpy.finfo(wanted.dtype).eps) if half else case.rtol
            np.testing.assert_allclose(
                got, wanted.astype(dtype), rtol=rtol, atol=1e-6, err_msg=case.name
            )


def test_every_attribute_of_every_opset_is_a_parameter():
    newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
    missing = collections.defaultdict(set)
    for op, operator in OPERATORS.items():
        for opset in range(OLDEST_OPSET, newest + 1):
            if not onnx.defs.has(op, opset):
                continue
            attributes = onnx.defs.get_schema(op, opset).attributes
            missing[op] |= set(attributes) - operator.attributes
            # ...and a parameter without a default always gets a value.
            given = {name for name, a in attributes.items() if a.required or a.default_value.type}
            missing[op] |= {
                p.name
                for p in operator.signature.parameters.values()
                if p.kind == p.KEYWORD_ONLY and p.default is p.empty
            } & operator.attributes - given
    assert {op: names for op, names in missing.items() if names} == {}


def test_the_manual_lists_exactly_the_supported_operators():
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text()
    table = page.split("## Operators")[1].split("\n\n")[1]
    listed = [name for row in table.splitlines()[2:] for name in row.split("|")[2].split(",")]
    assert sorted(map(str.strip, listed)) == sorted([*OPERATORS, "Constant"])
