"""Separable float32 filters on [H, W, C] arrays, as small dense matrix products."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from eusr_tf.images.resize import compute_resize_taps
from eusr_tf.parallel import THREADS, map_in_threads

_BLOCK_LENGTH = 16  # Pixels, on the longer of a block's input and output.
# OpenBLAS starts threads above this many multiplications. They would compete with the network's.
_MAX_PRODUCT_SIZE = 2**18
_VALUES_PER_THREAD = 2**20


class FilterBlock(NamedTuple):
    """A dense part of a banded matrix, of shape [inputs, outputs]."""

    write: slice
    read: slice
    matrix: np.ndarray


def make_filter(taps: np.ndarray, weights: np.ndarray, stride: int = 1) -> list[FilterBlock]:
    """Return the filter whose output pixel i is the sum of `weights[i]` times input `taps[i]`.

    `stride` is the number of interleaved channels: 1 along axis 0, and C along axis 1.
    """
    step = max(_BLOCK_LENGTH * len(taps) // max(int(np.ptp(taps)) + 1, len(taps)), 4)
    starts = np.arange(0, len(taps), step)
    firsts = np.minimum.reduceat(taps.min(axis=1), starts)
    ends = np.maximum.reduceat(taps.max(axis=1), starts) + 1
    block_indices, outputs = np.divmod(np.arange(len(taps))[:, None], step)
    matrices = np.zeros((len(starts), (ends - firsts).max(), step), np.float32)
    indices = block_indices, taps - firsts[block_indices], outputs
    np.add.at(matrices, indices, weights.astype(np.float32))
    shape = len(starts), matrices.shape[1] * stride, step * stride
    interleaved: np.ndarray = np.zeros(shape, np.float32)
    for channel in range(stride):
        interleaved[:, channel::stride, channel::stride] = matrices
    bounds = stride * np.column_stack([starts, np.minimum(starts + step, len(taps)), firsts, ends])
    return [
        FilterBlock(slice(start, stop), slice(first, end), matrix[: end - first, : stop - start])
        for (start, stop, first, end), matrix in zip(bounds.tolist(), interleaved, strict=True)
    ]


def _run_blocks(
    run_block: Callable[[slice, slice, np.ndarray], None], blocks: list[FilterBlock], size: int
) -> None:
    """Call `run_block` with each of `blocks`, in threads if the image's `size` repays them."""

    def run_group(group: Sequence[FilterBlock]) -> None:
        for block in group:
            run_block(*block)

    thread_count = min(THREADS, size // _VALUES_PER_THREAD)
    if thread_count < 2:
        run_group(blocks)
    else:
        groups = itertools.batched(blocks, -(-len(blocks) // thread_count), strict=False)
        list(map_in_threads(run_group, groups, thread_count))


def _split_product(length: int, matrix: np.ndarray) -> Iterator[slice]:
    """Yield slices of the unfiltered axis, of `length` values, that `matrix` takes at a time."""
    step = max(_MAX_PRODUCT_SIZE // matrix.size, 1)
    return (slice(start, start + step) for start in range(0, length, step))


def apply_filter(image: np.ndarray, blocks: list[FilterBlock], axis: int) -> np.ndarray:
    """Return `image` filtered along `axis`, which is 0 or 1."""
    source, length = image.reshape(len(image), -1), blocks[-1].write.stop
    output = np.empty((len(source), length) if axis else (length, source.shape[1]), np.float32)

    def run_block(write: slice, read: slice, matrix: np.ndarray) -> None:
        for part in _split_product(source.shape[1 - axis], matrix):
            if axis:
                np.matmul(source[part, read], matrix, out=output[part, write])
            else:
                np.matmul(matrix.T, source[read, part], out=output[write, part])

    _run_blocks(run_block, blocks, max(source.size, output.size))
    return output.reshape(len(output), -1, image.shape[2])


@functools.lru_cache(maxsize=64)
def _make_resize_filter(length: int, new_length: int, stride: int) -> list[FilterBlock]:
    return make_filter(*compute_resize_taps(length, new_length, new_length / length), stride)


@functools.lru_cache(maxsize=64)
def _make_gaussian_filter(length: int, sigma: float, step: int, stride: int) -> list[FilterBlock]:
    radius = math.ceil(2.5 * sigma)
    offsets = np.arange(-radius, radius + step) - (step - 1) / 2
    kernel = np.exp(-0.5 * (offsets / sigma) ** 2)
    indices = np.pad(np.arange(length), (radius, radius + step - 1), "symmetric")
    taps = np.lib.stride_tricks.sliding_window_view(indices, len(kernel))[::step]
    return make_filter(taps, np.broadcast_to(kernel / kernel.sum(), taps.shape), stride)


def blur_gaussian(image: np.ndarray, sigma: float, step: int = 1) -> np.ndarray:
    """Return `image` blurred with a standard deviation of `sigma` pixels and symmetric padding.

    It is sampled at the center of each block of `step` by `step` pixels.
    """
    height, width, channel_count = image.shape
    image = apply_filter(image, _make_gaussian_filter(height, sigma, step, 1), 0)
    return apply_filter(image, _make_gaussian_filter(width, sigma, step, channel_count), 1)


def resize_float32(image: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return `image` at the height and width of `shape`, as `images.resize.resize` computes it."""
    for axis in (0, 1) if shape[0] < len(image) else (1, 0):  # Axis 1 is the slower one.
        stride = image.shape[2] if axis else 1
        image = apply_filter(
            image, _make_resize_filter(image.shape[axis], shape[axis], stride), axis
        )
    return image


def combine_upsampled(target: np.ndarray, image: np.ndarray, operation: np.ufunc = np.add) -> None:
    """Set the contiguous `target` to `operation(target, resize_float32(image, target.shape))`.

    It works block by block, so the upsampled `image` is never in memory.
    """
    height, width, channel_count = target.shape
    rows = apply_filter(image, _make_resize_filter(image.shape[1], width, channel_count), 1)
    source, output = rows.reshape(len(rows), -1), target.reshape(height, -1, copy=False)

    def run_block(write: slice, read: slice, matrix: np.ndarray) -> None:
        for part in _split_product(source.shape[1], matrix):
            operation(output[write, part], matrix.T @ source[read, part], out=output[write, part])

    _run_blocks(run_block, _make_resize_filter(len(image), height, 1), target.size)


def compute_local_extrema(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and the maximum of each 3x3 window of `image`."""
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)), "edge")

    def reduce_windows(select: np.ufunc) -> np.ndarray:
        rows = select(select(padded[:-2], padded[1:-1]), padded[2:])
        return select(select(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:])

    return reduce_windows(np.minimum), reduce_windows(np.maximum)
