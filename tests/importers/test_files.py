"""Files as users hand them over: each gives the right model, or one line on what is wrong."""

import contextlib
import os

import jax
import numpy as np
import onnx
import pytest
from onnx_graphs import NETWORKS, build, inputs_for, reference, save

from lipjax.errors import InputError
from lipjax.importers import limits, load_onnx


def refused(path, words, **options):
    with pytest.raises(InputError, match=words) as caught:
        load_onnx(path, **options)
    assert "\n" not in str(caught.value)
    assert str(path) in str(caught.value)


def linear(**options):
    return build("y = MatMul(x, w)", (1, 4), w=(4, 3), **options)


@pytest.fixture
def external(tmp_path):
    """A model whose weights are in `weights.bin`, beside it."""
    (tmp_path / "home").mkdir()
    path = tmp_path / "home" / "model.onnx"
    onnx.save(
        NETWORKS["mlp"](1),
        path,
        save_as_external_data=True,
        location="weights.bin",
        size_threshold=40,
    )
    return path


def relocate(path, location):
    model = onnx.load(path, load_external_data=False)
    for entry in (e for tensor in model.graph.initializer for e in tensor.external_data):
        if entry.key == "location":
            entry.value = str(location)
    path.write_bytes(model.SerializeToString())


def test_external_weights_load_from_the_folder_a_subfolder_or_a_link_within(external, tmp_path):
    folder, f = external.parent, load_onnx(external)
    x = inputs_for(f, 2)
    wanted = reference(external, x)
    assert f.files == (external, (folder / "weights.bin").resolve())
    np.testing.assert_allclose(f(x), wanted, atol=1e-6)
    (folder / "sub").mkdir()
    (folder / "weights.bin").rename(folder / "sub" / "w")
    (folder / "weights.bin").symlink_to("sub/w")
    (tmp_path / "shortcut").symlink_to(folder)
    np.testing.assert_allclose(
        load_onnx(tmp_path / "shortcut" / "model.onnx")(x), wanted, atol=1e-6
    )


@pytest.mark.parametrize("way", ["parent", "absolute", "link", "linked folder", "same prefix"])
def test_external_weights_outside_the_folder_are_refused(external, tmp_path, way):
    (tmp_path / "home2").mkdir()
    outside = (external.parent / "weights.bin").rename(tmp_path / "weights.bin")
    (tmp_path / "home2" / "w").write_bytes(outside.read_bytes())
    (external.parent / "link").symlink_to(outside)
    (external.parent / "up").symlink_to(tmp_path)
    locations = {"parent": "../weights.bin", "absolute": outside, "link": "link"}
    locations |= {"linked folder": "up/weights.bin", "same prefix": "../home2/w"}
    relocate(external, locations[way])
    refused(external, "outside the model's folder")


def test_external_weights_that_are_cut_short_or_missing(external):
    weights = external.parent / "weights.bin"
    weights.write_bytes(weights.read_bytes()[:-1])
    refused(external, "'weights.bin'.*cut short")
    weights.unlink()
    refused(external, "'weights.bin' is missing")


def test_what_is_not_a_model(tmp_path):
    refused(tmp_path / "absent.onnx", "no such file")
    refused(tmp_path, "not a file")
    whole = linear().SerializeToString()
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    for content in [pointer, b"PK\x03\x04" * 9, *(whole[:n] for n in range(len(whole)))]:
        (tmp_path / "m.onnx").write_bytes(content)
        refused(tmp_path / "m.onnx", "not an ONNX model")


def test_damage_anywhere_gives_a_model_or_an_input_error(tmp_path):
    body = "c = Conv<pads=[1,1]>(x, w)  r = Reshape(c, s)  y = Softmax<axis=1>(r)"
    whole = build(body, (1, 1, 3), w=(1, 1, 2), s=[1, 4]).SerializeToString()
    rng, loaded = np.random.default_rng(0), 0
    for position in range(len(whole)):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << rng.integers(8)
        (tmp_path / "m.onnx").write_bytes(damaged)
        with contextlib.suppress(InputError):
            loaded += callable(load_onnx(tmp_path / "m.onnx"))
    assert 0 < loaded < len(whole) / 2


def test_the_name_of_the_file_does_not_matter(tmp_path):
    path = save(tmp_path, linear()).rename(tmp_path / "mödel v2.json")
    assert load_onnx(str(path)).input_shape == (4,)


def test_all_unsupported_operators_are_listed_at_once(tmp_path):
    body = "a = Sin(x)  b = Sin(a)  c = com.acme.Relu(b)  d = Cos(c)  y = Relu<leak=1.0>(d)"
    listed = r"Cos \(at 'Cos_3'\), Relu with leak .*, Sin \(at 'Sin_0' and 1 more\), com.acme.Relu"
    refused(save(tmp_path, build(body, (1, 4))), listed)


