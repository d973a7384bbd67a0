"""The 138 features of Ma, Yang, Yang and Yang (2017): block DCT, wavelet and singular values."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft
from scipy.special import gammaln

from eusr_tf.images.resize import resize
from eusr_tf.metrics.blas import limit_blas_threads
from eusr_tf.metrics.distortion import C2
from eusr_tf.metrics.filters import filter_gaussian, find_nearest
from eusr_tf.metrics.protocol import PAPER, Protocol, Unscorable, prepare_luma
from eusr_tf.metrics.pyramid import ORIENTATIONS, build_steerable_pyramid

_MIN_SIDE_LENGTH = 84
_STRIP_PIXELS = 2**14  # A strip of this size fits in the CPU cache.
_TILE_SHAPE = 64, 224
_SHAPES = np.arange(30, 10_001) / 1000
_RATIOS = np.exp(gammaln(1 / _SHAPES) + gammaln(3 / _SHAPES) - 2 * gammaln(2 / _SHAPES))

_SECTORS = ".AAAAAA CBAAAAA CCBBAAA CCBBBAA CCCBBBB CCCCBBB CCCCBBB".replace(" ", "")
_DCT = fft.dct(np.eye(7), norm="ortho", axis=0)
# From a 7x7 window to its 48 AC coefficients, sector by sector.
_TO_AC = np.kron(_DCT, _DCT)[np.argsort(list(_SECTORS), kind="stable")[1:]]


@limit_blas_threads()
def ma_features(
    image: np.ndarray, protocol: Protocol = PAPER
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the 18, 45 and 75 inputs of the three forests, for `image` under `protocol`."""
    luma = prepare_luma(image, protocol)
    if min(luma.shape) < _MIN_SIDE_LENGTH:
        length = _MIN_SIDE_LENGTH + 2 * protocol.border
        raise Unscorable(f"too small for Ma's score, which needs sides of {length} pixels")
    if luma.min() == luma.max():
        raise Unscorable("too flat for Ma's score")
    levels = [luma / 255]
    for _ in range(2):
        levels.append(filter_gaussian(levels[-1], 3, 0.5, "constant")[1::2, 1::2])
    return (
        np.concatenate([_compute_dct_features(level) for level in levels]),
        _compute_wavelet_features(luma),
        np.concatenate([_compute_singular_values(level) for level in levels]),
    )


def _fit_shape(squares: np.ndarray, magnitudes: np.ndarray, count: np.ndarray | int) -> np.ndarray:
    """Return the generalized Gaussian shape of `count` centered values, from their sums."""
    ratio = squares / (count - 1) / ((magnitudes / count) ** 2 + 1e-7)
    return _SHAPES[find_nearest(-_RATIOS, -ratio)]


def _compute_variation(
    total: np.ndarray, squares: np.ndarray, count: int, epsilon: float
) -> np.ndarray:
    """Return the coefficient of variation of `count` values, from their `total` and `squares`."""
    deviation = np.sqrt(np.maximum(squares - total**2 / count, 0) / (count - 1))
    return deviation / (total / count + epsilon)


