"""Inlining a model's local functions."""

from collections.abc import Hashable, Iterable, Mapping

import onnx
import onnx.inliner

_Attributes = Mapping[str, onnx.AttributeProto]


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` with each call replaced by its function's body. It may change `model`."""
    if any(function.attribute_proto for function in model.functions):
        _apply_defaults(model)
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def _apply_defaults(model: onnx.ModelProto) -> None:
    """Point each call at a copy of its function in which every attribute has its value.

    onnx's inliner ignores a function's default attributes, so its operators would take their own.
    """
    originals = {(f.domain, f.name, f.overload): f for f in model.functions}
    overloads: dict[Hashable, str] = {}
    prefix = max((function.overload for function in model.functions), key=len) + "_"

    def redirect(nodes: Iterable[onnx.NodeProto]) -> None:
        for node in nodes:
            if function := originals.get(key := (node.domain, node.op_type, node.overload)):
                values = {a.name: a for a in [*function.attribute_proto, *node.attribute]}
                call = key, *(attribute.SerializeToString() for attribute in values.values())
                if call not in overloads:
                    copy = model.functions.add()
                    copy.CopyFrom(function)
                    copy.overload = overloads[call] = f"{prefix}{len(overloads)}"
                    for inner in copy.node:
                        _resolve(inner, values)
                    redirect(copy.node)
                node.overload = overloads[call]

    redirect(model.graph.node)


def _resolve(node: onnx.NodeProto, values: _Attributes) -> None:
    """Replace references to the function's attributes. One with no value is left out."""
    for attribute in list(node.attribute):
        name, reference = attribute.name, attribute.ref_attr_name
        if reference and reference in values:
            attribute.CopyFrom(values[reference])
            attribute.name = name
        elif reference:
            node.attribute.remove(attribute)
