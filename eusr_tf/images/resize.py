"""Bicubic resizing that matches MATLAB's `imresize`, sample for sample."""

import functools
import math
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from scipy import sparse

_STRIP_VALUES = 2**18  # Strips this small stay in the cache, and bound the float64 copies.


def quantize(values: np.ndarray, dtype: type | np.dtype = np.uint8) -> np.ndarray:
    """Return `values` clipped to `dtype`, with halves rounded up as in MATLAB, not to even."""
    shifted = values + 0.5
    return np.clip(shifted, 0, np.iinfo(dtype).max, out=shifted).astype(dtype)


def quantize_into(out: np.ndarray, values: np.ndarray) -> None:
    """Quantize `values` into `out` by strips, so that the copies stay in the cache.

    A single channel of `values` fills every channel of `out`.
    """
    strip_height = max(1, _STRIP_VALUES // 4 // values[0].size)
    for top in range(0, len(values), strip_height):
        quantized = quantize(values[top : top + strip_height], out.dtype)
        if quantized.shape[2] < out.shape[2]:  # Broadcasting along so short an axis is slow.
            quantized = np.dstack([quantized] * out.shape[2])
        out[top : top + strip_height] = quantized


def compute_resize_taps(
    length: int, new_length: int, scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the input indices and the weights, each [new_length, K], that resize one axis.

    The kernel is Keys' cubic, antialiased if `scale` is below 1, with symmetric padding.
    """
    kernel_scale = min(scale, 1.0)
    centers = (np.arange(new_length)[:, None] + 0.5) / scale - 0.5
    taps = np.floor(centers - 2 / kernel_scale).astype(int)
    taps = taps + np.arange(1, math.ceil(4 / kernel_scale) + 1)
    d = np.abs(centers - taps) * kernel_scale
    weights = np.where(d <= 1, (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2)
    weights[d >= 2] = 0
    weights /= weights.sum(axis=1, keepdims=True)
    taps %= 2 * length
    return np.minimum(taps, 2 * length - 1 - taps), weights


@functools.lru_cache(maxsize=64)
def make_resize_matrix(length: int, new_length: int, scale: float) -> sparse.csr_array:
    """Return the taps of `compute_resize_taps` as a sparse [new_length, length] matrix."""
    from scipy import sparse

    taps, weights = compute_resize_taps(length, new_length, scale)
    rows = np.repeat(np.arange(new_length), taps.shape[1])
    return sparse.csr_array((weights.ravel(), (rows, taps.ravel())), shape=(new_length, length))


def resize(image: np.ndarray, scale: float | tuple[int, int]) -> np.ndarray:
    """Return the [H, W] or [H, W, C] `image` resized by `scale`: a factor or a (height, width).

    Integer images are rounded after each axis, as in MATLAB; float images become float64.
    """
    if isinstance(scale, tuple):
        passes = [(scale[axis] / image.shape[axis], axis, scale[axis]) for axis in (0, 1)]
    else:
        passes = [(scale, axis, math.ceil(image.shape[axis] * scale)) for axis in (0, 1)]
    for factor, axis, length in sorted(passes):
        matrix = make_resize_matrix(image.shape[axis], length, factor)
        image = apply_matrix(matrix, image.swapaxes(0, axis)).swapaxes(0, axis)
    return np.ascontiguousarray(image)


def apply_matrix(matrix: sparse.csr_array, image: np.ndarray) -> np.ndarray:
    """Return `image` with its first axis multiplied by `matrix`."""
    is_integer = image.dtype.kind == "u"
    result = np.empty(
        (matrix.shape[0], *image.shape[1:]), image.dtype if is_integer else np.float64
    )
    strip_width = max(8, _STRIP_VALUES // (max(matrix.shape) * math.prod(image.shape[2:])))
    for left in range(0, image.shape[1], strip_width):
        strip = np.ascontiguousarray(image[:, left : left + strip_width], np.float64)
        values = (matrix @ strip.reshape(len(strip), -1)).reshape(-1, *strip.shape[1:])
        result[:, left : left + strip_width] = (
            quantize(values, image.dtype) if is_integer else values
        )
    return result


def mod_crop(image: np.ndarray, scale: int) -> np.ndarray:
    """Return `image` cropped at the bottom and right to a multiple of `scale`."""
    return image[: image.shape[0] // scale * scale, : image.shape[1] // scale * scale]


def downsample_bicubic(hr: np.ndarray, scale: int) -> np.ndarray:
    """Return the LR image of `hr` at `scale`, as those of DIV2K and PIRM were made."""
    return resize(mod_crop(hr, scale), 1 / scale)
