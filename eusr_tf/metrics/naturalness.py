"""NIQE (Mittal, Soundararajan and Bovik, 2013), as the PIRM challenge computed it."""

import functools
from pathlib import Path

import numpy as np
from scipy.io import loadmat
from scipy.special import gamma

from eusr_tf.images.resize import mod_crop, resize
from eusr_tf.metrics.blas import limit_blas_threads
from eusr_tf.metrics.filters import filter_gaussian, find_nearest
from eusr_tf.metrics.protocol import PAPER, Protocol, Unscorable, prepare_luma
from eusr_tf.storage import downloads, pretrained

_BLOCK_SIZE = 96
_ALPHAS = np.arange(200, 10_001) / 1000
_RATIOS = gamma(2 / _ALPHAS) ** 2 / (gamma(1 / _ALPHAS) * gamma(3 / _ALPHAS))


def load_niqe_model() -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and covariance of natural images' features, downloaded on first use."""
    return _read_model(downloads.get_assets_directory())


@functools.cache
def _read_model(directory: Path) -> tuple[np.ndarray, np.ndarray]:
    model = loadmat(pretrained.fetch_metric_weights("niqe/modelparameters.mat"))
    return model["mu_prisparam"].ravel(), model["cov_prisparam"]


@limit_blas_threads()
def niqe(image: np.ndarray, protocol: Protocol = PAPER) -> float:
    """Return the NIQE of `image`, which needs two 96x96 blocks with detail. Lower is better."""
    natural_mean, natural_covariance = load_niqe_model()
    luma = mod_crop(prepare_luma(image, protocol), _BLOCK_SIZE)
    if luma.size < 2 * _BLOCK_SIZE**2:
        height = _BLOCK_SIZE + 2 * protocol.border
        raise Unscorable(f"too small for NIQE, which needs {height + _BLOCK_SIZE}x{height} pixels")
    rows = np.hstack(
        [
            _compute_features(luma, _BLOCK_SIZE),
            _compute_features(resize(luma, 0.5), _BLOCK_SIZE // 2),
        ]
    )
    valid_rows = rows[~np.isnan(rows).any(axis=1)]
    if len(valid_rows) < 2:
        raise Unscorable("too flat for NIQE")
    difference = natural_mean - np.nanmean(rows, axis=0)
    covariance = (natural_covariance + np.cov(valid_rows, rowvar=False)) / 2
    return float(np.sqrt(difference @ np.linalg.solve(covariance, difference)))


def _compute_features(luma: np.ndarray, block_size: int) -> np.ndarray:
    """Return 18 features for each square of `block_size` pixels in `luma`."""
    padded = np.pad(luma, 3, "edge")
    # A row of blocks at a time stays in the cache at any image size.
    strips = [
        _compute_moments(padded[top : top + block_size + 6], block_size)
        for top in range(0, len(luma), block_size)
    ]
    alpha, left, right = _fit_aggd(*np.concatenate(strips, axis=2), block_size**2)
    shift = (right - left) * gamma(2 / alpha) / gamma(1 / alpha)
    products = np.stack([alpha, shift, left, right], axis=1)[1:].reshape(16, -1)
    return np.vstack([alpha[0], (left[0] + right[0]) / 2, products]).T


def _compute_moments(strip: np.ndarray, block_size: int) -> np.ndarray:
    """Return the moments of `strip`, indexed [5 sums, MSCN and 4 neighbor products, blocks]."""
    mean = filter_gaussian(strip, 7, 7 / 6, "valid")
    deviation = np.sqrt(np.abs(filter_gaussian(strip * strip, 7, 7 / 6, "valid") - mean * mean))
    detail = strip[3:-3, 3:-3] - mean
    # In flat areas rounding noise would otherwise pick the sign, differently on each platform.
    detail[np.abs(detail) < 1e-9] = 0
    z = np.ascontiguousarray(
        (detail / (deviation + 1)).reshape(block_size, -1, block_size).swapaxes(0, 1)
    )
    sums = []
    for shift in (None, (0, 1), (1, 0), (1, 1), (1, -1)):
        values = (z * np.roll(z, shift, (1, 2)) if shift else z).reshape(len(z), -1)
        low, high = np.minimum(values, 0), np.maximum(values, 0)
        counts = [[np.count_nonzero(row) for row in mask] for mask in (values < 0, values > 0)]
        sums.append([np.vecdot(low, low), np.vecdot(high, high), *counts, high.sum(1) - low.sum(1)])
    return np.array(sums).swapaxes(0, 1)


def _fit_aggd(*sums: np.ndarray | int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the shape and the two scales of the asymmetric generalized Gaussian for `sums`."""
    low_squares, high_squares, low_count, high_count, absolute, count = map(np.asarray, sums)
    with np.errstate(divide="ignore", invalid="ignore"):
        left, right = np.sqrt(low_squares / low_count), np.sqrt(high_squares / high_count)
        g = left / right
        ratio = absolute**2 / count / (low_squares + high_squares)
        ratio = ratio * (g**3 + 1) * (g + 1) / (g**2 + 1) ** 2
    # MATLAB's min() of all-NaN distances gives the first grid point.
    alpha = _ALPHAS[np.where(np.isnan(ratio), 0, find_nearest(_RATIOS, ratio))]
    scale_factor = np.sqrt(gamma(1 / alpha) / gamma(3 / alpha))
    return alpha, left * scale_factor, right * scale_factor
