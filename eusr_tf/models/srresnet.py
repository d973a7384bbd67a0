"""SRResNet (Ledig et al., 2017), which is also SRGAN's generator."""

import math
from typing import Any

import keras
import tensorflow as tf

from eusr_tf.models.base import ANY_IMAGE, Generator, count_doublings, register
from eusr_tf.models.layers import make_conv, make_prelu


@register
class SRResNet(Generator):
    """A generator of one scale, with `blocks` batch-normalized residual blocks."""

    def __init__(
        self, filters: int = 64, blocks: int = 16, scales: tuple[int, ...] = (4,), **kwargs: Any
    ) -> None:
        super().__init__(scales, **kwargs)
        self.filters, self.blocks, (scale,) = filters, blocks, scales
        inner, ups = range(2 * blocks + 1), range(count_doublings(scale))
        self.first, self.first_prelu = make_conv(filters, 9, "first"), make_prelu("first_prelu")
        self.convs = [make_conv(filters, 3, f"conv{i}") for i in inner]
        self.norms = [keras.layers.BatchNormalization(momentum=0.9, name=f"norm{i}") for i in inner]
        self.prelus = [make_prelu(f"prelu{i}") for i in range(blocks)]
        self.ups = [make_conv(4 * filters, 3, f"up{i}") for i in ups]
        self.up_prelus = [make_prelu(f"up_prelu{i}") for i in ups]
        self.last = make_conv(3, 9, "last")
        self.build(ANY_IMAGE)

    def call(self, lr: tf.Tensor, scale: int | None = None, training: bool = False) -> tf.Tensor:
        def apply_conv_norm(index: int, x: tf.Tensor) -> tf.Tensor:
            return self.norms[index](self.convs[index](x), training=training)

        self.resolve_scale(scale)
        # Inputs are 0 to 1 and outputs -1 to 1, as in its paper.
        x = shortcut = self.first_prelu(self.first(tf.cast(lr, tf.float32) / 255))
        for block, activation in enumerate(self.prelus):
            x += apply_conv_norm(2 * block + 1, activation(apply_conv_norm(2 * block, x)))
        x = shortcut + apply_conv_norm(-1, x)
        for up, activation in zip(self.ups, self.up_prelus, strict=True):
            x = tf.nn.depth_to_space(activation(up(x)), 2)
        return (tf.cast(self.last(x), tf.float32) + 1) * 127.5

    def get_receptive_radius(self, scale: int) -> int:
        return 4 + 2 * self.blocks + 1 + 2 + math.ceil(4 / scale)
