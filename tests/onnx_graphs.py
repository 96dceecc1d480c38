"""Small ONNX models written as text, and onnxruntime as their oracle."""

import re

import numpy as np
import onnx
import onnxruntime


def build(body, shape, opset=17, dtype=np.float32, **constants):
    """Return the model from `x` to `y`. A tuple is a random weight's shape; a list is int64."""
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : {opset}]> g (float x) => (float y) {{ {body} }}'
    )
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    model.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x", code, shape))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", code, None))
    rng = np.random.default_rng(0)
    for name, value in constants.items():
        array = (rng.normal(size=value) / 2).astype(dtype) if isinstance(value, tuple) else value
        if re.search(rf"\b{name}\b", body):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def save(folder, model, batch=None):
    if batch:
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = batch
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def inputs_for(f, count):
    return np.random.default_rng(1).random((count, *f.input_shape), np.float32)


def reference(path, x):
    """Return onnxruntime's outputs, feeding it batches of the size that it insists on."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    size = session.get_inputs()[0].shape[0]
    size = size if isinstance(size, int) else len(x)
    batches = np.resize(x, (-(-len(x) // size), size, *x.shape[1:]))
    return np.concatenate([session.run(None, {"x": batch})[0] for batch in batches])[: len(x)]


def _mlp(batch):
    """As PyTorch's TorchScript exporter writes `x.view(x.size(0), -1)` and a normalisation."""
    body = """
        mean = Constant<value=float {0.13}>()  centred = Sub(x, mean)
        std = Constant<value=float {0.31}>()  scaled = Div(centred, std)
        shape = Shape(scaled)  first = Constant<value=int64 {0}>()  n = Gather<axis=0>(shape, first)
        ns = Unsqueeze<axes=[0]>(n)  target = Concat<axis=0>(ns, rest)
        flat = Reshape(scaled, target)
        a = Gemm<alpha=1.0, beta=1.0, transB=1>(flat, w1, b1)
        b = BatchNormalization<epsilon=1e-5, momentum=0.9>(a, gamma, b1, mu, var)
        c = Relu(b)  d = Gemm<transB=1>(c, w2, b2)  y = Softmax<axis=1>(d)"""
    weights = {"w1": (5, 16), "b1": (5,), "gamma": (5,), "mu": (5,), "w2": (3, 5), "b2": (3,)}
    var = np.linspace(0.5, 2, 5, dtype="float32")
    return build(body, (batch, 1, 4, 4), 9, rest=[-1], var=var, **weights)


def _vgg(batch):
    """As PyTorch's dynamo exporter writes it, with the batch size in the Reshape."""
    body = """
        a = Conv<auto_pad="NOTSET", group=1, pads=[1,1,1,1], strides=[1,1]>(x, w1, b1)  b = Relu(a)
        c = MaxPool<ceil_mode=0, kernel_shape=[2,2], storage_order=0, strides=[2,2]>(b)
        d = Conv<pads=[1,1,1,1]>(c, w2)  e = Relu(d)
        f = AveragePool<count_include_pad=1, kernel_shape=[2,2], strides=[2,2]>(e)
        g = Reshape<allowzero=1>(f, target)  h = Gemm<transB=1>(g, w3, b3)
        y = LogSoftmax<axis=1>(h)"""
    weights = {"w1": (3, 2, 3, 3), "b1": (3,), "w2": (2, 3, 3, 3), "w3": (3, 8), "b3": (3,)}
    return build(body, (batch, 2, 8, 8), 20, target=[-1 if batch == "N" else batch, 8], **weights)


def _resnet(batch):
    body = """
        a = Conv<pads=[1,1,1,1]>(x, w1, b1)  b = Relu(a)
        c = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(b)
        d = Conv<pads=[1,1,1,1], strides=[2,2]>(c, w2)  e = Conv<strides=[2,2]>(c, w3)
        f = Add(d, e)  g = Relu(f)  h = ReduceMean<keepdims=1>(g, axes)
        i = Flatten<axis=1>(h)  y = Gemm<transB=1>(i, w4)"""
    weights = {"w1": (3, 2, 3, 3), "b1": (3,), "w2": (4, 3, 3, 3), "w3": (4, 3, 1, 1), "w4": (3, 4)}
    return build(body, (batch, 2, 8, 8), 18, axes=[-1, -2], **weights)


def _mobilenet(batch):
    """As tf2onnx writes it: channels last outside, first inside."""
    body = """
        t = Transpose<perm=[0,3,1,2]>(x)  p = Pad(t, pads)  a = Conv<strides=[2,2]>(p, w1)
        b = Mul(a, gain)  c = Add(b, shift)  d = Clip(c, low, high)
        e = Conv<group=3, pads=[1,1,1,1]>(d, w2)  f = HardSigmoid<alpha=0.16666667>(e)
        g = Mul(e, f)  h = Add(d, g)  i = GlobalAveragePool(h)  j = Transpose<perm=[0,2,3,1]>(i)
        k = Squeeze(j, axes)  l = MatMul(k, w3)  m = Add(l, b3)  y = Softmax(m)"""
    weights = {"w1": (3, 2, 3, 3), "gain": (1, 3, 1, 1), "shift": (1, 3, 1, 1), "w2": (3, 1, 3, 3)}
    weights |= {"w3": (3, 3), "b3": (3,), "low": np.float32(0), "high": np.float32(6)}
    return build(body, (batch, 8, 8, 2), 13, pads=[0] * 6 + [1, 1], axes=[1, 2], **weights)


NETWORKS = {"mlp": _mlp, "vgg": _vgg, "resnet": _resnet, "mobilenet": _mobilenet}
