"""An ONNX file as a checked list of steps, with its constants."""

import collections
import dataclasses
import functools
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from lipjax.errors import InputError
from lipjax.importers import functions, limits, tensors
from lipjax.importers.names import layer_name
from lipjax.importers.operators import NEWEST_OPSET, OLDEST_OPSET, OPERATORS
from lipjax.importers.program import Program, Step

_STANDARD = ("", "ai.onnx")
_NUMBER_TYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a model holds. `files` are the external files that the weights came from."""

    program: Program
    weights: dict[str, np.ndarray]
    files: list[Path]


def parse(path: Path) -> onnx.ModelProto:
    """Return the model in a file, with its functions inlined and its weights not yet read."""
    if not path.is_file():
        raise InputError("it is not a file" if path.exists() else "there is no such file")
    if path.stat().st_size >= limits.FILE_BYTES:
        raise InputError(
            f"it is past the limit of {limits.FILE_BYTES:,} bytes. Use external weights"
        )
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output or not model.opset_import:
        raise InputError(
            f"its {path.stat().st_size:,} bytes are not an ONNX model, or are one that is damaged "
            "or cut short. Copy or export it again (torch.onnx.export, tf2onnx)"
        )
    if _node_count(model) > limits.NODES:
        raise InputError(f"it is past the limit of {limits.NODES:,} nodes")
    return functions.inlined(model)


def _node_count(model: onnx.ModelProto) -> int:
    bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}

    def count(nodes: Iterable[onnx.NodeProto]) -> int:
        nested = [a.g.node for node in nodes for a in node.attribute if a.HasField("g")]
        return sum(size((n.domain, n.op_type, n.overload)) for n in nodes) + sum(map(count, nested))

    @functools.cache
    def size(key: tuple[str, str, str]) -> int:
        return 1 + count(bodies.get(key, ()))

    return count(model.graph.node)


def read(model: onnx.ModelProto, outputs: Sequence[str], folder: Path) -> Contents:
    """Return the part of `model` that computes `outputs`. External weights lie in `folder`."""
    opset, nodes = _opset(model), _needed_nodes(model.graph, outputs)
    _check_support(nodes, opset)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    stored |= {node.output[0]: _constant(node) for node in nodes if node.op_type == "Constant"}
    used = dict.fromkeys([*(name for node in nodes for name in node.input), *outputs])
    stored = {name: stored[name] for name in used if name in stored}
    constants = tensors.read_tensors(stored, folder)
    steps = [
        _step(node, index, opset, folder, stored)
        for index, node in enumerate(nodes)
        if node.op_type != "Constant"
    ]
    inputs = [value.name for value in model.graph.input if value.name not in stored]
    program, weights = Program.build(steps, constants, inputs, outputs)
    return Contents(program, weights, tensors.external_files(stored.values(), folder))


def _needed_nodes(graph: onnx.GraphProto, outputs: Sequence[str]) -> list[onnx.NodeProto]:
    """Return the nodes that `outputs` depend on, in order."""
    needed, kept = set(outputs), []
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            needed.update(filter(None, node.input))
            kept.append(node)
    return kept[::-1]


def _opset(model: onnx.ModelProto) -> int:
    # A file that imports no standard opset is refused for its operators, which says more.
    versions = [entry.version for entry in model.opset_import if entry.domain in _STANDARD]
    newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
    opset = max(versions, default=newest)
    if not OLDEST_OPSET <= opset <= newest:
        raise InputError(
            f"it uses opset {opset}, and opsets {OLDEST_OPSET} to {newest} are supported. Export "
            "it with one of those, or convert it with onnx.version_converter"
        )
    return opset


def _check_support(nodes: Sequence[onnx.NodeProto], opset: int) -> None:
    refused = collections.defaultdict(list)
    for index, node in enumerate(nodes):
        for what in _unsupported(node):
            refused[what].append(layer_name(node, index))
    if refused:
        listed = ", ".join(
            f"{what} (at '{layers[0]}'" + (f" and {len(layers) - 1} more)" if layers[1:] else ")")
            for what, layers in sorted(refused.items())
        )
        raise InputError(
            f"it uses unsupported operators: {listed}. Export the classifier in floating point "
            "and without these steps; docs/onnx.md lists the supported operators"
        )
    context = onnx.checker.C.CheckerContext()
    context.ir_version = onnx.IR_VERSION
    context.opset_imports = {"": opset}
    for node in nodes:
        node.domain = ""
        if node.op_type != "Constant":  # The checker would seek its external data elsewhere.
            onnx.checker.check_node(node, context)


def _unsupported(node: onnx.NodeProto) -> list[str]:
    if node.domain not in _STANDARD:
        return [f"{node.domain}.{node.op_type}"]
    if node.op_type == "Constant":
        honoured = {"value", *_NUMBER_TYPES}
    elif node.op_type in OPERATORS:
        honoured = OPERATORS[node.op_type].attributes
    else:
        return [node.op_type]
    return [f"{node.op_type} with {a.name}" for a in node.attribute if a.name not in honoured]


def _constant(node: onnx.NodeProto) -> onnx.TensorProto:
    (attribute,) = node.attribute
    if attribute.name == "value":
        return attribute.t
    value = onnx.helper.get_attribute_value(attribute)
    return onnx.numpy_helper.from_array(np.array(value, _NUMBER_TYPES[attribute.name]))


def _step(
    node: onnx.NodeProto, index: int, opset: int, folder: Path, stored: Container[str]
) -> Step:
    def value(attribute: onnx.AttributeProto) -> Any:
        item = onnx.helper.get_attribute_value(attribute)
        if isinstance(item, onnx.TensorProto):
            return tensors.read_tensors({"": item}, folder)[""]
        return item.decode() if isinstance(item, bytes) else item

    # Defaults come from the schema: they are float32 numbers, and some differ between opsets.
    schema = onnx.defs.get_schema(node.op_type, opset)
    defaults = [a.default_value for a in schema.attributes.values() if a.default_value.type]
    keywords = {attribute.name: value(attribute) for attribute in [*defaults, *node.attribute]}
    outputs = list(node.output)
    while not outputs[-1]:
        outputs.pop()
    name = layer_name(node, index, weights=stored)
    return Step(node.op_type, name, tuple(node.input), tuple(outputs), keywords, opset)
