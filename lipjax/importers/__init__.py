"""Models from other frameworks, as plain JAX functions."""

from lipjax.importers.model import OnnxModel, load_onnx

__all__ = ["OnnxModel", "load_onnx"]
