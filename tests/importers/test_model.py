"""Whole models, in the forms that exporters write, against onnxruntime."""

import jax
import numpy as np
import onnx
import pytest
from onnx_graphs import NETWORKS, build, inputs_for, reference, save

import lipjax
from lipjax.errors import InputError, UnsupportedOperationError
from lipjax.execution.graph import trace
from lipjax.importers import load_onnx

BATCHES = [1, 4, "N"]


def nodes(f, count=3):
    return trace(f, (count, *f.input_shape), f.input_dtype).nodes


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("network", NETWORKS)
def test_networks_match_onnxruntime_at_any_batch_length(tmp_path, network, batch):
    path = save(tmp_path, NETWORKS[network](batch))
    f = load_onnx(path)
    x = inputs_for(f, 5)
    np.testing.assert_allclose(f(x), reference(path, x), atol=1e-5)
    for count in (0, 1, 4):
        assert jax.eval_shape(f, x[:count]).shape == (count, 3)


@pytest.mark.parametrize("network", NETWORKS)
def test_a_fixed_batch_size_gives_the_same_program_as_a_free_one(tmp_path, network):
    def program(batch):
        f = load_onnx(save(tmp_path, NETWORKS[network](batch)))
        return [(n.op.replace("squeeze", "reshape"), n.outputs[0].shape) for n in nodes(f)]

    assert program(1) == program(4) == program("N")


@pytest.mark.parametrize("network", NETWORKS)
def test_networks_are_bounded_certified_and_attacked(tmp_path, network):
    f = load_onnx(save(tmp_path, NETWORKS[network](1)))
    x = inputs_for(f, 4)
    y = lipjax.predict(f, x).argmax(1)
    jacobian = np.asarray(jax.jit(jax.jacrev(f))(x[:1])).reshape(3, -1)
    assert 0 < np.linalg.norm(jacobian, 2) <= lipjax.upper_bound(f, x).value < np.inf
    radius = lipjax.certify(f, x, y).radius.min()
    assert radius > 0
    attack = lipjax.attack(f, x, y, eps=float(radius), norm=2, method="pgd", steps=3)
    assert not attack.success.any()
    assert np.any(attack.inputs != x)


def test_the_bound_of_a_linear_model_is_the_norm_of_the_numbers_in_the_file(tmp_path):
    body = """g = Gemm<alpha=0.3, transB=1>(x, w)
              y = BatchNormalization<epsilon=0.01>(g, scale, bias, mean, var)"""
    model = build(
        body, (1, 4), w=(3, 4), scale=(3,), bias=(3,), mean=(3,), var=np.float32([1, 2, 3])
    )
    f = load_onnx(save(tmp_path, model))
    w = {name: np.asarray(array, np.float64) for name, array in f.weights.items()}
    gain = w["scale"] / np.sqrt(w["var"] + float(np.float32(0.01))) * float(np.float32(0.3))
    exact = np.linalg.norm(gain[:, None] * w["w"], 2)
    assert exact <= lipjax.upper_bound(f, inputs_for(f, 1)).value <= exact * 1.0001


@pytest.mark.parametrize(
    "node",
    [
        *(f"{op}(x)" for op in ["Celu", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "Mish"]),
        *(f"{op}(x)" for op in ["Selu", "Sigmoid", "Softplus", "Softsign", "Tanh", "LogSoftmax"]),
        'Gelu<approximate="tanh">(x)',
        "Swish<alpha=2.0>(x)",
        "LeakyRelu<alpha=-3.0>(x)",
        "PRelu(x, v)",
        "LayerNormalization(x, v, v)",
        "InstanceNormalization(x, v, v)",
        "GlobalMaxPool(x)",
        "MaxPool<kernel_shape=[2,2], dilations=[2,1], pads=[1,0,1,0]>(x)",
        "MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)",
        "AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,0,0], ceil_mode=1>(x)",
        'Pad<mode="edge">(x, pads)',
        'Pad<mode="wrap">(x, pads)',
        "SpaceToDepth<blocksize=2>(x)",
        "Gather<axis=1>(x, picks)",
    ],
)
def test_bounds_know_the_form_in_which_each_layer_is_imported(tmp_path, node):
    constants = {"v": (4,), "pads": [0, 0, 1, 2, 0, 0, 2, 0], "picks": [1, 1, -1]}
    f = load_onnx(save(tmp_path, build(f"y = {node}", (1, 4, 4, 4), 24, **constants)))
    x = 4 * inputs_for(f, 1) - 2
    jacobian = np.asarray(jax.jit(jax.jacfwd(f))(x)).reshape(-1, x.size)
    assert np.linalg.norm(jacobian, 2) <= lipjax.upper_bound(f, x).value * (1 + 1e-5) < np.inf


