"""The GAN objectives of --gan_loss.

Each maps the discriminator's `real` and `generated` logits to the generator's adversarial loss and
the discriminator's loss.
"""

from collections.abc import Callable

import tensorflow as tf

from eusr_tf.losses.paper import (
    Logits,
    adversarial_loss,
    average_logits,
    discriminator_loss,
    list_heads,
)

GanLoss = Callable[[Logits, Logits], tuple[tf.Tensor, tf.Tensor]]


def vanilla_gan_loss(real: Logits, generated: Logits) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the paper's non-saturating cross-entropy losses."""
    return adversarial_loss(generated), discriminator_loss(real, generated)


def relativistic_gan_loss(real: Logits, generated: Logits) -> tuple[tf.Tensor, tf.Tensor]:
    """Return ESRGAN's relativistic average losses, each the mean of its two cross-entropies."""
    real, generated = _subtract_mean(real, generated), _subtract_mean(generated, real)
    return discriminator_loss(generated, real) / 2, discriminator_loss(real, generated) / 2


def hinge_gan_loss(real: Logits, generated: Logits) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the hinge losses of Lim and Ye (2017)."""
    real_loss = average_logits(lambda logits: tf.nn.relu(1 - logits), real)
    generated_loss = average_logits(lambda logits: tf.nn.relu(1 + logits), generated)
    return average_logits(tf.negative, generated), real_loss + generated_loss


def least_squares_gan_loss(real: Logits, generated: Logits) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the least-squares losses of Mao et al. (2017), with targets of 1 and 0."""
    real_loss = average_logits(lambda logits: tf.square(logits - 1), real)
    generator_loss = average_logits(lambda logits: tf.square(logits - 1), generated)
    return generator_loss, real_loss + average_logits(tf.square, generated)


def _subtract_mean(logits: Logits, reference: Logits) -> Logits:
    """Return each head of `logits` minus the mean of the same head of `reference`."""
    heads = zip(list_heads(logits), list_heads(reference), strict=True)
    return [(fraction, x - tf.reduce_mean(other)) for (fraction, x), (_, other) in heads]


GAN_LOSSES: dict[str, GanLoss] = {
    "vanilla": vanilla_gan_loss,
    "relativistic": relativistic_gan_loss,
    "hinge": hinge_gan_loss,
    "least_squares": least_squares_gan_loss,
}
