"""An ONNX model as a JAX function of a batch."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx

from lipjax.errors import InputError
from lipjax.importers import fixed_batch, limits, reading, tensors
from lipjax.importers.program import Program

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class OnnxModel:
    """A function of a batch of any length, and a pytree whose leaves are the weights.

    Attributes:
      weights: the arrays of the model, by their names in the file.
      input_shape: the shape of one example, with None for a size that is free.
      stored_dtype: the type of the input in the file.
      files: the model's file, then the external files that its weights came from.
    """

    weights: dict[str, jax.Array]
    input_shape: tuple[int | None, ...] = dataclasses.field(metadata=_STATIC)
    stored_dtype: np.dtype = dataclasses.field(metadata=_STATIC)
    files: tuple[Path, ...] = dataclasses.field(metadata=_STATIC)
    # The batch size in the file: (None,) if it is free, () if the input has no such axis.
    _batch_shape: tuple[int | None, ...] = dataclasses.field(metadata=_STATIC)
    _program: Program = dataclasses.field(metadata=_STATIC)

    @property
    def input_dtype(self) -> np.dtype:
        """The type that the model computes in: float32, or float64 if it and JAX both use that."""
        return jax.dtypes.canonicalize_dtype(tensors.widened(self.stored_dtype))

    def __call__(self, x: Any) -> jax.Array:
        x = x if isinstance(x, jax.Array) else np.asarray(x)
        if x.ndim != 1 + len(self.input_shape) or any(
            wanted not in (None, size)
            for wanted, size in zip(self.input_shape, x.shape[1:], strict=True)
        ):
            raise InputError(
                f"{self.files[0].name} takes a batch of examples of shape {self.input_shape}, "
                f"but got an array of shape {x.shape}. Reshape or transpose the data to match."
            )
        with _explained(f"Cannot run {self.files[0].name}"):
            for name, weight in self.weights.items():
                if jax.dtypes.canonicalize_dtype(weight.dtype) != weight.dtype:
                    raise InputError(f"'{name}' was loaded in float64, which JAX now has off")
            return _forward(self, x)

    def __repr__(self) -> str:
        return f"OnnxModel({self.files[0].name!r}, input_shape={self.input_shape})"


@jax.jit
def _forward(model: OnnxModel, x: jax.Array) -> jax.Array:
    x = x.astype(jnp.promote_types(x.dtype, model.input_dtype))
    program, batch = model._program, model._batch_shape
    if batch != (None,):
        return fixed_batch.run(program, model.weights, x, (*batch, *x.shape[1:]))  # type: ignore[arg-type]
    with contextlib.suppress(InputError):
        (y,) = program.run({**model.weights, program.inputs[0]: x})
        if y.shape[:1] == x.shape[:1]:
            return y
    # Exporters call the batch size free even where the source code fixed it: x.view(1, -1).
    return fixed_batch.run(program, model.weights, x, (1, *x.shape[1:]))


def load_onnx(path: str | os.PathLike[str], *, output: str | None = None) -> OnnxModel:
    """Read an ONNX model of one input, as a JAX function of a batch of any length.

    Args:
      path: the `.onnx` file. Files of external weights must lie inside its folder.
      output: the name of the output to compute, if more than one holds floating-point numbers.

    Raises:
      InputError: if the file is damaged, past a limit, or uses what is not supported.

    >>> import tempfile
    >>> text = '''<ir_version: 8, opset_import: ["" : 17]>
    ...     double_it (float[1, 2] x) => (float[1, 2] y) { y = Add(x, x) }'''
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     onnx.save(onnx.parser.parse_model(text), f"{folder}/model.onnx")
    ...     f = load_onnx(f"{folder}/model.onnx")
    >>> f.input_shape, f(np.ones((3, 2))).tolist()
    ((2,), [[2.0, 2.0], [2.0, 2.0], [2.0, 2.0]])
    """
    path = Path(path)
    with _explained(f"Cannot load {path}"), _damage_reported():
        proto = reading.parse(path)
        contents = reading.read(proto, [_choose_output(proto.graph, output)], path.parent)
        program, source = _single_input(proto.graph, contents.program)
        dtype, shape = _input_type(source)
        limits.check_shape(size or 1 for size in shape[1:])
        batched = len(shape) > 1 or shape[0] in (None, 1)
        model = OnnxModel(
            jax.device_put(contents.weights),
            shape[batched:],
            dtype,
            (path, *contents.files),
            shape[:batched],
            program,
        )
        if None not in model.input_shape:  # Trace once, so that any refusal comes now.
            _forward.eval_shape(
                model, jax.ShapeDtypeStruct((2, *model.input_shape), model.input_dtype)
            )
    return model


@contextlib.contextmanager
def _explained(opening: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{opening}: {error}.") from error


@contextlib.contextmanager
def _damage_reported() -> Iterator[None]:
    """Turn what `onnx` and NumPy raise on a malformed model into one line."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(str(error)) from error
    except (
        onnx.checker.ValidationError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        detail = " ".join(str(error).split())
        raise InputError(f"it is not a valid ONNX model ({detail}). Export it again") from error


def _choose_output(graph: onnx.GraphProto, wanted: str | None) -> str:
    names = [value.name for value in graph.output]
    if wanted is not None:
        if wanted not in names:
            raise InputError(f"it has no output {wanted!r}, only {names}")
        return wanted
    types = onnx.TensorProto
    floats = (types.FLOAT, types.DOUBLE, types.FLOAT16, types.BFLOAT16)
    scores = [v.name for v in graph.output if v.type.tensor_type.elem_type in floats]
    if not scores:
        raise InputError(f"none of its outputs {names} is a tensor of floats. Export the logits")
    if len(scores) > 1:
        raise InputError(
            f"it has several outputs, {scores}. Export the logits alone, or name them: "
            f"lipjax.load(path, output={scores[0]!r})"
        )
    return scores[0]


def _single_input(graph: onnx.GraphProto, program: Program) -> tuple[Program, onnx.ValueInfoProto]:
    read = {name for step in program.steps for name in step.inputs} | set(program.outputs)
    inputs = [value for value in graph.input if value.name in read and value.name in program.inputs]
    if len(inputs) != 1:
        raise InputError(
            f"its output depends on {len(inputs)} inputs, {[value.name for value in inputs]}, and "
            "exactly one is supported. Export it with the data as its only input"
        )
    return dataclasses.replace(program, inputs=(inputs[0].name,)), inputs[0]


def _input_type(value: onnx.ValueInfoProto) -> tuple[np.dtype, tuple[int | None, ...]]:
    declared = value.type.tensor_type
    if not declared.shape.dim:
        raise InputError(
            f"its input {value.name!r} is not a tensor with axes. Export it with a shape"
        )
    dtype = tensors.numpy_type(declared.elem_type)
    if not tensors.is_float(dtype):
        raise InputError(
            f"its input {value.name!r} is {dtype}, but bounds and attacks move inputs by real "
            "amounts. Export it with a float32 input"
        )
    return dtype, tuple(d.dim_value if d.dim_value > 0 else None for d in declared.shape.dim)
