"""The pixel losses of the networks that the paper compares itself with."""

import tensorflow as tf

from eusr_tf.losses.paper import compute_pixel_error, differential_loss


def squared_loss(hr: tf.Tensor, sr: tf.Tensor) -> tf.Tensor:
    """Return the mean squared error of `sr` from `hr`, for SRResNet and D-DBPN."""
    return tf.reduce_mean(tf.square(compute_pixel_error(hr, sr)))


def charbonnier_loss(hr: tf.Tensor, sr: tf.Tensor, epsilon: float = 0.255) -> tf.Tensor:
    """Return MS-LapSRN's smooth absolute error. The default `epsilon` is 0.001 of 255."""
    return tf.reduce_mean(tf.sqrt(tf.square(compute_pixel_error(hr, sr)) + epsilon**2))


def total_variation_loss(hr: tf.Tensor, sr: tf.Tensor) -> tf.Tensor:
    """Return the absolute differences of neighboring pixels of `sr`, per image value."""
    return differential_loss(tf.zeros_like(hr), sr)
