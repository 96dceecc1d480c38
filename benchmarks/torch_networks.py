"""PyTorch twins of the benchmark's networks, with the same weights."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks.networks import Layer


class TorchNetwork(torch.nn.Module):
    """The twin of a `FlaxNetwork`. It takes NCHW images, and is fastest on channels-last ones."""

    def __init__(self, layers: tuple[Layer, ...], params: dict[str, Any]) -> None:
        super().__init__()
        self.layers = layers
        ordered = [params[name] for name in sorted(params, key=lambda n: (n[0], len(n), n))]
        self.kernels = torch.nn.ParameterList(_kernel(layer["kernel"]) for layer in ordered)
        self.biases = torch.nn.ParameterList(torch.tensor(np.array(p["bias"])) for p in ordered)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weights = list(zip(self.kernels, self.biases, strict=True))

        def conv(x: torch.Tensor, stride: int = 1) -> torch.Tensor:
            kernel, bias = weights.pop(0)
            return functional.conv2d(x, kernel, bias, stride, kernel.shape[-1] // 2)

        def dense(x: torch.Tensor) -> torch.Tensor:
            flat = x.permute(0, 2, 3, 1).flatten(1) if x.ndim == 4 else x
            return functional.linear(flat, *weights.pop(0))

        for kind, *sizes in self.layers:
            if kind == "dense":
                x = dense(x).relu_()
            elif kind == "conv":
                x = conv(x).relu_()
            elif kind == "pool":
                x = functional.max_pool2d(x, 2)
            elif kind == "mean":
                x = x.mean((2, 3))
            else:
                inner = conv(conv(x, sizes[1]).relu_())
                x = (inner + (conv(x, sizes[1]) if sizes[1] > 1 else x)).relu_()
        return dense(x)


def _kernel(kernel: Any) -> torch.Tensor:
    tensor = torch.tensor(np.array(kernel))
    if tensor.ndim == 2:
        return tensor.T.contiguous()
    return tensor.permute(3, 2, 0, 1).clone(memory_format=torch.channels_last)


def channels_last(images: np.ndarray) -> torch.Tensor:
    """Return NHWC images as the NCHW tensor that shares their layout."""
    return torch.from_numpy(np.array(images)).permute(0, 3, 1, 2)


class TorchOVANet(torch.nn.Module):
    """The twin of `OVANet(mnist_cnn(...))`, with all sub-networks in grouped operations."""

    def __init__(self, params: dict[str, Any]) -> None:
        super().__init__()
        self.groups = len(params)
        layers = [
            [params[f"class_{i}"][name] for i in range(self.groups)]
            for name in ("Conv_0", "Conv_1", "Dense_0", "Dense_1")
        ]
        kernels = [[_kernel(part["kernel"]) for part in layer] for layer in layers]
        convs = [torch.cat(k).clone(memory_format=torch.channels_last) for k in kernels[:2]]
        self.kernels = torch.nn.ParameterList([*convs, *map(torch.stack, kernels[2:])])
        self.biases = torch.nn.ParameterList(
            torch.tensor(np.array([part["bias"] for part in layer])) for layer in layers
        )
        self.vectors = [
            torch.randn(1, self.groups, 28, 28),
            torch.randn(1, len(convs[0]), 12, 12),
            torch.randn(self.groups, self.kernels[2].shape[2], 1),
        ]
        for _ in range(100):
            self.constant()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for i, groups in enumerate((1, self.groups)):
            x = functional.conv2d(x, self.kernels[i], self.biases[i].flatten(), groups=groups)
            x = functional.max_pool2d(x, 2).relu_()
        x = x.unflatten(1, (self.groups, -1)).permute(1, 0, 3, 4, 2).flatten(2)
        x = torch.baddbmm(self.biases[2][:, None], x, self.kernels[2].mT).relu_()
        return torch.baddbmm(self.biases[3][:, None], x, self.kernels[3].mT)[..., 0].T

    def constant(self) -> torch.Tensor:
        """Return Eq. 14, by one warm-started step of power iteration on each true operator."""
        product = self.kernels[3].flatten(1).norm(dim=1)
        for i, (kernel, old) in enumerate(zip(self.kernels, self.vectors, strict=False)):
            vector = functional.normalize(old.reshape(self.groups, -1)).reshape(old.shape)
            is_conv = kernel.ndim == 4
            image = (
                functional.conv2d(vector, kernel, groups=self.groups)
                if is_conv
                else kernel @ vector
            )
            with torch.no_grad():
                self.vectors[i] = (
                    functional.conv_transpose2d(image, kernel, groups=self.groups)
                    if is_conv
                    else kernel.mT @ image
                )
            product = product * image.reshape(self.groups, -1).norm(dim=1)
        return product.norm()