@pytest.mark.parametrize(
    ("opset", "body", "words"),
    [
        (8, "y = Relu(x)", "opset 8"),
        (99, "y = Relu(x)", "opset 99"),
        (13, "y = Clip<min=0.0>(x)", "not a valid ONNX model.*min"),
        (13, "y = Add(x, ghost)", "'ghost' is not defined"),
        (13, "y = Relu(x)  y = Neg(y)", "'y' is not defined, once"),
        (13, "y = MatMul(x, v)", "layer 'MatMul_0'.*cannot run"),
        (13, 'y = Pad<mode="mirror">(x, pads)', "mode='mirror' is not supported"),
        (13, "y = Conv<kernel_shape=[3]>(x, w)", "kernel_shape"),
        (13, 'y = Conv<auto_pad="VALID", pads=[1,1]>(x, w)', "contradict"),
        (13, "y = Gather<axis=1>(x, nine)", "out of range"),
        (13, "s = Cast<to=7>(x)  y = Reshape(x, s)", "depends on the values of the input"),
        (9, "y, a, b, c, d = BatchNormalization(x, v, v, v, v)", "training mode"),
        (15, "y, a, b = BatchNormalization<training_mode=1>(x, v, v, v, v)", "training mode"),
        (13, "y = ConstantOfShape(nine)", "depends on 0 inputs"),
        (13, "c = ConstantOfShape(huge)  y = Add(x, c)", "past the limit"),
        (13, "y = Tile(x, huge)", "past the limit"),
        (13, "e = Expand(nine, huge)  y = Reshape(x, e)", "past the limit"),
    ],
)
def test_graphs_that_cannot_be_honoured(tmp_path, opset, body, words):
    constants = {"w": (2, 2, 2), "v": (2,), "pads": [0] * 6, "nine": [9], "huge": [1, 10**6, 10**6]}
    refused(save(tmp_path, build(body, (1, 2, 4), opset, **constants)), words)


def test_limits(tmp_path, monkeypatch):
    path = save(tmp_path, linear())
    os.truncate(path, limits.FILE_BYTES)  # A sparse file: it must be refused unread.
    refused(path, "past the limit of 2,147,483,648 bytes")
    model = linear()
    model.graph.initializer[0].dims[:] = [10**6, 10**6]
    refused(save(tmp_path, model), "weights take 4,000,000,000,000 bytes")
    refused(save(tmp_path, build("y = Relu(x)", (1, 10**6, 10**6))), "past the limit")
    monkeypatch.setattr(limits, "NODES", 1)
    refused(save(tmp_path, build("h = Relu(x)  y = Relu(h)", (1, 2))), "limit of 1 nodes")


def test_functions_that_multiply_are_refused_before_they_are_inlined(tmp_path):
    header = '<domain: "f", opset_import: ["" : 17, "f" : 1]>'
    functions = [
        f"{header} F{i} (a) => (c) {{ b = f.F{i + 1}(a) c = f.F{i + 1}(b) }}" for i in range(40)
    ]
    text = '<ir_version: 8, opset_import: ["" : 17, "f" : 1]> g (float[1] x) => (float[1] y)'
    model = onnx.parser.parse_model(text + "{ y = f.F0(x) }" + "".join(functions))
    refused(save(tmp_path, model), "50,000 nodes")


def test_several_inputs(tmp_path):
    model = build("y = Add(x, z)", (1, 4))
    model.graph.input.append(
        onnx.helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, [1, 4])
    )
    refused(save(tmp_path, model), r"2 inputs, \['x', 'z'\]")
    # Older exporters list the weights among the inputs too.
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((1, 4), "float32"), "z"))
    assert load_onnx(save(tmp_path, model))(np.ones((1, 4))).tolist() == [[2] * 4]


def test_several_outputs(tmp_path):
    model = build("y = Neg(x)  label = ArgMax(y)  h = Abs(x)", (1, 2))
    info = onnx.helper.make_tensor_value_info
    model.graph.output.insert(0, info("label", onnx.TensorProto.INT64, None))
    assert load_onnx(save(tmp_path, model))([[1, -2]]).tolist() == [[-1, 2]]
    model.graph.output.append(info("h", onnx.TensorProto.FLOAT, None))
    path = save(tmp_path, model)
    refused(path, r"several outputs, \['y', 'h'\].*output='y'")
    refused(path, "no output 'z'", output="z")
    assert load_onnx(path, output="h")([[1, -2]]).tolist() == [[1, 2]]


@pytest.mark.parametrize("dtype", [np.float16, jax.numpy.bfloat16])
def test_half_precision_weights_are_kept_exactly_and_run_in_float32(tmp_path, dtype):
    model = linear(dtype=dtype)
    f = load_onnx(save(tmp_path, model))
    assert (f.stored_dtype, f.input_dtype) == (dtype, np.float32)
    stored = onnx.numpy_helper.to_array(model.graph.initializer[0]).astype("float64")
    np.testing.assert_array_equal(f(np.eye(4)), stored)


def test_a_cast_to_half_precision_rounds(tmp_path):
    f = load_onnx(save(tmp_path, build("h = Cast<to=10>(x)  y = Cast<to=1>(h)", (1, 1))))
    assert f([[0.1]]).item() == np.float16(0.1).item()


def test_float64_weights_are_never_rounded(tmp_path):
    model = linear(dtype=np.float64)
    path = save(tmp_path, model)
    refused(path, "JAX_ENABLE_X64=1")
    with jax.enable_x64():
        f = load_onnx(path)
        stored = onnx.numpy_helper.to_array(model.graph.initializer[0])
        np.testing.assert_array_equal(f(np.eye(4)), stored)
    with pytest.raises(InputError, match="loaded in float64"):
        f(np.eye(4))
    exact = build("y = Mul(x, w)", (1, 2), dtype=np.float64, w=np.array([0.5, 3.0]))
    assert load_onnx(save(tmp_path, exact))([[2, 2]]).tolist() == [[1, 6]]


def test_an_integer_input_is_refused(tmp_path):
    model = build("y = Cast<to=1>(x)", (1, 4))
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
    refused(save(tmp_path, model), "is uint8.*float32 input")
