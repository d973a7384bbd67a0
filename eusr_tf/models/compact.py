"""Beyond the paper: a light generator that computes all its features at the LR size."""

from typing import Any

import keras
import tensorflow as tf

from eusr_tf.models.base import ANY_IMAGE, Generator, register
from eusr_tf.models.eusr import make_residual_blocks
from eusr_tf.models.layers import (
    MEAN_COLOR,
    compute_bicubic_cells,
    crop_border,
    make_conv,
    make_last_initializer,
    make_sequence,
    pad_symmetric,
    shuffle_pixels,
)

_PIXEL_SCALE = 64  # It gives a standard deviation near 1, which suits high learning rates.
_PADDING = 5  # In LR pixels.


@register
class Compact(Generator):
    """EUSR's residual blocks and one pixel shuffle, added to the bicubic upscaling.

    It has one scale, which may be any positive integer.
    """

    def __init__(
        self, filters: int = 64, blocks: int = 8, scales: tuple[int, ...] = (4,), **kwargs: Any
    ) -> None:
        super().__init__(scales, **kwargs)
        self.filters, self.blocks, (scale,) = filters, blocks, scales
        self.trunk = make_sequence(
            [
                make_conv(filters, 3, "first"),
                *make_residual_blocks(filters, 3, blocks, he=True, name="trunk"),
                make_conv(3 * scale**2, 3, "last", make_last_initializer(small=True)),
            ],
            name="trunk",
        )
        self.build(ANY_IMAGE)
        self.trunk(keras.KerasTensor(ANY_IMAGE))  # It records the output shape for `summary`.

    def call(self, lr: tf.Tensor, scale: int | None = None, training: bool = False) -> tf.Tensor:
        scale, lr = self.resolve_scale(scale), tf.cast(lr, tf.float32)
        x = (lr - MEAN_COLOR) / _PIXEL_SCALE
        # Zero padding shifts the colors at the border. In training, padding would double the cost.
        padding = 0 if training else _PADDING
        detail = crop_border(self.trunk(pad_symmetric(x, padding)), padding)
        cells = tf.cast(detail, tf.float32) * _PIXEL_SCALE + compute_bicubic_cells(lr, scale)
        return shuffle_pixels(cells, scale)

    def get_receptive_radius(self, scale: int) -> int:
        return 2 * self.blocks + 2

    def get_max_values_per_pixel(self, scale: int) -> int:
        return max(self.filters, 3 * scale**2)
