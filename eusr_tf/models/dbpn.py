"""D-DBPN (Haris, Shakhnarovich and Ukita, 2018): densely connected back-projection."""

from typing import Any

import keras
import tensorflow as tf

from eusr_tf.models.base import ANY_IMAGE, Block, Generator, Shape, register
from eusr_tf.models.layers import make_conv, make_prelu


class Projection(Block):
    """Projects to the other resolution and back, and adds the projection of the residual.

    With `dense`, it first merges the channels of all earlier stages.
    """

    def __init__(self, filters: int, scale: int, *, up: bool, dense: bool, name: str) -> None:
        super().__init__(name=name)
        self.filters, self.factor = filters, scale if up else 1 / scale

        def make_resampler(index: int, up: bool) -> keras.Layer:
            layer_class = keras.layers.Conv2DTranspose if up else keras.layers.Conv2D
            options = {"data_format": "channels_last", "kernel_initializer": "he_normal"}
            return layer_class(
                filters, scale + 4, scale, "same", name=f"{name}_conv{index}", **options
            )

        self.convs = [make_resampler(0, up), make_resampler(1, not up), make_resampler(2, up)]
        if dense:
            self.convs.append(make_conv(filters, 1, f"{name}_merge", "he_normal"))
        self.prelus = [make_prelu(f"{name}_prelu{i}") for i in range(len(self.convs))]

    def call(self, x: tf.Tensor) -> tf.Tensor:
        def apply_conv(index: int, x: tf.Tensor) -> tf.Tensor:
            return self.prelus[index](self.convs[index](x))

        if len(self.convs) > 3:
            x = apply_conv(3, x)
        projected = apply_conv(0, x)
        return projected + apply_conv(2, apply_conv(1, projected) - x)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        sizes = (size and int(size * self.factor) for size in input_shape[1:3])
        return input_shape[0], *sizes, self.filters


@register
class DBPN(Generator):
    """A generator of one scale, with `blocks` stages."""

    def __init__(
        self, filters: int = 64, blocks: int = 7, scales: tuple[int, ...] = (4,), **kwargs: Any
    ) -> None:
        super().__init__(scales, **kwargs)
        self.filters, self.blocks, (scale,) = filters, blocks, scales
        self.firsts = [
            make_conv(4 * filters, 3, "first0", "he_normal"),
            make_prelu("first_prelu0"),
            make_conv(filters, 1, "first1", "he_normal"),
            make_prelu("first_prelu1"),
        ]
        self.ups = [
            Projection(filters, scale, up=True, dense=i > 1, name=f"up{i}") for i in range(blocks)
        ]
        self.downs = [
            Projection(filters, scale, up=False, dense=i > 0, name=f"down{i}")
            for i in range(blocks - 1)
        ]
        self.last = make_conv(3, 3, "last", "he_normal")
        self.build(ANY_IMAGE)

    def call(self, lr: tf.Tensor, scale: int | None = None) -> tf.Tensor:
        self.resolve_scale(scale)
        x = tf.cast(lr, tf.float32) / 255
        for layer in self.firsts:
            x = layer(x)
        lr_features, hr_features = [], [self.ups[0](x)]
        for down, up in zip(self.downs, self.ups[1:], strict=True):
            lr_features.append(down(tf.concat(hr_features, -1)))
            hr_features.append(up(tf.concat(lr_features, -1)))
        return tf.cast(self.last(tf.concat(hr_features, -1)), tf.float32) * 255

    def get_receptive_radius(self, scale: int) -> int:
        # An up- and down-projection adds 1 to the radius, or 2 with the kernels of x2 and x3.
        return (2 if scale < 4 else 1) * 3 * self.blocks + 2

    def get_max_values_per_pixel(self, scale: int) -> int:
        return self.blocks * self.filters * scale**2
