"""Layers, initializers and image operations that the networks share."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

MEAN_COLOR = (255 * 0.4488, 255 * 0.4371, 255 * 0.4040)  # Of DIV2K.


def make_conv(
    filters: int,
    size: int,
    name: str,
    initializer: Any = "glorot_uniform",
    activation: str | None = None,
    strides: int = 1,
    use_bias: bool = True,
) -> keras.layers.Conv2D:
    """Return an NHWC convolution with a `size` x `size` kernel and zero padding."""
    return keras.layers.Conv2D(
        filters,
        size,
        strides,
        "same",
        "channels_last",
        activation=activation,
        use_bias=use_bias,
        kernel_initializer=initializer,
        name=name,
    )


def make_sequence(layers: list[keras.Layer], name: str) -> keras.Sequential:
    """Return a `Sequential` that calls `layers` in a loop, at any input size.

    If Keras built it, it would fix the size, and a deep one would exceed the recursion limit.
    """
    sequence = keras.Sequential(layers, name=name)
    sequence.built = True
    return sequence


def make_last_initializer(small: bool) -> keras.initializers.Initializer:
    """Return Glorot's initializer for the end of a residual branch, scaled by 0.1 if `small`."""
    return keras.initializers.VarianceScaling(0.01 if small else 1.0, "fan_avg", "uniform")


def make_pytorch_initializer() -> keras.initializers.Initializer:
    """Return the default kernel initializer of PyTorch's `Conv2d`."""
    return keras.initializers.VarianceScaling(1 / 3, "fan_in", "uniform")


def make_prelu(name: str) -> keras.layers.PReLU:
    """Return a PReLU with one slope for all channels."""
    return keras.layers.PReLU(keras.initializers.Constant(0.25), shared_axes=[1, 2, 3], name=name)


def pad_symmetric(images: tf.Tensor, padding: int) -> tf.Tensor:
    """Pad the height and width of NHWC `images` symmetrically by `padding` pixels.

    Unlike `tf.pad`, this supports a `padding` larger than the image.
    """
    if not padding:
        return images
    for axis in (1, 2):
        length = tf.shape(images)[axis]
        indices = (tf.range(-padding, length + padding) + 2 * padding * length) % (2 * length)
        images = tf.gather(images, tf.minimum(indices, 2 * length - 1 - indices), axis=axis)
    return images


def pad_to_multiple(images: tf.Tensor, multiple: int) -> tf.Tensor:
    """Pad the bottom and right of NHWC `images` by reflection, to a `multiple` of pixels."""
    for axis in (1, 2):
        length = keras.ops.shape(images)[axis]
        indices = tf.range((length + multiple - 1) // multiple * multiple)
        reflected = tf.maximum(tf.minimum(indices, 2 * length - 2 - indices), 0)
        images = tf.gather(images, reflected, axis=axis)
    return images


def crop_border(images: tf.Tensor, padding: int) -> tf.Tensor:
    """Remove `padding` pixels from each side of NHWC `images`."""
    return images[:, padding:-padding, padding:-padding] if padding else images


def shuffle_pixels(cells: tf.Tensor, scale: int) -> tf.Tensor:
    """Return `tf.nn.depth_to_space(cells, scale)`, which itself rejects a `scale` of 1."""
    return cells if scale == 1 else tf.nn.depth_to_space(cells, scale)


def to_luma(rgb: tf.Tensor) -> tf.Tensor:
    """Return the BT.601 luma of `rgb`, with one channel."""
    return tf.reduce_sum(tf.cast(rgb, tf.float32) * (0.299, 0.587, 0.114), -1, keepdims=True)


def upscale_bicubic(lr: tf.Tensor, scale: int) -> tf.Tensor:
    """Upscale NHWC RGB `lr` by bicubic interpolation, as a convolution that can be exported."""
    return shuffle_pixels(compute_bicubic_cells(lr, scale), scale)


def compute_bicubic_cells(lr: tf.Tensor, scale: int) -> tf.Tensor:
    """Return `upscale_bicubic(lr, scale)` before its pixel shuffle: 3 * scale**2 channels."""
    if scale == 1:
        return lr
    # Keys's cubic kernel, at the distances from each output phase to the five nearest LR pixels.
    distance = np.abs((np.arange(scale)[:, None] + 0.5) / scale - 0.5 - np.arange(-2, 3))
    inner_taps = (1.5 * distance - 2.5) * distance * distance + 1
    outer_taps = -0.5 * (distance - 1) * (distance - 2) ** 2
    taps = np.select([distance <= 1, distance < 2], [inner_taps, outer_taps])
    kernel = np.einsum("ai,bj,cd->ijcabd", taps, taps, np.eye(3)).reshape(5, 5, 3, -1)
    lr = tf.concat([lr[:, :1]] * 2 + [lr] + [lr[:, -1:]] * 2, 1)
    lr = tf.concat([lr[:, :, :1]] * 2 + [lr] + [lr[:, :, -1:]] * 2, 2)
    return tf.nn.conv2d(lr, kernel.astype(np.float32), 1, "VALID")
