"""The EUSR generator (Kim and Lee, 2018): the paper's Fig. 1.

A layer's name is unique in its network, since it names the weights in a generator file.
"""

import math
from typing import Any

import tensorflow as tf
from keras.initializers import VarianceScaling

from eusr_tf.models.base import ANY_IMAGE, Block, Generator, Shape, count_doublings, register
from eusr_tf.models.layers import (
    MEAN_COLOR,
    crop_border,
    make_conv,
    make_last_initializer,
    pad_symmetric,
    upscale_bicubic,
)


class ResidualBlock(Block):
    """A convolution, a ReLU and a convolution, added to the input.

    The initial variance of its kernels is 1e-4 / `depth`, the number of blocks in its module. High
    learning rates then leave dead ReLUs, so with `he` the first kernel has He initialization.
    """

    def __init__(self, filters: int, size: int, depth: int, he: bool, name: str) -> None:
        super().__init__(name=name)

        def make_initializer() -> VarianceScaling:
            return VarianceScaling(1e-4 / depth, "fan_in", "untruncated_normal")

        first_initializer = "he_normal" if he else make_initializer()
        self.conv1 = make_conv(filters, size, f"{name}_conv1", first_initializer, "relu")
        self.conv2 = make_conv(filters, size, f"{name}_conv2", make_initializer())

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x + self.conv2(self.conv1(x))


def make_residual_blocks(filters: int, size: int, count: int, he: bool, name: str) -> list[Block]:
    """Return `count` residual blocks with `size` x `size` kernels."""
    return [ResidualBlock(filters, size, count, he, f"{name}_block{i}") for i in range(count)]


class ResidualModule(Block):
    """Residual blocks and one more convolution, added to the input."""

    def __init__(self, filters: int, blocks: int, he: bool, name: str) -> None:
        super().__init__(name=name)
        self.blocks = make_residual_blocks(filters, 3, blocks, he, name)
        self.conv = make_conv(filters, 3, f"{name}_conv", make_last_initializer(he))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        y = x
        for block in self.blocks:
            y = block(y)
        return x + self.conv(y)


class EnhancedUpscaling(Block):
    """Doubles the size. Four chained residual modules each give one pixel of a 2x2 cell."""

    def __init__(self, filters: int, blocks: int, he: bool, name: str) -> None:
        super().__init__(name=name)
        self.modules = [ResidualModule(filters, blocks, he, f"{name}_module{i}") for i in range(4)]

    def call(self, x: tf.Tensor) -> tf.Tensor:
        outputs = []
        for module in self.modules:
            x = module(x)
            outputs.append(x)
        return tf.nn.depth_to_space(tf.concat(outputs, -1), 2)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, height, width, channels = input_shape
        return batch, height and 2 * height, width and 2 * width, channels


@register
class EUSR(Generator):
    """The defaults are the paper's. Each scale has its own head, upscalers and last convolution.

    Beyond the paper, `skip` adds the bicubic upscaling to the output, and the input is divided by
    `pixel_scale`. At inference the input is padded symmetrically by `mirror` pixels, since zero
    padding shifts the colors at the border. `initializer="he"`, which `skip` implies, suits high
    learning rates: see `ResidualBlock` and `make_last_initializer`.
    """

    def __init__(
        self,
        filters: int = 64,
        blocks: int = 80,
        upscale_blocks: int = 2,
        head_blocks: int = 2,
        scales: tuple[int, ...] = (2, 4, 8),
        skip: bool = False,
        pixel_scale: float = 1.0,
        mirror: int = 0,
        initializer: str = "paper",
        **kwargs: Any,
    ) -> None:
        super().__init__(scales, **kwargs)
        self.filters, self.blocks, self.upscale_blocks = filters, blocks, upscale_blocks
        self.head_blocks, self.skip, self.pixel_scale = head_blocks, skip, pixel_scale
        self.mirror, self.initializer = mirror, initializer
        if initializer not in ("paper", "he"):
            raise ValueError(f"initializer={initializer!r} must be 'paper' or 'he'.")
        he = skip or initializer == "he"
        self.first = make_conv(filters, 3, "first")
        self.heads = [
            make_residual_blocks(filters, 5, head_blocks, he, f"x{s}_head") for s in scales
        ]
        self.shared = ResidualModule(filters, blocks, he, "shared")
        self.upscalers = [
            [
                EnhancedUpscaling(filters, upscale_blocks, he, f"x{s}_up{i}")
                for i in range(count_doublings(s))
            ]
            for s in scales
        ]
        self.lasts = [make_conv(3, 3, f"x{s}_last", make_last_initializer(he)) for s in scales]
        self.build(ANY_IMAGE)

    def call(self, lr: tf.Tensor, scale: int | None = None, training: bool = False) -> tf.Tensor:
        scale, padding = self.resolve_scale(scale), 0 if training else self.mirror
        branch, lr = self.scales.index(scale), tf.cast(lr, tf.float32)
        x = self.first((pad_symmetric(lr, padding) - MEAN_COLOR) / self.pixel_scale)
        for layer in (*self.heads[branch], self.shared, *self.upscalers[branch]):
            x = layer(x)
        detail = tf.cast(self.lasts[branch](x), tf.float32) * self.pixel_scale
        detail = crop_border(detail, padding * scale)
        return detail + (upscale_bicubic(lr, scale) if self.skip else MEAN_COLOR)

    def get_receptive_radius(self, scale: int) -> int:
        upscaling = 4 * (2 * self.upscale_blocks + 1) * (2 - 2 / scale)
        return math.ceil(2 + 4 * self.head_blocks + 2 * self.blocks + upscaling + 1 / scale)
