"""MS-LapSRN (Lai, Huang, Ahuja and Yang, 2018): one recursive level, shared by the pyramid."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Conv2DTranspose

from eusr_tf.models.base import ANY_IMAGE, Generator, count_doublings, register
from eusr_tf.models.layers import make_conv, to_luma, upscale_bicubic

_DEPTH = 5
_BILINEAR = np.outer([0.25, 0.75, 0.75, 0.25], [0.25, 0.75, 0.75, 0.25])


@register
class LapSRN(Generator):
    """Like the authors' network, it processes luma only. Color is upscaled by bicubic.

    `blocks` counts the recursions.
    """

    def __init__(
        self, filters: int = 64, blocks: int = 8, scales: tuple[int, ...] = (2, 4, 8), **kwargs: Any
    ) -> None:
        super().__init__(scales, **kwargs)
        self.filters, self.blocks = filters, blocks
        self.first = make_conv(filters, 3, "first", keras.initializers.RandomNormal(stddev=0.001))
        self.convs = [make_conv(filters, 3, f"conv{i}", "he_normal") for i in range(_DEPTH)]
        options = {"strides": 2, "padding": "same", "data_format": "channels_last"}
        self.up = Conv2DTranspose(filters, 3, kernel_initializer="he_normal", name="up", **options)
        self.detail = make_conv(1, 3, "detail", "he_normal")
        # The image itself passes through this layer, so it stays float32 under any policy.
        self.image_up = Conv2DTranspose(
            1, 4, use_bias=False, dtype="float32", autocast=False, name="image_up", **options
        )
        self.build(ANY_IMAGE)
        self.image_up.kernel.assign(_BILINEAR[..., None, None])

    def call(self, lr: tf.Tensor, scale: int | None = None) -> tf.Tensor:
        scale, lr = self.resolve_scale(scale), tf.cast(lr, tf.float32)
        image = to_luma(lr) / 255
        features = self.first(image)
        for _ in range(count_doublings(scale)):
            x = features
            for _ in range(self.blocks):
                for layer in self.convs:
                    x = layer(tf.nn.leaky_relu(x, 0.2))
                x += features
            features = self.up(tf.nn.leaky_relu(x, 0.2))
            image = self.image_up(image) + tf.cast(self.detail(features), tf.float32)
        color = upscale_bicubic(lr, scale)
        return color + (image * 255 - to_luma(color))

    def get_receptive_radius(self, scale: int) -> int:
        return 2 + math.ceil((_DEPTH * self.blocks + 1) * (2 - 2 / scale))
