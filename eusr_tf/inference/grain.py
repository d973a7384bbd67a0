"""Restoring the noise or the texture that a model removed, for `denoise`.

Arrays are float32 [H, W, 1 or 3] of 0 to 255, at the input's size. `reduced` is the model's output
downsampled to that size. Detail is the luma minus its blur, and power is a mean square.
"""

import numpy as np

from eusr_tf.images.array import LUMA
from eusr_tf.inference.filters import blur_gaussian, compute_local_extrema

PATCH_SIZE = 16  # Pixels. The noise floor is estimated from the central 12x12 of each patch.
_MAX_PATCHES_PER_AXIS = 32
_DETAIL_SIGMA, _POWER_SIGMA = 1.0, 3.0  # Pixels.
_EDGE_CONTRAST = 60  # The range of a 3x3 window at which half of the residual is restored.
_FLOOR_PERCENTILE = 3
_FLOOR_FACTOR = 2  # Noise alone rarely exceeds its floor by this factor.
_ERASED_FRACTION, _KEPT_FRACTION = 0.3, 0.8  # Of the input's detail power, in the output.
_FLAT_POWER = 0.08  # Rounding a noiseless gradient to 8 bits gives less than this.
_BAND_COUNT = 8  # Bands of brightness, each with its own floor.
_MIN_BAND_PATCHES = 8
_MAX_BAND_RATIO = 16  # Of a band's floor to the image's.
MIN_NOISE_FLOOR = np.full(_BAND_COUNT, 0.25, np.float32)


def to_luma(image: np.ndarray) -> np.ndarray:
    """Return the luma of an RGB or gray `image`, as [H, W, 1]."""
    return image if image.shape[2] == 1 else (image @ np.array(LUMA, np.float32))[..., None]


def sample_patches(pixels: np.ndarray) -> np.ndarray:
    """Return a mosaic of evenly spaced patches of `pixels`, for `estimate_noise_floor`."""
    for axis, length in enumerate(pixels.shape[:2]):
        count = min(max((length - PATCH_SIZE) // 12 + 1, 1), _MAX_PATCHES_PER_AXIS)
        starts = np.linspace(0, max(length - PATCH_SIZE, 0), count).astype(int)
        pixels = pixels.take((starts[:, None] + np.arange(PATCH_SIZE)).ravel(), axis, mode="wrap")
    return pixels


def _split_patches(mosaic: np.ndarray) -> np.ndarray:
    """Return the central pixels of the patches of a one-channel `mosaic`, as [N, 12, 12]."""
    patches = mosaic.reshape(len(mosaic) // PATCH_SIZE, PATCH_SIZE, -1, PATCH_SIZE).swapaxes(1, 2)
    return patches[..., 2:-2, 2:-2].reshape(-1, 12, 12)


def estimate_noise_floor(mosaic: np.ndarray, visible: np.ndarray | None = None) -> np.ndarray:
    """Return the detail power that noise alone gives, for each band of brightness.

    It is a low percentile over the patches of `mosaic`, which comes from `sample_patches`. A patch
    is excluded if it is partly constant, clipped or not `visible`, since it then has less noise
    than the image. With no patch left, the floor is so high that nothing is restored.
    """
    luma = to_luma(mosaic)
    squares = _split_patches(np.square(luma - blur_gaussian(luma, _DETAIL_SIGMA)))
    cell_powers = np.einsum("niajb->nij", squares.reshape(-1, 3, 4, 3, 4)) / 16
    powers, brightness = cell_powers.mean((1, 2)), _split_patches(luma).mean((1, 2))
    headroom = np.minimum(brightness, 255 - brightness)
    valid = (cell_powers.min((1, 2)) > _FLAT_POWER) & (headroom > 3 * np.sqrt(powers) + 1)
    if visible is not None:
        valid &= _split_patches(visible).all((1, 2))
    if not valid.any():
        return np.full(_BAND_COUNT, 255**2, np.float32)
    powers, bands = powers[valid], (brightness[valid] * (_BAND_COUNT / 256)).astype(int)
    floor = np.percentile(powers, _FLOOR_PERCENTILE)
    ratios = {
        band: _estimate_band_ratio(powers[bands == band] / floor)
        for band in range(_BAND_COUNT)
        if np.sum(bands == band) >= _MIN_BAND_PATCHES
    } or {0: 1.0}
    floors = floor * np.interp(range(_BAND_COUNT), list(ratios), list(ratios.values()))
    return np.maximum(floors, MIN_NOISE_FLOOR).astype(np.float32)


def _estimate_band_ratio(relative_powers: np.ndarray) -> float:
    """Return the noise floor of a band of brightness over that of the image.

    Noise has nearly the same power in every patch, and texture does not. So a band has a floor of
    its own only to the extent that its `relative_powers` cluster at their minimum.
    """
    low, middle = np.percentile(relative_powers, (10, 40))
    confidence = np.interp(middle / low, (1.4, 1.8), (1, 0))
    return float(np.clip(low, 1, _MAX_BAND_RATIO) ** confidence)


def _compute_edge_fade(reduced: np.ndarray) -> np.ndarray:
    """Return weights that fall from 1 to 0 at the strong edges of `reduced`.

    There the residual is the input's blur, which would return as a halo.
    """
    low, high = compute_local_extrema(reduced)
    contrast = (high - low) @ np.full(reduced.shape[2], 1 / reduced.shape[2], np.float32)
    return 1 / (1 + np.square(np.square(contrast[..., None] / _EDGE_CONTRAST)))


def compute_removed_noise(lr: np.ndarray, reduced: np.ndarray, fraction: float) -> np.ndarray:
    """Return a `fraction` of what `lr` has and `reduced` lacks, away from strong edges."""
    return (lr - reduced) * (fraction * _compute_edge_fade(reduced))


def compute_removed_texture(
    lr: np.ndarray, reduced: np.ndarray, noise_floor: np.ndarray
) -> np.ndarray:
    """Return the luma that `lr` has and `reduced` lacks, where that exceeds `noise_floor`."""
    luma, reduced_luma = to_luma(lr), to_luma(reduced)
    blurred = blur_gaussian(luma, _DETAIL_SIGMA)
    power = blur_gaussian(np.square(luma - blurred), _POWER_SIGMA)
    band_centers = (np.arange(_BAND_COUNT) + 0.5) * 256 / _BAND_COUNT
    thresholds = np.interp(np.arange(256), band_centers, _FLOOR_FACTOR * noise_floor)
    threshold = thresholds.astype(np.float32).take(blurred.astype(np.intp), mode="clip")
    reduced_detail = reduced_luma - blur_gaussian(reduced_luma, _DETAIL_SIGMA)
    retained_power = blur_gaussian(np.square(reduced_detail), _POWER_SIGMA)
    gain = 1 - np.square(threshold / np.maximum(power - retained_power, threshold))
    # Beside a strong edge the power is the edge's, which the model kept, and the residual is noise
    # and JPEG ringing. So the gain also falls to 0 as the model retains most of the power.
    retained = retained_power / np.maximum(power, threshold)
    gain *= ((_KEPT_FRACTION - retained) / (_KEPT_FRACTION - _ERASED_FRACTION)).clip(0, 1)
    return (luma - reduced_luma) * gain * _compute_edge_fade(reduced_luma)
