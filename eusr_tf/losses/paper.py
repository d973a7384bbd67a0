"""The paper's Eqs. 1 to 4, and the discriminator's loss.

Images are NHWC, of any size, with pixels of 0 to 255. Every loss is a float32 scalar.
"""

from collections.abc import Callable

import tensorflow as tf

Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
# A discriminator with several heads gives each one's fraction of the loss, and its logits.
type Logits = tf.Tensor | list[tuple[float, tf.Tensor]]


def compute_pixel_error(hr: tf.Tensor, sr: tf.Tensor) -> tf.Tensor:
    """Return `sr - hr` in float32."""
    return tf.cast(sr, tf.float32) - tf.cast(hr, tf.float32)


def content_loss(hr: tf.Tensor, sr: tf.Tensor) -> tf.Tensor:
    """Return Eq. 1, l_c: the mean absolute error of `sr` from `hr`."""
    return tf.reduce_mean(tf.abs(compute_pixel_error(hr, sr)))


def differential_loss(hr: tf.Tensor, sr: tf.Tensor) -> tf.Tensor:
    """Return Eq. 2, l_d: the absolute error of horizontal and vertical differences, per value."""
    error = compute_pixel_error(hr, sr)
    horizontal = tf.reduce_sum(tf.abs(error[:, :, 1:] - error[:, :, :-1]))
    vertical = tf.reduce_sum(tf.abs(error[:, 1:] - error[:, :-1]))
    return (horizontal + vertical) / tf.cast(tf.size(error), tf.float32)


def dct_loss(hr: tf.Tensor, sr: tf.Tensor) -> tf.Tensor:
    """Return Eq. 3, l_dct: the mean squared error of the orthonormal DCT over height and width.

    By Parseval's theorem this equals the pixels' mean squared error.
    """
    # The DCT is linear, so one transform of the error serves. It takes the last axis only.
    rows = tf.signal.dct(tf.transpose(compute_pixel_error(hr, sr), [0, 3, 1, 2]), norm="ortho")
    return tf.reduce_mean(tf.square(tf.signal.dct(tf.transpose(rows, [0, 1, 3, 2]), norm="ortho")))


def adversarial_loss(generated_logits: Logits) -> tf.Tensor:
    """Return Eq. 4, l_D: -log D(sr), from the discriminator's `generated_logits`."""
    return average_logits(lambda logits: tf.nn.softplus(-logits), generated_logits)


def discriminator_loss(real_logits: Logits, generated_logits: Logits) -> tf.Tensor:
    """Return the sum of the cross-entropies of `real_logits` and of `generated_logits`."""
    return adversarial_loss(real_logits) + average_logits(tf.nn.softplus, generated_logits)


def average_logits(function: Callable[[tf.Tensor], tf.Tensor], logits: Logits) -> tf.Tensor:
    """Return the mean of `function(logits)`, weighted over the discriminator's heads."""
    return sum(fraction * tf.reduce_mean(function(x)) for fraction, x in list_heads(logits))


def list_heads(logits: Logits) -> list[tuple[float, tf.Tensor]]:
    """Return each head's fraction of the loss, and its `logits` in float32."""
    is_ensemble = isinstance(logits, list) and isinstance(logits[0], tuple)
    heads = logits if is_ensemble else [(1.0, logits)]
    return [(fraction, tf.cast(x, tf.float32)) for fraction, x in heads]
