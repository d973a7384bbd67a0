"""Beyond the paper: a DCT loss that, unlike Eq. 3, distinguishes frequencies."""

import numpy as np
import tensorflow as tf
from scipy.fft import dct

from eusr_tf.models.layers import to_luma

_COSINES = dct(np.eye(8), norm="ortho")
_BLOCK_DCT = np.kron(_COSINES, _COSINES).astype(np.float32)
_PAIRS = np.repeat(np.eye(4, dtype=np.float32), 2, axis=0) / 2
_BANDS = np.kron(_PAIRS, _PAIRS)[:, 1:]  # Means of 2x2 frequencies, without the lowest.


def band_loss(hr: tf.Tensor, sr: tf.Tensor) -> tf.Tensor:
    """Return the error in log energy of 15 DCT bands of luma. Images need 22x22 pixels.

    It matches the amount of detail at each frequency in `sr` and `hr`, regardless of its phase.
    """
    # These grids cover every phase of the x4 upscaler, so it cannot hide detail at block edges.
    errors = []
    for top, left in ((0, 0), (1, 6), (6, 3), (3, 5)):
        sr_energy, hr_energy = (_compute_log_energy(image[:, top:, left:]) for image in (sr, hr))
        errors.append(tf.reduce_mean(tf.abs(sr_energy - hr_energy)))
    return tf.reduce_mean(errors)


def _compute_log_energy(image: tf.Tensor) -> tf.Tensor:
    height, width = tf.shape(image)[1] // 8 * 8, tf.shape(image)[2] // 8 * 8
    blocks = tf.nn.space_to_depth(to_luma(image)[:, :height, :width], 8)
    energy = tf.square(blocks @ _BLOCK_DCT) @ _BANDS
    energy = (energy[:, 1:] + energy[:, :-1]) / 2
    energy = (energy[:, :, 1:] + energy[:, :, :-1]) / 2
    return tf.math.log(energy + 0.5) / 2  # The floor is about the faintest detail of 8 bits.
