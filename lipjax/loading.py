"""Opening a model file."""

import importlib
import os
from pathlib import Path
from typing import Any

from lipjax.errors import InputError


def load(path: str | os.PathLike[str], **options: Any) -> Any:
    """Return the model in an ONNX file or a lipjax checkpoint. No code in the file is run.

    The model is a function of a batch, and its `input_shape` is the shape of one example.
    `options` go to the reader: `lipjax.importers.load_onnx` or `lipjax.training.restore`.

    >>> import tempfile
    >>> from lipjax import models, training
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     training.save(f"{folder}/model.safetensors", models.initialise(models.MLP(), (4,)))
    ...     load(f"{folder}/model.safetensors")
    Network(MLP, input_shape=(4,), 50 parameters)
    """
    file = Path(path).expanduser()
    if not file.is_file():
        problem = "is a folder. Name a model file in it" if file.is_dir() else "does not exist"
        raise InputError(f"The model '{file}' {problem}.")
    # Each reader's imports are slow, so only the one in use pays.
    if file.suffix.lower() == ".onnx":
        return importlib.import_module("lipjax.importers").load_onnx(file, **options)
    if file.suffix.lower() == ".safetensors":
        return importlib.import_module("lipjax.training.checkpoints").restore(file, **options)
    raise InputError(
        f"Cannot load '{file}': lipjax reads .onnx files and its own .safetensors checkpoints. "
        "Export the model to ONNX (in PyTorch, with torch.onnx.export)."
    )