def _compute_dct_features(level: np.ndarray) -> list[float]:
    padded = np.pad(level, [(2, 2 + -length % 3) for length in level.shape])
    windows = sliding_window_view(padded, (7, 7))[::3, ::3].transpose(2, 3, 0, 1)
    rows = max(1, _STRIP_PIXELS // 8 // windows.shape[3])
    strips = []
    for top in range(0, windows.shape[2], rows):
        ac = _TO_AC @ windows[:, :, top : top + rows].reshape(49, -1)
        sectors = np.abs(ac).reshape(3, 16, -1)
        total, squares = sectors.sum(axis=1), np.einsum("sin,sin->sn", sectors, sectors)
        overall = _compute_variation(total.sum(axis=0), squares.sum(axis=0), 48, 1e-7)
        ac -= ac.mean(axis=0)
        shape = _fit_shape(np.einsum("in,in->n", ac, ac), np.abs(ac).sum(axis=0), 48)
        strips.append(
            [shape, overall, _compute_variation(total, squares, 16, 1e-8).var(axis=0, ddof=1)]
        )
    shapes, variations, orientations = np.sort(np.concatenate(strips, axis=1))
    lowest, highest = slice(math.ceil(len(shapes) / 10)), slice(9 * len(shapes) // 10 - 1, None)
    pools = (
        shapes[lowest],
        shapes,
        variations[highest],
        variations,
        orientations[highest],
        orientations,
    )
    return [pool.mean() for pool in pools]


def _compute_wavelet_features(luma: np.ndarray) -> np.ndarray:
    high, fine, coarse = build_steerable_pyramid(luma)
    size = luma.shape[0], luma.shape[1]
    across_scales = _compute_structure_similarities(
        [high, *fine, *(resize(band, size) for band in coarse)],
        [(0, band + 1) for band in range(2 * ORIENTATIONS)],
    )
    # The last fine band has no parent: a quirk of the original, which its forests learned.
    fine = [
        _normalize_band(fine, b, resize(coarse[b], 2) if b < ORIENTATIONS - 1 else None, 16)
        for b in range(ORIENTATIONS)
    ]
    coarse = [_normalize_band(coarse, b, None, 8) for b in range(ORIENTATIONS)]
    across_bands = _compute_structure_similarities(
        fine, list(itertools.combinations(range(ORIENTATIONS), 2))
    )

    fine_sums, coarse_sums = (
        np.transpose([(np.vdot(b, b), sum(np.abs(row).sum() for row in b), b.size) for b in bands])
        for bands in (fine, coarse)
    )
    shapes = [_fit_shape(*sums) for sums in (fine_sums, coarse_sums, fine_sums + coarse_sums)]
    return np.concatenate([*shapes, across_scales, across_bands])


def _normalize_band(
    bands: list[np.ndarray], index: int, parent: np.ndarray | None, padding: int
) -> np.ndarray:
    """Divide `bands[index]` by the local energy of its neighbors, `parent` and the other bands."""
    height, width = (length - 2 for length in bands[index].shape)
    planes = [bands[index][i : i + height, j : j + width] for i in range(3) for j in range(3)]
    if parent is not None:
        planes.append(parent[1 : height + 1, 1 : width + 1])
    neighbor_count = len(planes)  # The original leaves the other bands out of this count.
    planes += [band[1:-1, 1:-1] for other, band in enumerate(bands) if other != index]
    rows = max(1, _STRIP_PIXELS // 4 // width)

    def iter_strips(planes: list[np.ndarray]) -> Iterator[np.ndarray]:
        def stack_strip(top: int) -> np.ndarray:
            return np.array([plane[top : top + rows] for plane in planes]).reshape(len(planes), -1)

        return map(stack_strip, range(0, len(planes[0]), rows))

    covariance = np.sum([v @ v.T for v in iter_strips(planes)], axis=0) / (height * width)
    values, vectors = np.linalg.eigh(covariance)
    is_significant = values > len(planes) * np.finfo(float).eps * values[-1]
    whitening_matrix = (
        vectors[:, is_significant] / np.sqrt(values[is_significant] * neighbor_count)
    ).T
    inner = [plane[padding:-padding, padding:-padding] for plane in planes]
    normalized = inner[4] - planes[4].mean()
    for top, strip in zip(range(0, len(normalized), rows), iter_strips(inner), strict=True):
        whitened = whitening_matrix @ strip
        energy = np.einsum("in,in->n", whitened, whitened)
        if not energy.all():
            raise Unscorable("too flat for Ma's score")
        normalized[top : top + rows] /= np.sqrt(energy).reshape(-1, normalized.shape[1])
    normalized -= normalized.mean()
    return normalized


def _compute_structure_similarities(
    bands: list[np.ndarray], pairs: list[tuple[int, int]]
) -> np.ndarray:
    """Return SSIM without its luminance term, for each of the index `pairs` into `bands`."""

    def compute_local_mean(x: np.ndarray) -> np.ndarray:
        return filter_gaussian(x, 11, 1.5, "valid")

    height, width = (length - 10 for length in bands[0].shape)
    totals = np.zeros(len(pairs))
    rows, columns = _TILE_SHAPE
    for top, left in itertools.product(range(0, height, rows), range(0, width, columns)):
        tiles = [band[top : top + rows + 10, left : left + columns + 10].copy() for band in bands]
        means = [compute_local_mean(tile) for tile in tiles]
        variances = [
            compute_local_mean(t * t) - m * m + C2 / 2 for t, m in zip(tiles, means, strict=True)
        ]
        for index, (a, b) in enumerate(pairs):
            covariance = compute_local_mean(tiles[a] * tiles[b]) - means[a] * means[b] + C2 / 2
            totals[index] += np.sum(covariance / (variances[a] + variances[b]))
    return 2 * totals / (height * width)


def _compute_singular_values(level: np.ndarray) -> np.ndarray:
    padded = np.pad(level, [(0, -length % 5) for length in level.shape])
    patches = padded.reshape(len(padded) // 5, 5, -1, 5).swapaxes(1, 2).reshape(-1, 25)
    # A strip's triangular factor has its singular values, and LAPACK is slow on a tall matrix.
    strips = np.array_split(patches, math.ceil(patches.size / _STRIP_PIXELS))
    return np.linalg.svd(np.vstack([np.linalg.qr(s, mode="r") for s in strips]), compute_uv=False)
