"""The networks in PyTorch, and their conversion to ncnn's format."""

import itertools
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


def make_conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2)


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x).add_(x)


def make_blocks(filters: int, count: int, size: int = 3) -> list[nn.Module]:
    return [
        Residual(
            make_conv(filters, filters, size),
            nn.ReLU(inplace=True),
            make_conv(filters, filters, size),
        )
        for _ in range(count)
    ]


class Upscaling(nn.ModuleList):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.pixel_shuffle(torch.cat([x := module(x) for module in self], 1), 2)


def build_eusr(
    filters: int = 64, depth: int = 80, upscale_blocks: int = 2, head_blocks: int = 2
) -> nn.Sequential:
    """Return the x4 branch of EUSR."""

    def make_module(count: int) -> nn.Module:
        return Residual(*make_blocks(filters, count), make_conv(filters, filters))

    upscaling = [Upscaling(make_module(upscale_blocks) for _ in range(4)) for _ in range(2)]
    return nn.Sequential(
        make_conv(3, filters),
        *make_blocks(filters, head_blocks, 5),
        make_module(depth),
        *upscaling,
        make_conv(filters, 3),
    )


def build_discriminator() -> nn.Sequential:
    layers: list[nn.Module] = []
    for i, (inputs, outputs) in enumerate(
        itertools.pairwise([3, 32, 32, 64, 64, 128, 128, 256, 256, 512, 512])
    ):
        norm = [nn.BatchNorm2d(outputs)] if i else []
        layers += [make_conv(inputs, outputs, 3, 1 + i % 2), *norm, nn.LeakyReLU(0.2, inplace=True)]
    return nn.Sequential(
        *layers, nn.Flatten(), nn.Linear(512 * 36, 1024), nn.LeakyReLU(0.2), nn.Linear(1024, 1)
    )


def build_compact(filters: int, depth: int) -> nn.Sequential:
    """Return `compact`, without its bicubic skip."""
    return nn.Sequential(
        make_conv(3, filters),
        *make_blocks(filters, depth),
        make_conv(filters, 48),
        nn.PixelShuffle(4),
    )


def build_real_esrgan(depth: int) -> nn.Sequential:
    """Return Real-ESRGAN's SRVGGNetCompact, without its cheap nearest-neighbor skip."""
    body = [
        layer for i in range(depth + 1) for layer in (make_conv(64 if i else 3, 64), nn.PReLU(64))
    ]
    return nn.Sequential(*body, make_conv(64, 48), nn.PixelShuffle(4))


def write_ncnn(network: nn.Module, param_path: Path) -> None:
    """Write `network`, one of those above, to `param_path` and its .bin. The input is b0."""
    lines, weights, blobs = ["Input in 0 1 b0"], [], (f"b{i}" for i in itertools.count(1))

    def add_layer(
        layer_type: str, inputs: list[str], settings: str = "", outputs: int = 1
    ) -> list[str]:
        names = [next(blobs) for _ in range(outputs)]
        blob_names = " ".join(inputs + names)
        lines.append(f"{layer_type} l{len(lines)} {len(inputs)} {outputs} {blob_names} {settings}")
        return names

    def convert_module(layer: nn.Module, x: str) -> str:
        if isinstance(layer, nn.Conv2d):
            weights.extend([torch.zeros(1), layer.weight, layer.bias])  # The zero tags float32.
            settings = f"0={layer.out_channels} 1={layer.kernel_size[0]} 4={layer.padding[0]} 5=1"
            return add_layer("Convolution", [x], f"{settings} 6={layer.weight.numel()}")[0]
        if isinstance(layer, nn.ReLU):
            lines[-1] += " 9=1"  # Fused, as ncnn's optimizer would have it.
            return x
        if isinstance(layer, nn.PReLU):
            weights.append(layer.weight)
            return add_layer("PReLU", [x], f"0={layer.num_parameters}")[0]
        if isinstance(layer, nn.PixelShuffle):
            return add_layer("PixelShuffle", [x], f"0={layer.upscale_factor}")[0]
        if isinstance(layer, Upscaling):
            parts = []
            for module in layer:
                x, part = add_layer("Split", [convert_module(module, x)], outputs=2)
                parts.append(part)
            return add_layer("PixelShuffle", add_layer("Concat", parts), "0=2")[0]
        if isinstance(layer, Residual):
            x, skip = add_layer("Split", [x], outputs=2)
        for child in layer.children():
            x = convert_module(child, x)
        return add_layer("BinaryOp", [x, skip])[0] if isinstance(layer, Residual) else x

    convert_module(network, "b0")
    param_path.write_text("\n".join(["7767517", f"{len(lines)} {next(blobs)[1:]}", *lines, ""]))
    np.concatenate([w.detach().numpy().ravel() for w in weights]).tofile(
        param_path.with_suffix(".bin")
    )
