"""Losses, each a function of `(hr, sr)`: NHWC batches with pixels of 0 to 255."""

from eusr_tf.losses.adversarial import GAN_LOSSES
from eusr_tf.losses.band import band_loss
from eusr_tf.losses.baselines import charbonnier_loss, squared_loss, total_variation_loss
from eusr_tf.losses.features import feature_loss
from eusr_tf.losses.paper import (
    Loss,
    adversarial_loss,
    content_loss,
    dct_loss,
    differential_loss,
    discriminator_loss,
)
from eusr_tf.models.base import register

# By their names in --losses.
PIXEL_LOSSES: dict[str, Loss] = {
    "c": content_loss,
    "d": differential_loss,
    "dct": dct_loss,
    "band": band_loss,
    "mse": squared_loss,
    "charbonnier": charbonnier_loss,
    "tv": total_variation_loss,
}
for _loss in PIXEL_LOSSES.values():  # So that a model compiled with one opens from a .keras file.
    register(_loss)

__all__ = [
    "GAN_LOSSES",
    "PIXEL_LOSSES",
    "Loss",
    "adversarial_loss",
    "band_loss",
    "charbonnier_loss",
    "content_loss",
    "dct_loss",
    "differential_loss",
    "discriminator_loss",
    "feature_loss",
    "squared_loss",
    "total_variation_loss",
]
