"""SRVGGNetCompact (Wang et al., 2021), the light generator of Real-ESRGAN."""

from typing import Any

import keras
import tensorflow as tf

from eusr_tf.models.base import ANY_IMAGE, Generator, register
from eusr_tf.models.layers import make_conv, make_pytorch_initializer, shuffle_pixels


@register
class SRVGG(Generator):
    """Convolutions with PReLUs and one pixel shuffle, added to the nearest-neighbor upscaling.

    `blocks` counts the convolutions between the first and the last. It has one scale.
    """

    def __init__(
        self, filters: int = 64, blocks: int = 32, scales: tuple[int, ...] = (4,), **kwargs: Any
    ) -> None:
        super().__init__(scales, **kwargs)
        self.filters, self.blocks, (scale,) = filters, blocks, scales
        indices = range(blocks + 1)
        self.convs = [
            make_conv(filters, 3, f"conv{i}", make_pytorch_initializer()) for i in indices
        ]
        self.prelus = [
            keras.layers.PReLU(
                keras.initializers.Constant(0.25), shared_axes=[1, 2], name=f"prelu{i}"
            )
            for i in indices
        ]
        self.last = make_conv(3 * scale**2, 3, "last", make_pytorch_initializer())
        self.build(ANY_IMAGE)

    def call(self, lr: tf.Tensor, scale: int | None = None) -> tf.Tensor:
        scale, lr = self.resolve_scale(scale), tf.cast(lr, tf.float32)
        x = lr / 255
        for conv, prelu in zip(self.convs, self.prelus, strict=True):
            x = prelu(conv(x))
        residual = tf.cast(self.last(x), tf.float32) * 255
        return shuffle_pixels(residual + tf.concat([lr] * scale**2, -1), scale)

    def get_receptive_radius(self, scale: int) -> int:
        return self.blocks + 2

    def get_max_values_per_pixel(self, scale: int) -> int:
        return max(self.filters, 3 * scale**2)
