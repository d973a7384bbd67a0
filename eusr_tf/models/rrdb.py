"""RRDBNet (Wang et al., 2018), the generator of ESRGAN, BSRGAN and Real-ESRGAN."""

from typing import Any

import keras
import tensorflow as tf

from eusr_tf.models.base import ANY_IMAGE, Block, Generator, count_doublings, register
from eusr_tf.models.layers import make_conv, make_pytorch_initializer, pad_to_multiple

_RESIDUAL_SCALE = 0.2
_NEGATIVE_SLOPE = 0.2
_SIZE_MULTIPLE = 4  # With `unshuffle`, spandrel pads the input to a multiple of this.


class DenseBlock(Block):
    """Five convolutions, each of the input and all earlier outputs, added to the input."""

    def __init__(self, filters: int, growth: int, name: str) -> None:
        super().__init__(name=name)
        # He initialization, scaled by 0.1 as in the paper.
        self.convs = [
            make_conv(width, 3, f"{name}_conv{i}", keras.initializers.VarianceScaling(2 * 0.1**2))
            for i, width in enumerate([growth] * 4 + [filters])
        ]

    def call(self, x: tf.Tensor) -> tf.Tensor:
        features = x
        for conv in self.convs[:-1]:
            features = tf.concat([features, tf.nn.leaky_relu(conv(features), _NEGATIVE_SLOPE)], -1)
        return x + self.convs[-1](features) * _RESIDUAL_SCALE


class ResidualInResidualBlock(Block):
    """Three dense blocks, added to the input."""

    def __init__(self, filters: int, growth: int, name: str) -> None:
        super().__init__(name=name)
        self.blocks = [DenseBlock(filters, growth, f"{name}_dense{i}") for i in range(3)]

    def call(self, x: tf.Tensor) -> tf.Tensor:
        y = x
        for block in self.blocks:
            y = block(y)
        return x + y * _RESIDUAL_SCALE


@register
class RRDBNet(Generator):
    """A generator of one scale, whose dense blocks add `growth` channels per convolution.

    With `unshuffle`, the network runs on the input's `unshuffle` x `unshuffle` cells as channels.
    Real-ESRGAN uses 2 at scale 2 and 4 at scale 1.
    """

    def __init__(
        self,
        filters: int = 64,
        blocks: int = 23,
        scales: tuple[int, ...] = (4,),
        growth: int = 32,
        unshuffle: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(scales, **kwargs)
        self.filters, self.blocks, (scale,) = filters, blocks, scales
        self.growth, self.unshuffle = growth, unshuffle
        self.tile_alignment = unshuffle

        def make_outer_conv(name: str, width: int = filters) -> keras.layers.Conv2D:
            return make_conv(width, 3, name, make_pytorch_initializer())

        self.first = make_outer_conv("first")
        self.trunk = [ResidualInResidualBlock(filters, growth, f"block{i}") for i in range(blocks)]
        self.trunk_conv = make_outer_conv("trunk")
        self.ups = [make_outer_conv(f"up{i}") for i in range(count_doublings(scale * unshuffle))]
        self.hr_conv, self.last = make_outer_conv("hr"), make_outer_conv("last", 3)
        self.build(ANY_IMAGE)

    def call(self, lr: tf.Tensor, scale: int | None = None) -> tf.Tensor:
        scale, x = self.resolve_scale(scale), tf.cast(lr, tf.float32) / 255
        if self.unshuffle == 1:
            return self._upscale_features(x)
        _, height, width, _ = keras.ops.shape(x)
        x = tf.nn.space_to_depth(pad_to_multiple(x, _SIZE_MULTIPLE), self.unshuffle)
        return self._upscale_features(x)[:, : height * scale, : width * scale]

    def _upscale_features(self, x: tf.Tensor) -> tf.Tensor:
        """Return the SR image of 0 to 255 for `x`, the input of the first convolution."""
        x = shortcut = self.first(x)
        for block in self.trunk:
            x = block(x)
        x = shortcut + self.trunk_conv(x)
        for conv in self.ups:
            nearest = tf.nn.depth_to_space(tf.concat([x] * 4, -1), 2)
            x = tf.nn.leaky_relu(conv(nearest), _NEGATIVE_SLOPE)
        x = tf.nn.leaky_relu(self.hr_conv(x), _NEGATIVE_SLOPE)
        return tf.cast(self.last(x), tf.float32) * 255

    def get_receptive_radius(self, scale: int) -> int:
        return (15 * self.blocks + 5) * self.unshuffle

    def get_max_values_per_pixel(self, scale: int) -> int:
        return max((self.filters + 4 * self.growth) // self.unshuffle**2, self.filters * scale**2)
