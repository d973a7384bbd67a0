"""Keeping the local mean of a model's output close to its input's, for `preserve_tone`.

The tone error is the input minus the downsampled output, under a Gaussian blur. Only its excess
over a tolerance is corrected, and smoothly, so that noise does not return and an accurate output
does not change. Arrays are float32 [H, W, C] of 0 to 255.
"""

import numpy as np

from eusr_tf.inference.filters import blur_gaussian, combine_upsampled, resize_float32

GRID = 2  # The error is computed at half of the input's size, so tiles must start at even pixels.
_SIGMA = 3.0  # Input pixels.
# The tolerance of each solver step. They rise, so that once a step changes nothing, no later one
# would. The output therefore does not depend on when a tile stops iterating. Rounding the output
# to integers can add 0.5 to the error.
_OFFSET_TOLERANCES = (1.6, 1.7, 1.8, 1.85, 1.9, 1.95)
_BLEND_TOLERANCES = (2.3, 2.31, 2.32, 2.33)
_MAX_BLEND_ROUNDS = 4


def correct_tone(lr: np.ndarray, sr: np.ndarray, reduced: np.ndarray, detail: np.ndarray) -> None:
    """Add `detail` and a tone correction to `sr` in place, with a single upsampling.

    `reduced` is `sr` downsampled to the size of `lr`, which `detail` has too.
    """
    error = blur_gaussian(lr - reduced - detail, _SIGMA, GRID)
    offset = _solve_offset(error, _OFFSET_TOLERANCES, lr.shape)
    if offset is None and not detail.any():
        return
    combine_upsampled(sr, detail if offset is None else offset + detail)
    scale = len(sr) // len(lr)
    samples = np.ascontiguousarray(sr[scale // 2 :: scale, scale // 2 :: scale])
    if (clipping_loss := samples - samples.clip(0, 255)).any():
        error += blur_gaussian(clipping_loss, _SIGMA, GRID)
    if np.abs(error).max() > _BLEND_TOLERANCES[0]:
        _blend_toward_limits(lr, sr)


def _solve_offset(
    error: np.ndarray, tolerances: tuple[float, ...], shape: tuple[int, ...]
) -> np.ndarray | None:
    """Return a smooth image of `shape` that brings `error` within `tolerances`, or None if it is.

    It subtracts the image's effect from `error` in place.
    """
    offset = None
    for tolerance in tolerances:
        excess = error - error.clip(-tolerance, tolerance)
        if not excess.any():
            break
        if offset is None:
            offset = excess
        else:
            excess *= 2  # The blur weakens a local offset, so the later steps overshoot.
            offset += excess
        error -= blur_gaussian(excess, _SIGMA / GRID)
    if offset is None:
        return None
    return resize_float32(offset, (len(offset) * GRID, offset.shape[1] * GRID))[
        : shape[0], : shape[1]
    ]


def _blend_toward_limits(lr: np.ndarray, sr: np.ndarray) -> None:
    """Correct the tone error that remains by blending `sr` toward white or black, in place.

    An offset cannot lighten white paper, since clipping removes it. Blending is slower, and only
    images such as halftones need it.
    """
    for _ in range(_MAX_BLEND_ROUNDS):
        reduced = resize_float32(sr.clip(0, 255, out=sr), lr.shape)
        error = blur_gaussian(lr - reduced, _SIGMA, GRID)
        offset = _solve_offset(error, _BLEND_TOLERANCES, lr.shape)
        if offset is None:
            return
        mean = blur_gaussian(reduced, _SIGMA)
        headroom = np.where(offset > 0, 255 - mean, mean)
        weight = np.minimum(np.abs(offset) / np.maximum(headroom, 1), 1)
        combine_upsampled(sr, 1 - weight, np.multiply)
        combine_upsampled(sr, np.where(offset > 0, 255 * weight, 0))
