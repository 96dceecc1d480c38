"""Names for layers, as close to those in the user's source as the file allows."""

import re
from collections.abc import Container

import onnx

_LONGEST = 80


def layer_name(node: onnx.NodeProto, index: int, weights: Container[str] = ()) -> str:
    """Return a readable name for the `index`-th node of a graph.

    >>> layer_name(onnx.helper.make_node("Conv", ["x"], ["y"], "/layer1/layer1.0/conv1/Conv"), 0)
    'layer1.0.conv1'
    >>> layer_name(onnx.helper.make_node("Relu", ["x"], ["y"]), 7)
    'Relu_7'
    """
    name = _owner(node, weights) or _module(node) or _keras_layer(node)
    name = name or node.name.removeprefix("node_")
    # The name goes into tables and messages: keep it to one line, free of control characters.
    return re.sub(r"[^\w./:\[\]-]+", "_", name)[-_LONGEST:] or f"{node.op_type}_{index}"


def _owner(node: onnx.NodeProto, weights: Container[str]) -> str:
    """Return the PyTorch module that owns the node's weight."""
    names = [name for name in node.input if name in weights and name.endswith(".weight")]
    return names[0].removesuffix(".weight") if names else ""


def _module(node: onnx.NodeProto) -> str:
    """Return the PyTorch module that ran the node."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":  # Such as "['', 'a', 'a.0', 'relu']".
            *modules, operation = re.findall("'([^']*)'", entry.value) or [""]
            return "/".join(filter(None, [*modules[-1:], operation]))
    if not node.name.startswith("/"):
        return ""
    # The older exporter writes "/a/a.0/conv/Conv", and repeats the name of a container.
    *modules, operation = node.name[1:].split("/")
    path = [
        a for a, b in zip(modules, [*modules[1:], ""], strict=False) if not b.startswith(f"{a}.")
    ]
    own_module = path and node.op_type in ("Conv", "Gemm", "MatMul")
    return "/".join(filter(None, [".".join(path), "" if own_module else operation]))


def _keras_layer(node: onnx.NodeProto) -> str:
    """Return the layer in tf2onnx's "model/layer/operation", without the noise around it."""
    # A convolution fused with its batch norm loses its name, which its kernel keeps.
    fused = [name.split("/merged_input")[0] for name in node.input if "/merged_input" in name]
    parts = [*fused, node.name][0].split("/")
    return "/".join(part for part in parts[1:-1] if part != "batchnorm")
