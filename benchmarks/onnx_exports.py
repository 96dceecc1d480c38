"""Checks the ONNX importer on what real exporters write.

    python benchmarks/onnx_exports.py torch FOLDER      # needs torch and onnxscript
    python benchmarks/onnx_exports.py keras FOLDER      # needs tensorflow and tf2onnx, not lipjax
    python benchmarks/onnx_exports.py check FOLDER      # needs onnxruntime
    python benchmarks/onnx_exports.py resnet18 FOLDER   # needs torch, onnxscript, huggingface_hub

The first two export small random networks. `check` compares every model in the folder with
onnxruntime, and with `--bounds` proves and witnesses a constant for each. `resnet18` downloads
`timm/resnet18.a1_in1k` (Wightman et al. 2021, Apache-2.0), then exports, compares, bounds and
attacks it. The frameworks are imported where they are used, as each may live in its own
environment. The exit status is 1 if a model differs by more than 1e-4.
"""

import argparse
import functools
import itertools
import math
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

TOLERANCE = 1e-4


def torch_resnet(widths: list[int], blocks: int, classes: int) -> Any:
    """Return a ResNet of basic blocks, whose parameters are named as timm's are."""
    from torch import nn

    class Block(nn.Module):
        def __init__(self, before: int, after: int) -> None:
            super().__init__()
            stride = 1 if before == after else 2
            self.conv1 = nn.Conv2d(before, after, 3, stride, 1, bias=False)
            self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
            self.bn1, self.bn2 = nn.BatchNorm2d(after), nn.BatchNorm2d(after)
            shortcut = nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)
            self.downsample = nn.Sequential(*(shortcut if stride > 1 else ()))

        def forward(self, x: Any) -> Any:
            branch = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
            return (branch + self.downsample(x)).relu()

    net = nn.Sequential()
    net.conv1 = nn.Conv2d(3, widths[0], 7, 2, 3, bias=False)
    net.bn1, net.act1, net.maxpool = nn.BatchNorm2d(widths[0]), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    for index, (before, after) in enumerate(itertools.pairwise([widths[0], *widths]), start=1):
        rest = [Block(after, after) for _ in range(blocks - 1)]
        net.add_module(f"layer{index}", nn.Sequential(Block(before, after), *rest))
    net.pool, net.flatten = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    net.fc = nn.Linear(widths[-1], classes)
    return net