def test_an_operator_without_a_bound_is_named_with_its_layer(tmp_path):
    model = build("h = Relu(x)  y = Exp(h)", (1, 3))
    model.graph.node[1].name = "/head/Exp"
    f = load_onnx(save(tmp_path, model))
    with pytest.raises(UnsupportedOperationError, match="head/Exp"):
        lipjax.upper_bound(f, inputs_for(f, 1))


ACROSS_THE_FIRST_AXIS = {
    "softmax": "y = Softmax<axis=0>(x)",
    "mean": "m = ReduceMean<axes=[0]>(x)  y = Add(x, m)",
    "mean of all": "m = ReduceMean(x)  y = Add(x, m)",
    "negative axis": "m = ReduceMax<axes=[-2]>(x)  y = Add(x, m)",
    "layer norm": "y = LayerNormalization<axis=0>(x, v)",
    "reversal": "y = Slice(x, minus, far, zero, minus)",
    "first row": "r = Gather(x, zero)  y = Add(x, r)",
    "shift": "y = Pad(x, shift)",
    "transposes": "t = Transpose(x)  u = MatMul(w, t)  y = Transpose(u)",
    "transA": "g = Gemm<transA=1>(x, x)  y = MatMul(x, g)",
    "rows of a weight": "s = Add(x, w)  y = ReduceMax<axes=[0]>(s)",
    "rows of a bias": "t = Tile(x, times)  s = Gemm(t, w, w)  y = ReduceMax<axes=[0]>(s)",
    "concat": "c = Concat<axis=0>(x, x)  y = ReduceSum(c, zero)",
    "flat": "f = Reshape(x, minus)  g = MatMul(w, f)  y = Unsqueeze(g, zero)",
    "outer": "f = Reshape(x, column)  g = Mul(f, x)  y = ReduceSum(g, zero)",
}


def across(name, batch):
    constants = {"zero": [0], "minus": [-1], "far": [-99], "shift": [0, 1, 0, -1]}
    constants |= {"times": [4, 1], "column": [-1, 1], "w": (4, 4), "v": (4,)}
    if name == "shift" and batch > 1:
        constants["shift"] = [1, 0, -1, 0]
    return build(ACROSS_THE_FIRST_AXIS[name], (batch, 4), **constants)


@pytest.mark.parametrize("name", ACROSS_THE_FIRST_AXIS)
def test_examples_never_mix_in_a_model_for_one_example(tmp_path, name):
    path = save(tmp_path, across(name, 1))
    x = (
        np.random.default_rng(0).normal(size=(4, 4)).astype("float32")
    )  # Sizes that can be confused.
    np.testing.assert_allclose(load_onnx(path)(x), reference(path, x), atol=1e-5)


@pytest.mark.parametrize("name", ACROSS_THE_FIRST_AXIS)
def test_a_model_that_may_mix_its_fixed_batch_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="works across the first axis"):
        load_onnx(save(tmp_path, across(name, 4)))


def test_a_model_that_mixes_a_free_batch_runs_as_written_and_gets_no_bound(tmp_path):
    path = save(tmp_path, across("mean", 1), batch="N")
    f = load_onnx(path)
    x = inputs_for(f, 3)
    np.testing.assert_allclose(f(x), reference(path, x), atol=1e-6)
    with pytest.raises(InputError):
        lipjax.upper_bound(f, x)


