"""Checkpoints: round trips, the stored format, and files that must be refused."""

import json

import flax.linen as nn
import numpy as np
import pytest
import safetensors.numpy
from toy_training import blobs, same_weights

import lipjax
from lipjax import models, training
from lipjax.errors import InputError
from lipjax.models import CNN, MLP, Bagging, Stacking, bind, initialise

KERNEL = np.array([[1, 2], [3, 4], [5, 6]], np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def write_version_1(path, **changes):
    """Format version 1, spelt out. Every later release must read this."""
    fields = {"hidden": [], "classes": 2, "activation": {"function": "relu"}}
    header = {"format_version": 1, "architecture": {"module": "MLP", "fields": fields}}
    header |= {"input_shape": [3], **changes}
    arrays = {"kernel": KERNEL, "bias": np.ones(2, np.float32)}
    arrays = {f"variables/params/Dense_0/{name}": array for name, array in arrays.items()}
    safetensors.numpy.save_file(arrays, path, {"lipjax": json.dumps(header)})


def test_version_1_opens(path):
    write_version_1(path)
    f = lipjax.load(path)
    assert (f.input_shape, f(np.ones((1, 3))).tolist()) == ((3,), [[10, 13]])


def test_nested_architectures_round_trip(path):
    twin = MLP([np.int64(3)], 3, nn.tanh)
    members = [Bagging([twin, twin], [0.25, 0.75]), CNN([2], classes=3, mean=0.5, std=0.2)]
    f = initialise(Stacking(members, nn.Sequential([nn.Dense(4), nn.relu, nn.Dense(3)])), (4, 4, 1))
    training.save(path, f)
    g = lipjax.load(path)
    assert (g.module, g.input_shape) == (f.module, (4, 4, 1))
    assert same_weights(f, g)
    assert not same_weights(*g.members[0].members)


def test_transposed_arrays_keep_their_values(path):
    kernel = np.asfortranarray(KERNEL)
    training.save(path, bind(nn.Dense(2, use_bias=False), {"params": {"kernel": kernel}}, (3,)))
    assert np.array_equal(lipjax.load(path).params["kernel"], KERNEL)


def test_a_module_of_ones_own_resumes_and_loads_once_named(path, monkeypatch):
    class Mine(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(3)(x.reshape(len(x), -1))

    monkeypatch.setattr(models.registry, "_REGISTERED", {})
    f = training.train(Mine(), *blobs(), epochs=1, checkpoint=path, progress=False)
    with pytest.raises(InputError, match="module="):
        lipjax.load(path)
    assert same_weights(f, lipjax.load(path, module=Mine()))
    with pytest.raises(InputError, match=r"'Mine'.*register"):
        training.save(path, f)
    models.register(Mine)
    training.save(path, f)
    assert same_weights(f, lipjax.load(path))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "Upgrade"),
        ({"format_version": None}, "no lipjax checkpoint"),
        ({"architecture": {"module": "collections.Counter", "fields": {}}}, "does not know"),
        ({"architecture": {"module": "relu", "fields": {"x": 1}}}, "not a module"),
        ({"architecture": {"module": "MLP", "fields": {"hidden": [4]}}}, "Cannot rebuild"),
        ({"architecture": {"module": "MLP", "fields": {"depth": 4}}}, "Cannot rebuild"),
        ({"input_shape": [4]}, "Cannot rebuild"),
    ],
)
def test_a_wrong_header_is_refused(path, changes, message):
    write_version_1(path, **changes)
    with pytest.raises(InputError, match=message):
        lipjax.load(path)


@pytest.mark.parametrize("length", [0, 20, -1])
def test_a_truncated_file_is_named(path, length):
    write_version_1(path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match=r"model\.safetensors.*cut short"):
        lipjax.load(path)


def test_other_paths_are_refused(tmp_path):
    (tmp_path / "model.pt").write_bytes(b"")
    for name, message in [("model.pt", "ONNX"), ("absent.onnx", "not exist"), (".", "folder")]:
        with pytest.raises(InputError, match=message):
            lipjax.load(tmp_path / name)


def test_onnx_files_load_too(tmp_path):
    import onnx
    from onnx import parser

    header = '<ir_version: 8, opset_import: ["" : 17]>'
    model = parser.parse_model(header + "g (float[N, 3] x) => (float[N, 3] y) { y = Neg(x) }")
    onnx.save(model, tmp_path / "MODEL.ONNX")
    f = lipjax.load(tmp_path / "MODEL.ONNX")
    assert (f.input_shape, f(np.ones((1, 3), np.float32)).tolist()) == ((3,), [[-1, -1, -1]])
