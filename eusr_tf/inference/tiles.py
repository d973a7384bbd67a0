"""Splits an image into overlapping tiles, so that any size fits in bounded memory."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from eusr_tf.images.resize import apply_matrix, compute_resize_taps, make_resize_matrix
from eusr_tf.inference.backends.base import Backend
from eusr_tf.inference.filters import apply_filter, make_filter
from eusr_tf.parallel import CORES

BICUBIC_OVERLAP = 3  # Bicubic resizing reads this many input pixels in each direction.
_BICUBIC_TILE_SIZE = 1024  # Output pixels.
_MAX_STRIP_PIXELS = 3 * 2**24  # Of a row of output tiles. Two rows are in memory at a time.


class TileSpan(NamedTuple):
    """A tile's extent along one axis."""

    read: slice  # Input pixels, including the overlap.
    write: slice  # Output pixels.
    length: int  # Of the whole input.
    new_length: int  # Of the whole output.
    overlap: int = 0


def split_axis(
    length: int, new_length: int, tile_size: int, overlap: int, grid: int = 1
) -> list[TileSpan]:
    """Return equal spans of at most `tile_size` pixels plus `overlap`, which start on `grid`."""
    count = -(-length // tile_size)
    edges = [length * i // count for i in range(count + 1)]
    return [
        TileSpan(
            slice(max(start - overlap, 0) // grid * grid, min(stop + overlap, length)),
            slice(start * new_length // length, stop * new_length // length),
            length,
            new_length,
            overlap,
        )
        for start, stop in itertools.pairwise(edges)
    ]


def equalize_spans(spans: list[TileSpan], grid: int) -> list[TileSpan]:
    """Return `spans`, extended so that all read the same length and still start on `grid`."""
    length = spans[0].length
    read_length = max(span.read.stop - span.read.start for span in spans)
    read_length += (length - read_length) % grid
    starts = [min(span.read.start, length - read_length) for span in spans]
    return [
        span._replace(read=slice(start, start + read_length))
        for span, start in zip(spans, starts, strict=True)
    ]


def plan_tiles(
    backend: Backend | None,
    shape: tuple[int, int],
    output_size: tuple[int, int],
    tile_size: int | None,
    extra_overlap: int,
    grid: int = 1,
) -> tuple[list[TileSpan], list[TileSpan]]:
    """Return the rows and the columns of tiles that upscale an image of `shape` to `output_size`.

    Args:
        backend: The network, or None for interpolation.
        tile_size: The user's limit, in input pixels without the overlap.
        extra_overlap: The input pixels that the steps after the network read.
        grid: Tiles start at multiples of this, and of `backend.grid`.
    """
    if backend is None:
        tile_size = tile_size or max(_BICUBIC_TILE_SIZE * shape[0] // output_size[0], 8)
        (height, width), overlap = (tile_size, tile_size), BICUBIC_OVERLAP
    else:
        (height, width), overlap = _choose_tile_shape(backend, shape, tile_size, extra_overlap)
        grid = math.lcm(grid, backend.grid)
    max_height = _MAX_STRIP_PIXELS // output_size[1] * shape[0] // output_size[0]
    height = min(height, max(max_height, 2 * overlap, 8))
    rows = split_axis(shape[0], output_size[0], height, overlap, grid)
    columns = split_axis(shape[1], output_size[1], width, overlap, grid)
    if backend and backend.needs_uniform_tiles:
        return equalize_spans(rows, grid), equalize_spans(columns, grid)
    return rows, columns


def _choose_tile_shape(
    backend: Backend, shape: tuple[int, int], tile_size: int | None, extra_overlap: int
) -> tuple[tuple[int, int], int]:
    """Return the largest height and width of a tile without its overlap, and the overlap."""
    # Tiles must be much wider than a deep network's overlap to save any memory.
    max_untiled_size = max(1.2 * backend.tile_size, 2.3 * backend.receptive_radius)
    fits_in_memory = math.prod(shape) <= max_untiled_size**2
    if backend.is_parallel:  # The memory of a backend that streams rows depends on the width.
        fits_in_memory &= shape[1] <= 2 * max_untiled_size
    if max(shape) <= tile_size if tile_size else fits_in_memory:
        # Any split is not for memory, so it reads the whole receptive field, and is exact.
        overlap = max(backend.receptive_radius + extra_overlap, BICUBIC_OVERLAP)
        is_whole = tile_size or backend.is_parallel
        return shape if is_whole else _balance_tiles(shape, max(shape), overlap), overlap
    overlap = max(backend.overlap + extra_overlap, BICUBIC_OVERLAP)
    if tile_size:
        return (tile_size, tile_size), overlap
    if backend.is_parallel:  # Its limit leaves room for the overlap.
        tile_size = max(backend.tile_size, 3 * overlap)
        return (tile_size, tile_size), overlap
    return _balance_tiles(
        shape, max(backend.tile_size - 2 * overlap, 3 * overlap), overlap
    ), overlap


def _balance_tiles(shape: tuple[int, int], max_size: int, overlap: int) -> tuple[int, int]:
    """Return a tile shape within `max_size`, with more tiles if cores would otherwise be idle."""

    def estimate_duration(counts: tuple[int, ...]) -> float:
        area = math.prod(
            length / count + overlap * min(count - 1, 2)
            for length, count in zip(shape, counts, strict=True)
        )
        # Cores share their caches, and a tile has a fixed cost, so a small gain is not worth it.
        tile_count = math.prod(counts)
        return math.ceil(tile_count / CORES) * (area + 64**2) * min(tile_count, CORES) ** 0.3

    min_counts = [math.ceil(length / max_size) for length in shape]
    count_ranges = [range(count, count + math.isqrt(CORES) + 1) for count in min_counts]
    row_count, column_count = min(itertools.product(*count_ranges), key=estimate_duration)
    return math.ceil(shape[0] / row_count), math.ceil(shape[1] / column_count)


def crop_and_resample_tile(
    tile: np.ndarray, scale: int, rows: TileSpan, columns: TileSpan
) -> np.ndarray:
    """Return the output pixels of `tile`, which is `scale` times what `rows` and `columns` read.

    For an integer `tile`, they equal that part of `resize`'s output exactly.
    """
    spans, is_integer = (rows, columns), tile.dtype.kind == "u"
    factors = [span.new_length / (span.length * scale) for span in spans]
    # Integers are rounded after each axis, so their order is that of `resize`. Otherwise the
    # columns, which are slower, are resampled when the tile is smaller.
    columns_first = factors[1] < factors[0] if is_integer else factors[0] > 1
    for axis in (1, 0) if columns_first else (0, 1):
        span, offset = spans[axis], spans[axis].read.start * scale
        resize_arguments = span.length * scale, span.new_length, factors[axis]
        if factors[axis] == 1:
            crop = slice(span.write.start - offset, span.write.stop - offset)
            tile = tile[:, crop] if axis else tile[crop]
        elif is_integer:
            stop = offset + tile.shape[axis]
            matrix = make_resize_matrix(*resize_arguments)[span.write, offset:stop]
            tile = apply_matrix(matrix, _transpose_pixels(tile) if axis else tile)
            tile = _transpose_pixels(tile) if axis else tile
        else:
            taps, weights = compute_resize_taps(*resize_arguments)
            # A tap outside the tile has a weight of zero.
            taps = np.clip(taps[span.write] - offset, 0, tile.shape[axis] - 1)
            stride = tile.shape[2] if axis else 1
            tile = apply_filter(tile, make_filter(taps, weights[span.write], stride), axis)
    return tile


def _transpose_pixels(tile: np.ndarray) -> np.ndarray:
    """Swap the rows and columns by moving whole pixels, which is faster than moving channels."""
    pixels = np.ascontiguousarray(tile).view(f"V{tile.shape[2] * tile.itemsize}")
    return np.ascontiguousarray(pixels.swapaxes(0, 1)).view(tile.dtype)