def test_a_batch_called_free_but_hard_coded_as_one(tmp_path):
    model = NETWORKS["vgg"](1)
    path = save(tmp_path, model)
    x = inputs_for(load_onnx(path), 3)
    wanted = reference(path, x)
    np.testing.assert_allclose(load_onnx(save(tmp_path, model, batch="N"))(x), wanted, atol=1e-5)


@pytest.mark.parametrize("batch", [1, 4])
def test_expand_and_open_slices_follow_the_batch(tmp_path, batch):
    body = """s = Slice(x, starts, ends)  e = Expand(s, target)  y = Mul(e, x)"""
    model = build(body, (batch, 3), starts=[0, 1], ends=[2**63 - 1, 2], target=[batch, 3])
    x = np.arange(18, dtype="float32").reshape(6, 3)
    np.testing.assert_array_equal(load_onnx(save(tmp_path, model))(x), x[:, 1:2] * x)


def test_a_residual_branch_fused_into_gemm(tmp_path):
    path = save(tmp_path, build("y = Gemm<beta=0.5>(x, w, x)", (2, 4), w=(4, 4)))
    f = load_onnx(path)
    x = inputs_for(f, 5)
    np.testing.assert_allclose(f(x), reference(path, x), atol=1e-6)


def test_a_vector_input_is_one_example(tmp_path):
    f = load_onnx(save(tmp_path, build("y = MatMul(w, x)", (4,), w=(3, 4))))
    x = inputs_for(f, 4)
    np.testing.assert_allclose(f(x), x @ np.asarray(f.weights["w"]).T, atol=1e-6)


def test_free_sizes_and_wrong_shapes(tmp_path):
    body = "c = Conv(x, w)  p = GlobalAveragePool(c)  y = Flatten(p)"
    path = save(tmp_path, build(body, (1, 2, "H", "W"), w=(3, 2, 3, 3)))
    f = load_onnx(path)
    assert (f.input_shape, f.input_dtype) == ((2, None, None), np.float32)
    x = np.random.default_rng(0).random((2, 2, 5, 7), "float32")
    np.testing.assert_allclose(f(x), reference(path, x), atol=1e-6)
    with pytest.raises(InputError, match=r"examples of shape \(2, None, None\).*\(2, 5, 7, 2\)"):
        f(x.transpose(0, 2, 3, 1))
    with pytest.raises(InputError, match="smaller than its window"):
        f(x[:, :, :2])


def test_the_weights_are_the_leaves(tmp_path):
    f = load_onnx(
        save(tmp_path, build("h = MatMul(x, w)  y = Reshape(h, s)", (1, 2), w=(2, 3), s=[1, 3]))
    )
    x = inputs_for(f, 4)
    assert [leaf.shape for leaf in jax.tree.leaves(f)] == [(2, 3)]
    gradient = jax.jit(jax.grad(lambda model: model(x).sum()))(f)
    np.testing.assert_allclose(gradient.weights["w"], np.outer(x.sum(0), np.ones(3)), rtol=1e-6)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, "y = Softmax(x)"),
        (11, "y = LogSoftmax<axis=2>(x)"),
        (13, "y = Softmax<axis=1>(x)"),
        (9, "y = Clip<min=0.25>(x)"),
        (9, "y = Pad<pads=[0,0,1,-1,0,0,0,2], value=0.5>(x)"),
        (9, "y = Slice<starts=[1,-3], ends=[9,-1], axes=[1,3]>(x)"),
        (9, "a, y = Split<axis=3, split=[1,3]>(x)"),
        (9, "u = Unsqueeze<axes=[4,1]>(x)  y = Squeeze<axes=[1]>(u)"),
        (9, "y = ReduceSum<axes=[1], keepdims=0>(x)"),
        (9, "y, mask = Dropout<ratio=0.3>(x)"),
        (12, "y, unread = MaxPool<kernel_shape=[2,2]>(x)"),
        (11, 'y = Conv<auto_pad="SAME_LOWER", strides=[2,1], group=2>(x, w)'),
        (11, "y = Conv<dilations=[2,1], pads=[0,1,2,0], group=2>(x, w)"),
        (
            19,
            "y = AveragePool<kernel_shape=[2,3],strides=[2,2],ceil_mode=1,count_include_pad=1>(x)",
        ),
        (13, "y = Slice(x, far, far, three, minus)"),
    ],
)
def test_forms_that_the_node_tests_leave_out(tmp_path, opset, body):
    model = build(body, (1, 2, 5, 4), opset, w=(4, 1, 2, 2), far=[-99], three=[3], minus=[-1])
    path = save(tmp_path, model)
    f = load_onnx(path)
    x = inputs_for(f, 2)
    np.testing.assert_allclose(f(x), reference(path, x), atol=1e-6)


