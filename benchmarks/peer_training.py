"""The training step in PyTorch, for the settings of a `TrainConfig`. All weights are random."""

import collections
import itertools
from collections.abc import Callable

import peer_networks
import torch
from torch import nn
from torch.nn import functional as F

from eusr_tf import TrainConfig


class SOAP:
    """The algorithm of eusr_tf: kernels of one shape are stacked, and biases use Adam."""

    def __init__(self, weights: list[nn.Parameter], learning_rate: float) -> None:
        self.weights, self.learning_rate, self.steps = weights, learning_rate, 0
        self.adam = torch.optim.Adam([w for w in weights if w.ndim != 4], learning_rate, fused=True)
        self.groups = collections.defaultdict(list)
        for kernel in (w for w in weights if w.ndim == 4):
            self.groups[kernel.shape].append(kernel)
        self.states = {}
        for (outputs, inputs, height, width), kernels in self.groups.items():
            lengths = outputs, height * width, inputs
            mean = torch.zeros(len(kernels), *lengths)
            covariances = [torch.zeros(len(kernels), length, length) for length in lengths]
            self.states[kernels[0].shape] = mean, mean.clone(), covariances, []

    @torch.no_grad()
    def step(self) -> None:
        self.adam.step()
        for shape, kernels in self.groups.items():
            mean, square, covariances, bases = self.states[shape]
            count, *lengths = mean.shape
            rows = gradients = torch.stack([k.grad.permute(0, 2, 3, 1) for k in kernels])
            for length, covariance in zip(lengths, covariances, strict=True):
                rows = rows.reshape(count, length, -1)
                covariance.baddbmm_(rows, rows.mT, beta=0.99, alpha=0.01)
                rows = rows.mT
            if self.steps % 19 == 0:
                bases[:] = [torch.linalg.eigh(covariance)[1] for covariance in covariances]
            mean.lerp_(gradients.view_as(mean), 0.1)
            square.lerp_(_rotate_axes(gradients, bases).view_as(mean).square_(), 0.01)
            update = _rotate_axes(mean, bases).view_as(mean) * (square + 1e-20).rsqrt_()
            for basis in bases[::-1]:
                update = basis @ update.reshape(count, -1, basis.shape[1]).mT
            updates = update.view_as(gradients).permute(0, 1, 4, 2, 3).unbind()
            torch._foreach_mul_(kernels, 1 - 0.05 * self.learning_rate)
            torch._foreach_add_(kernels, updates, alpha=-self.learning_rate)
        self.steps += 1

    def zero_grad(self) -> None:
        for weight in self.weights:
            weight.grad = None


def _rotate_axes(x: torch.Tensor, bases: list[torch.Tensor]) -> torch.Tensor:
    for basis in bases:
        x = x.reshape(len(x), basis.shape[1], -1).mT @ basis
    return x


class Features(nn.ModuleList):
    """VGG-16's layers 2_2, 3_3 and 4_3, with each position scaled to a root mean square of 1."""

    def __init__(self) -> None:
        super().__init__()
        for widths in (3, 64, 64), (64, 128, 128), (128, 256, 256, 256), (256, 512, 512, 512):
            stage = nn.Sequential(*[nn.MaxPool2d(2)] * (widths[0] > 3))
            for inputs, outputs in itertools.pairwise(widths):
                stage.extend([peer_networks.make_conv(inputs, outputs), nn.ReLU(inplace=True)])
            self.append(stage)
        self.requires_grad_(False)

    def forward(self, image: torch.Tensor) -> list[torch.Tensor]:
        x = image[:, :, 2:-2, 2:-2] / 58 - 2
        maps = [x := stage(x) for stage in self][1:]
        return [x * (x.square().mean(1, keepdim=True) + 1e-4).rsqrt() for x in maps]


def _make_leaky_stack(*layers: tuple[int, int, int]) -> nn.Sequential:
    """Return convolutions of (inputs, outputs, size), with stride 2 at size 4, and a logit."""
    network = nn.Sequential()
    for inputs, outputs, size in layers:
        network.append(nn.Conv2d(inputs, outputs, size, 1 + (size == 4), (size - 1) // 2))
        network.append(nn.LeakyReLU(0.2, inplace=True))
    return network.append(peer_networks.make_conv(outputs, 1))


class LightDiscriminators(nn.Module):
    """The patch discriminator and the feature discriminator."""

    def __init__(self) -> None:
        super().__init__()
        self.patch = _make_leaky_stack(
            (3, 24, 4), (24, 24, 3), (24, 48, 4), (48, 48, 3), (48, 96, 4)
        )
        self.heads = nn.ModuleList(
            _make_leaky_stack((depth, 48, 1), (48, 48, size))
            for depth, size in ((128, 4), (256, 3), (512, 3))
        )

    def forward(self, image: torch.Tensor, maps: list[torch.Tensor]) -> list[torch.Tensor]:
        detail = torch.asinh((image[:, :, 2:-2, 2:-2] - F.avg_pool2d(image, 5, 1)) / 3)
        return [self.patch(detail), *(head(x) for head, x in zip(self.heads, maps, strict=True))]


def _build_networks(config: TrainConfig) -> list[nn.Module]:
    shape = config.get_model_config()
    sizes = shape.filters, shape.blocks, shape.upscale_blocks, shape.head_blocks
    generator = (
        peer_networks.build_compact(*sizes[:2])
        if shape.model == "compact"
        else peer_networks.build_eusr(*sizes)
    )
    if config.phase == "pretrain":
        return [generator]
    is_paper = config.discriminator == "paper"
    return [generator, peer_networks.build_discriminator() if is_paper else LightDiscriminators()]


def make_step(config: TrainConfig, use_bfloat16: bool) -> Callable[[], None]:
    """Return a function that runs one step of `config` on one batch, which is in memory."""
    layout = torch.channels_last
    networks = [network.to(memory_format=layout) for network in _build_networks(config)]
    features = Features().to(memory_format=layout) if "features" in config.loss_weights else None
    weights = [list(network.parameters()) for network in networks]
    optimizers = [
        SOAP(parameters, 1e-5)
        if config.optimizer == "soap"
        else torch.optim.Adam(parameters, 1e-5, fused=True)
        for parameters in weights
    ]
    lr, hr = (
        (255 * torch.rand(config.batch_size, 3, length, length)).contiguous(memory_format=layout)
        for length in (config.patch_size, 4 * config.patch_size)
    )

    def compute_losses() -> list[torch.Tensor]:
        sr = networks[0](lr).float()
        error = sr - hr
        loss = error.abs().mean()
        if config.phase == "pretrain":
            return [loss]
        if features:
            maps = features(hr), features(sr)
            loss = loss + sum(map(F.mse_loss, *maps, strict=True))
            real, generated = map(networks[1], (hr, sr), maps, strict=True)
        else:
            edges = error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()
            # PyTorch has no DCT, so it gets Eq. 3 in its cheaper, equal form.
            loss = loss + 0.1 * edges + 0.012 * error.square().mean()
            real, generated = ([networks[1](x / 127.5 - 1)] for x in (hr, sr))
        return [
            loss + sum(F.softplus(-x).mean() for x in generated),
            sum(F.softplus(x).mean() for x in (*generated, *(-x for x in real))),
        ]

    def run_step() -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
            losses = compute_losses()
        for total, parameters in zip(losses, weights, strict=True):
            total.backward(inputs=parameters, retain_graph=total is not losses[-1])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return run_step