def torch_models() -> dict[str, Any]:
    import torch
    from torch import nn

    class Apply(nn.Module):
        def __init__(self, function: Any, *parts: Any) -> None:
            super().__init__()
            self.function, self.parts = function, nn.ModuleList(parts)

        def forward(self, x: Any) -> Any:
            return self.function(x, *self.parts)

    def unit(before: int, after: int, size: int, act: Any, **options: Any) -> Any:
        conv = nn.Conv2d(before, after, size, padding=size // 2, bias=False, **options)
        return nn.Sequential(conv, nn.BatchNorm2d(after), act())

    def mobilenet(act: Any, *gate: Any) -> Any:
        inverted = (
            unit(4, 8, 1, act),
            unit(8, 8, 3, act, groups=8),
            *gate,
            unit(8, 4, 1, nn.Identity),
        )
        return nn.Sequential(
            unit(3, 4, 3, act, stride=2),
            Apply(lambda x, branch: x + branch(x), nn.Sequential(*inverted)),
            Apply(lambda x: x.mean([2, 3])),
            nn.Linear(4, 5),
        )

    excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
    models = {
        "mlp": nn.Sequential(
            Apply(lambda x: ((x - 0.13) / 0.31).view(x.size(0), -1)),
            *(nn.Linear(768, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout()),
            *(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16, bias=False), nn.SiLU()),
            *(nn.Linear(16, 16), nn.LeakyReLU(), nn.Linear(16, 5), nn.Softmax(1)),
        ),
        "vgg": nn.Sequential(
            *(unit(3, 4, 3, nn.ReLU), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(8)),
            Apply(lambda x: nn.functional.pad(x, (1, 0, 1, 0))),
            *(unit(4, 6, 3, nn.ReLU, padding_mode="reflect"), nn.AvgPool2d(4)),
            *(nn.Flatten(), nn.Linear(24, 5), nn.LogSoftmax(1)),
        ),
        "resnet": torch_resnet([4, 8], 1, 5),
        "mobilenet2": mobilenet(nn.ReLU6),
        "mobilenet3": mobilenet(nn.Hardswish, Apply(lambda x, gate: x * gate(x), excite)),
        "squeezed": nn.Sequential(
            *(nn.Conv2d(3, 4, 3, padding="same"), nn.PReLU(4), nn.AdaptiveAvgPool2d(1)),
            *(Apply(lambda x: x.squeeze(-1).squeeze(-1)), nn.Linear(4, 1), nn.Sigmoid()),
            Apply(lambda x: x.squeeze(1)),
        ),
    }
    with torch.no_grad():
        for model in models.values():  # Move batch norm's statistics off 0 and 1.
            model(torch.rand(8, 3, 16, 16))
    return {name: model.eval() for name, model in models.items()}


def torch_export(
    model: Any, shape: tuple, path: Path, dynamo: bool, opset: int, batch: Any
) -> None:
    import torch

    options: dict[str, Any] = {"input_names": ["x"], "opset_version": opset, "dynamo": dynamo}
    if batch == "free" and dynamo:
        options["dynamic_shapes"] = ({0: "batch"},)
    elif batch == "free":
        options["dynamic_axes"] = {"x": {0: "batch"}}
    example = torch.rand(2 if batch == "free" else batch, *shape)
    torch.onnx.export(model, (example,), str(path), verbose=False, **options)


def export_torch(folder: Path) -> None:
    import torch

    torch.manual_seed(0)
    settings = [(False, 9, 1), (False, 11, "free"), (False, 13, 4), (False, 20, "free")]
    settings += [(True, 18, 1), (True, 21, 4), (True, 23, "free")]
    for (name, model), (dynamo, opset, batch) in itertools.product(
        torch_models().items(), settings
    ):
        path = folder / f"{'dynamo' if dynamo else 'torchscript'}-{name}-{opset}-{batch}.onnx"
        torch_export(model, (3, 16, 16), path, dynamo, opset, batch)


def keras_models() -> dict[str, Any]:
    import keras
    from keras import layers

    def chain(x: Any, *steps: Any) -> Any:
        for step in steps:
            x = step(x)
        return x

    def unit(x: Any, layer: Any, most: float | None = None) -> Any:
        spread = keras.initializers.RandomUniform(0.5, 1.5)
        norm = layers.BatchNormalization(
            moving_variance_initializer=spread, beta_initializer=spread
        )
        return chain(x, layer, norm, layers.ReLU(most))

    def mlp(x: Any) -> Any:
        x = unit(chain(x, layers.Rescaling(2.0, -1.0), layers.Flatten()), layers.Dense(16))
        # tf2onnx writes the exact GELU with Erfc, which is no ONNX operator.
        gelu = functools.partial(keras.activations.gelu, approximate=True)
        return chain(
            x,
            *(
                layers.Dense(8, act, bias_initializer="random_normal")
                for act in [gelu, "silu", "selu", "tanh"]
            ),
        )

    def vgg(x: Any) -> Any:
        x = chain(x, layers.Conv2D(4, 3, padding="same", activation="relu"), layers.MaxPool2D())
        x = chain(x, layers.Conv2D(6, 2, activation="relu"), layers.AvgPool2D(2, padding="same"))
        return chain(x, layers.Flatten(), layers.Dropout(0.5))

    def resnet(x: Any) -> Any:
        x = unit(layers.ZeroPadding2D(3)(x), layers.Conv2D(4, 7, 2))
        x = chain(x, layers.ZeroPadding2D(1), layers.MaxPool2D(3, 2))
        x = layers.add([layers.Conv2D(8, 1, 2)(x), unit(x, layers.Conv2D(8, 3, 2, "same"))])
        return chain(x, layers.ReLU(), layers.GlobalAvgPool2D())

    def mobilenet(x: Any) -> Any:
        x = unit(x, layers.Conv2D(4, 3, 2, "same", use_bias=False), 6)
        branch = unit(unit(x, layers.Conv2D(8, 1), 6), layers.DepthwiseConv2D(3, padding="same"), 6)
        x = layers.add([x, layers.Conv2D(4, 1, activation="hard_silu")(branch)])
        return chain(x, layers.GlobalAvgPool2D(keepdims=True), layers.Reshape((4,)))

    keras.utils.set_random_seed(0)
    x = keras.Input((16, 16, 3))
    bodies = [mlp, vgg, resnet, mobilenet]
    return {b.__name__: keras.Model(x, layers.Dense(5, "softmax")(b(x))) for b in bodies}


def export_keras(folder: Path) -> None:
    import tensorflow as tf
    import tf2onnx

    settings = [(9, 1), (13, None), (15, 4), (18, None)]
    for (name, model), (opset, batch) in itertools.product(keras_models().items(), settings):
        tf2onnx.convert.from_function(
            tf.function(model),
            [tf.TensorSpec((batch, 16, 16, 3), name="x")],
            opset=opset,
            output_path=str(folder / f"tf2onnx-{name}-{opset}-{batch or 'free'}.onnx"),
        )


def difference(f: Any, path: Path, x: np.ndarray) -> float:
    """Return the largest gap to onnxruntime, which gets batches of the size that it insists on."""
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (source,) = session.get_inputs()
    size = source.shape[0] if isinstance(source.shape[0], int) else len(x)
    padded = np.resize(x, (math.ceil(len(x) / size), size, *x.shape[1:]))
    wanted = np.concatenate([session.run(None, {source.name: part})[0] for part in padded])
    if np.ptp(wanted, axis=0).max() < 10 * TOLERANCE:
        raise ValueError(f"{path} hardly depends on its input, so a match would show nothing.")
    got = np.asarray(f(x))
    return (
        float(np.abs(got - wanted[: len(x)]).max()) if got.shape[1:] == wanted.shape[1:] else np.inf
    )


def check(folder: Path, bounds: bool) -> list[float]:
    import lipjax
    from lipjax.errors import UnsupportedOperationError

    gaps = []
    for path in sorted(folder.glob("*.onnx")):
        f: Any = lipjax.load(path)
        x = np.random.default_rng(0).random((3, *f.input_shape), np.float32)
        gaps.append(
            difference(f, path, (x - 0.5) * np.array([1, 8, 32], np.float32)[:, None, None, None])
        )
        row = f"{path.stem:32} differs by {gaps[-1]:.1e}"
        try:
            if bounds:
                proved = lipjax.upper_bound(f, x).value
                row += f"  witnessed {lipjax.lower_bound(f, x).value:.3g}, proved {proved:.3g}"
        except UnsupportedOperationError as error:
            row += f"  no bound: {error.operation} in {error.layer}"
        print(row, flush=True)
    print(f"{len(gaps)} models, largest difference {max(gaps):.1e}")
    return gaps


def resnet18(folder: Path) -> list[float]:
    import huggingface_hub
    import matplotlib.cbook
    import PIL.Image
    import PIL.ImageOps
    import safetensors.torch

    import lipjax

    net = torch_resnet([64, 128, 256, 512], 2, 1000).eval()
    weights = huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    net.load_state_dict(safetensors.torch.load_file(weights))
    photo = PIL.Image.open(str(matplotlib.cbook.get_sample_data("grace_hopper.jpg", False)))
    image = np.asarray(PIL.ImageOps.fit(photo, (224, 224)), np.float32).transpose(2, 0, 1) / 255
    x = np.stack([image, image[..., ::-1]])
    mean, std = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)[
        ..., None, None
    ]

    gaps = []
    for dynamo, opset, batch in [(False, 13, "free"), (True, 20, 1)]:
        path = folder / f"{'dynamo' if dynamo else 'torchscript'}-resnet18-{opset}-{batch}.onnx"
        torch_export(net, x.shape[1:], path, dynamo, opset, batch)
        start = time.process_time()
        f: Any = lipjax.load(path)
        spent = time.process_time() - start
        gaps.append(difference(f, path, (x - mean) / std))
        print(f"{path.stem}: loads in {spent:.1f} CPU-seconds, differs by {gaps[-1]:.1e}")

    def on_pixels(pixels: Any) -> Any:
        return f((pixels - mean) / std)

    start = time.process_time()
    print(lipjax.upper_bound(on_pixels, x), f"\nin {time.process_time() - start:.0f} CPU-seconds")
    y = lipjax.predict(on_pixels, x).argmax(1)
    attack = lipjax.attack(on_pixels, x, y, eps=2 / 255, norm=math.inf, method="pgd", steps=5)
    print(f"Classes {y} become {lipjax.predict(on_pixels, attack.inputs).argmax(1)} within 2/255.")
    return gaps


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", choices=["torch", "keras", "check", "resnet18"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--bounds", action="store_true", help="also bound each checked model")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    if args.job in ("torch", "keras"):
        return (export_torch if args.job == "torch" else export_keras)(args.folder)
    gaps = check(args.folder, args.bounds) if args.job == "check" else resnet18(args.folder)
    sys.exit(0 if all(gap <= TOLERANCE for gap in gaps) else 1)


if __name__ == "__main__":
    main()
