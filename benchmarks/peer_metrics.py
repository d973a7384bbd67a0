"""LPIPS and DISTS in PyTorch, as in the authors' code: float32, whole images, one pass each."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional as F

from eusr_tf.metrics.learned import load_channel_weights
from eusr_tf.storage.pretrained import load_backbone_weights

_STAGES = (0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28)
_MEAN, _DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
_WINDOW = torch.tensor([[1.0, 2, 1], [2, 4, 2], [1, 2, 1]]) / 16


def _pool_l2(x: torch.Tensor) -> torch.Tensor:
    kernel = _WINDOW.expand(x.shape[1], 1, 3, 3)
    return (F.conv2d(x**2, kernel, None, 2, 1, groups=x.shape[1]) + 1e-12).sqrt()


def _average_pixels(x: torch.Tensor) -> torch.Tensor:
    return x.mean((0, 2, 3))


class LearnedMetrics:
    def __init__(self, vgg_path: str) -> None:
        weights = load_backbone_weights("vgg16", vgg_path)
        self.vgg = {key: torch.tensor(value) for key, value in weights.items()}
        self.lpips_weights = torch.tensor(load_channel_weights("lpips_vgg"))
        dists_weights = torch.tensor(load_channel_weights("dists"))
        self.alpha, self.beta = dists_weights / dists_weights.sum()

    @torch.inference_mode()
    def __call__(self, *images: np.ndarray) -> dict[str, float]:
        # The permuted layout is channels-last, which is PyTorch's faster one on a CPU.
        pair = [torch.tensor(image[None]).permute(0, 3, 1, 2) / 255 for image in images]
        return {"lpips_vgg": self._compute_lpips(pair), "dists": self._compute_dists(pair)}

    def _compute_maps(self, image: torch.Tensor, pool: Callable) -> list[torch.Tensor]:
        x, feature_maps = (image - _MEAN) / _DEVIATION, []
        for stage in _STAGES:
            x = pool(x) if feature_maps else x
            for index in stage:
                kernel, bias = (self.vgg[f"features.{index}.{name}"] for name in ("weight", "bias"))
                x = F.conv2d(x, kernel, bias, padding=1).relu_()
            feature_maps.append(x)
        return feature_maps

    def _compute_lpips(self, pair: list[torch.Tensor]) -> float:
        maps = [self._compute_maps(image, torch.nn.MaxPool2d(2)) for image in pair]
        distances = []
        for stage in zip(*maps, strict=True):
            x, y = (values / (values.norm(dim=1, keepdim=True) + 1e-10) for values in stage)
            distances.append(_average_pixels((x - y) ** 2))
        return float(self.lpips_weights @ torch.cat(distances))

    def _compute_dists(self, pair: list[torch.Tensor]) -> float:
        maps = [[image, *self._compute_maps(image, _pool_l2)] for image in pair]
        textures, structures = [], []
        for x, y in zip(*maps, strict=True):
            x_mean, y_mean = _average_pixels(x), _average_pixels(y)
            variances = _average_pixels((x - x_mean[:, None, None]) ** 2)
            variances += _average_pixels((y - y_mean[:, None, None]) ** 2)
            covariance = _average_pixels(x * y) - x_mean * y_mean
            textures.append((2 * x_mean * y_mean + 1e-6) / (x_mean**2 + y_mean**2 + 1e-6))
            structures.append((2 * covariance + 1e-6) / (variances + 1e-6))
        return float(1 - self.alpha @ torch.cat(textures) - self.beta @ torch.cat(structures))