def test_a_dilated_max_pool_has_a_gradient(tmp_path):
    body = "y = MaxPool<kernel_shape=[2], dilations=[2]>(x)"
    f = load_onnx(save(tmp_path, build(body, (1, 1, 4))))
    gradient = jax.grad(lambda x: f(x).sum())(np.float32([[[1, 4, 3, 2]]]))
    assert gradient.tolist() == [[[0, 1, 1, 0]]]


def test_local_functions_are_inlined(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17, "local" : 1]>
        g (float[1, 2] x) => (float[1, 2] y) { y = local.Leak<slope=0.5>(x) }
        <domain: "local", opset_import: ["" : 17]>
        Leak <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }""")
    assert load_onnx(save(tmp_path, model))([[-2.0, 2.0]]).tolist() == [[-1, 2]]


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("y = local.Leak(x)", -3),
        ("y = local.Outer(x)", -3),
        ("y = local.Outer<steep=5.0>(x)", -5),
        ("h = local.Leak<slope=2.0>(x)  i = local.Leak(h)  y = local.Outer(i)", -18),
    ],
)
def test_local_functions_keep_their_default_attributes(tmp_path, body, wanted):
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 17, "local" : 1]>
        g (float[1, 1] x) => (float[1, 1] y) {{ {body} }}
        <domain: "local", opset_import: ["" : 17, "local" : 1]>
        Outer <steep> (a) => (b) {{ b = local.Leak<slope: float = @steep>(a) }}
        <domain: "local", opset_import: ["" : 17]>
        Leak <slope: float = 3.0> (a) => (b) {{ b = LeakyRelu<alpha: float = @slope>(a) }}""")
    assert load_onnx(save(tmp_path, model))([[-1.0]]).tolist() == [[wanted]]


@pytest.mark.parametrize(
    "body",
    [
        'y = AveragePool<kernel_shape=[1], strides=[3], auto_pad="SAME_UPPER">(x)',
        "y = Slice(x, last, most, last, last)",
    ],
)
def test_what_onnxruntime_reads_differently_is_refused(tmp_path, body):
    model = build(body, (1, 1, 6), 19, last=[-1], most=[2**63 - 1])
    with pytest.raises(InputError, match="onnxruntime"):
        load_onnx(save(tmp_path, model))


@pytest.mark.parametrize(
    ("name", "scopes", "weight", "wanted"),
    [
        ("/layer1/layer1.0/conv1/Conv", None, "onnx::Conv_1", "layer1.0.conv1"),
        ("node_Conv_9", None, "layer1.0.conv1.weight", "layer1.0.conv1"),
        ("node_conv2d", "['', 'body', 'body.2', 'conv2d']", "w", "body.2/conv2d"),
        ("functional_1/conv2d_1/BiasAdd", None, "w", "conv2d_1"),
        ("Conv__306", None, "net/conv2d_5/convolution/merged_input:0", "conv2d_5"),
        ("net/base/bn/batchnorm/mul_1", None, "w", "base/bn"),
        ("a\x1b[31m\n<b>", None, "w", "a_[31m_b_"),
        ("", None, "w", "Conv_0"),
    ],
)
def test_layers_have_readable_names(tmp_path, name, scopes, weight, wanted):
    model = build("y = Conv(x, w)", (1, 1, 4), w=(1, 1, 2))
    (node,) = model.graph.node
    node.name = name
    node.input[1] = model.graph.initializer[0].name = weight
    if scopes:
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    assert [node.layer for node in nodes(load_onnx(save(tmp_path, model)))] == [wanted]
