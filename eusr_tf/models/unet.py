"""The U-Net discriminator with spectral normalization of Real-ESRGAN (Wang et al., 2021)."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from eusr_tf.models.base import ANY_IMAGE, Block, ImageModel, Shape, register
from eusr_tf.models.layers import make_conv, make_pytorch_initializer


class SpectralConv(Block):
    """A convolution without bias, divided by its kernel's largest singular value.

    Each training call runs one power iteration (Miyato et al., 2018). The gradient passes through
    the singular value, whereas `keras.layers.SpectralNormalization` overwrites the kernel.
    """

    def __init__(self, filters: int, size: int, strides: int, name: str) -> None:
        super().__init__(name=name)
        self.conv = make_conv(
            filters, size, f"{name}_conv", make_pytorch_initializer(), None, strides, use_bias=False
        )

    def build(self, input_shape: Shape) -> None:
        self.singular_vector = self.add_weight(
            (self.conv.filters, 1),
            "random_normal",
            trainable=False,
            autocast=False,
            aggregation="only_first_replica",
            name="singular_vector",
        )

    def reset_singular_vector(self) -> None:
        """Assign the exact singular vector of the current kernel."""
        matrix = self.conv.kernel.numpy().reshape(-1, self.conv.filters)
        self.singular_vector.assign(np.linalg.eigh(matrix.T @ matrix).eigenvectors[:, -1:])

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        y = self.conv(x)
        matrix = tf.reshape(tf.cast(self.conv.kernel, tf.float32), [-1, self.conv.filters])
        left_vector = tf.stop_gradient(tf.math.l2_normalize(matrix @ self.singular_vector))
        right_vector = tf.matmul(matrix, left_vector, transpose_a=True)
        if training:
            self.singular_vector.assign(tf.math.l2_normalize(right_vector))
        return y / tf.cast(tf.norm(right_vector), y.dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return self.conv.compute_output_shape(input_shape)


def upsample_bilinear(x: tf.Tensor) -> tf.Tensor:
    """Double the height and width of NHWC `x`, as `tf.image.resize` does.

    It uses slices, since XLA compiles the gradient of `tf.image.resize` only on some devices.
    """
    above, below = tf.concat([x[:, :1], x[:, :-1]], 1), tf.concat([x[:, 1:], x[:, -1:]], 1)
    phases = []
    for y in (0.75 * x + 0.25 * above, 0.75 * x + 0.25 * below):
        left = tf.concat([y[:, :, :1], y[:, :, :-1]], 2)
        right = tf.concat([y[:, :, 1:], y[:, :, -1:]], 2)
        phases += [0.75 * y + 0.25 * left, 0.75 * y + 0.25 * right]
    return tf.nn.depth_to_space(tf.concat(phases, -1), 2)


@register
class UNetDiscriminator(ImageModel):
    """Maps NHWC RGB of 0 to 255, of any size, to one logit per pixel.

    Its three encoder stages have 2, 4 and 8 times `filters` channels.
    """

    def __init__(self, filters: int = 64, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.filters = filters
        self.first = make_conv(filters, 3, "first", make_pytorch_initializer())
        self.downs = [SpectralConv(filters * 2 ** (i + 1), 4, 2, f"down{i}") for i in range(3)]
        self.ups = [SpectralConv(filters * 2 ** (2 - i), 3, 1, f"up{i}") for i in range(3)]
        self.heads = [SpectralConv(filters, 3, 1, f"head{i}") for i in range(2)]
        self.logit = make_conv(1, 3, "logit", make_pytorch_initializer())
        self.build(ANY_IMAGE)
        for conv in (*self.downs, *self.ups, *self.heads):
            conv.reset_singular_vector()

    def call(self, image: tf.Tensor, training: bool = False) -> tf.Tensor:
        x = tf.nn.leaky_relu(self.first(tf.cast(image, tf.float32) / 255), 0.2)
        shortcuts = []
        for conv in self.downs:
            shortcuts.append(x)
            x = tf.nn.leaky_relu(conv(x, training=training), 0.2)
        for conv, shortcut in zip(self.ups, reversed(shortcuts), strict=True):
            _, height, width, _ = keras.ops.shape(shortcut)
            x = upsample_bilinear(x)[:, :height, :width]  # An odd size was rounded up.
            x = tf.nn.leaky_relu(conv(x, training=training), 0.2) + shortcut
        for conv in self.heads:
            x = tf.nn.leaky_relu(conv(x, training=training), 0.2)
        return tf.cast(self.logit(x), tf.float32)
