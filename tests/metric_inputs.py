"""Inputs that the reference implementations scored, so they must never change."""

from pathlib import Path

import numpy as np

REFERENCE = Path(__file__).parent / "data/reference"


def make_test_pattern():
    """Return ramps, squares and noise, in an odd size."""
    i, j, c = np.ogrid[:205, :211, :3]
    image = abs((3 * i + (2 + c) * j) % 256 - 128) + 64 * ((i // 13 + j // 17 + c) % 2)
    image += (7 * i * i + 13 * j * j + (5 + c) * i * j + i * j * j) % 61
    return image.astype(np.uint8)


def blur_image(image):
    rows = image.astype(int) + np.roll(image, 1, 0)
    return ((rows + np.roll(rows, 1, 1)) // 4).astype(np.uint8)


def make_seeded_weights():
    """Return VGG-16 weights and LPIPS and DISTS weights, from RandomState's frozen stream."""
    rng = np.random.RandomState(0)
    vgg, channels = {}, 3
    indices = 0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28
    for index, filters in zip(indices, [64] * 2 + [128] * 2 + [256] * 3 + [512] * 6, strict=True):
        kernel = rng.uniform(-1, 1, (filters, channels, 3, 3)) * np.sqrt(2 / 3 / channels)
        vgg[f"features.{index}.weight"] = kernel.astype(np.float32)
        vgg[f"features.{index}.bias"] = rng.uniform(-0.1, 0.1, filters).astype(np.float32)
        channels = filters
    return vgg, {"lpips_vgg": rng.uniform(size=1472), "dists": rng.uniform(size=(2, 1475))}
