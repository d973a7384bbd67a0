"""Winograd's transforms between image tiles and the Winograd domain, on one core.

An 8x8 input tile gives a 6x6 output tile for a 3x3 kernel, or a 4x4 one for a 5x5 kernel. The
Winograd-domain tensor of a chunk of tiles is [64 frequencies, tile * channel], with a row stride.
"""

from typing import NamedTuple

from eusr_tf.winograd.simd import (
    Pointer,
    Vectors,
    compile_function,
    compile_inline,
    is_set,
    load_vector,
    prefetch_line,
    select_by_sign,
    splat,
    store_vector,
)
from eusr_tf.winograd.target import LANES

_CACHE_LINE = 16  # Float32 values.


class Images(NamedTuple):
    """A batch of NHWC images, whose `channels` are a multiple of LANES."""

    data: Pointer
    height: int
    width: int
    channels: int


class Chunk(NamedTuple):
    """Consecutive tiles of the output images, which are numbered in row-major order."""

    start: int
    stop: int
    tile_size: int
    row_count: int  # Of tiles, per image.
    column_count: int
    stride: int  # Between the frequencies of its Winograd-domain tensors.
    scratch: Pointer  # [8, 8, LANES].


@compile_inline
def _load_vectors(data: Pointer, offset: int, stride: int) -> Vectors:
    return (
        load_vector(data, offset),
        load_vector(data, offset + stride),
        load_vector(data, offset + 2 * stride),
        load_vector(data, offset + 3 * stride),
        load_vector(data, offset + 4 * stride),
        load_vector(data, offset + 5 * stride),
        load_vector(data, offset + 6 * stride),
        load_vector(data, offset + 7 * stride),
    )


@compile_inline
def _store_vectors(data: Pointer, offset: int, stride: int, values: Vectors) -> None:
    for i in range(len(values)):
        store_vector(data, offset + i * stride, values[i])


@compile_inline
def _prefetch_next_lines(data: Pointer, offset: int, stride: int) -> None:
    """Prefetch the cache line after each of eight vectors. The hardware tracks too few streams."""
    for i in range(8):
        prefetch_line(data, offset + i * stride + _CACHE_LINE)


@compile_inline
def _prefetch_pixels(data: Pointer, offset: int, channel: int) -> None:
    """Prefetch a part of six pixels, so that a loop over `channel` covers all their channels.

    `offset` is that of `channel` in the first pixel.
    """
    for line in range(0, 6 * LANES, _CACHE_LINE):
        prefetch_line(data, offset + 5 * channel + line)


@compile_inline
def _transform_input(d: Vectors) -> Vectors:
    """Apply Toom-Cook's transform at 0, 1, -1, 2, -2, 1/2, -1/2 and infinity.

    These points keep the float32 errors small.
    """
    a, b = d[2] + d[6] - splat(4.25) * d[4], d[1] + d[5] - splat(4.25) * d[3]
    c = d[6] + splat(0.25) * d[2] - splat(1.25) * d[4]
    e = splat(0.5) * d[1] - splat(2.5) * d[3] + splat(2) * d[5]
    f = d[6] + splat(4) * d[2] - splat(5) * d[4]
    g = splat(2) * d[1] - splat(2.5) * d[3] + splat(0.5) * d[5]
    first = d[0] - d[6] + splat(5.25) * (d[4] - d[2])
    last = d[7] - d[1] + splat(5.25) * (d[3] - d[5])
    return first, a + b, a - b, c + e, c - e, f + g, f - g, last


@compile_inline
def _transform_output(m: Vectors, tile_size: int) -> Vectors:
    """Apply the inverse transform. Only the first `tile_size` results are valid."""
    a, b, c, d, e, f = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4], m[5] + m[6], m[5] - m[6]
    fourth = b + splat(8) * d + splat(1 / 8) * f
    return (
        m[0] + a + c + e,
        b + splat(2) * d + splat(1 / 2) * f,
        a + splat(4) * c + splat(1 / 4) * e,
        fourth + m[7] if tile_size == 4 else fourth,
        a + splat(16) * c + splat(1 / 16) * e,
        b + splat(32) * d + splat(1 / 32) * f + m[7],
    )


@compile_inline
def _transpose_output_transform(y: Vectors, tile_size: int) -> Vectors:
    """Apply the transpose of `_transform_output`. `y[tile_size:6]` must be zero."""
    a, b = y[0] + y[2] + y[4], y[1] + y[3] + y[5]
    c = y[0] + splat(4) * y[2] + splat(16) * y[4]
    d = splat(2) * y[1] + splat(8) * y[3] + splat(32) * y[5]
    e = y[0] + splat(1 / 4) * y[2] + splat(1 / 16) * y[4]
    f = splat(1 / 2) * y[1] + splat(1 / 8) * y[3] + splat(1 / 32) * y[5]
    return y[0], a + b, a - b, c + d, c - d, e + f, e - f, y[3] if tile_size == 4 else y[5]


@compile_inline
def _locate_tile(chunk: Chunk, tile: int) -> tuple[int, int, int]:
    """Return the image index, the top row and the left column of `tile`."""
    row = tile // chunk.column_count
    image = row // chunk.row_count
    top, left = row - image * chunk.row_count, tile - row * chunk.column_count
    return image, top * chunk.tile_size, left * chunk.tile_size


@compile_function
def transform_tiles(x: Images, first_row: int, padding: int, chunk: Chunk, out: Pointer) -> None:
    """Write the Winograd-domain tensor of the tiles of `x`, each extended by `padding`, to `out`.

    Output row 0 corresponds to `first_row` of `x`, and pixels outside `x` are zero. With no
    `padding`, it applies the transposed output transform, which a kernel's gradient needs.
    """
    data, height, width, channels = x
    size, stride, scratch = chunk.tile_size, chunk.stride, chunk.scratch
    span = size + 2 * padding
    for tile in range(chunk.start, chunk.stop):
        image, top, left = _locate_tile(chunk, tile)
        top, left = top + first_row - padding, left - padding
        has_full_rows = left >= 0 and left + 8 <= width and span > 4
        for channel in range(0, channels, LANES):
            for i in range(8):
                offset = ((image * height + top + i) * width + left) * channels + channel
                is_inside = i < span and 0 <= top + i < height
                _prefetch_pixels(data, offset + 8 * channels, channel)
                if is_inside and has_full_rows:
                    d = _load_vectors(data, offset, channels)
                else:
                    for j in range(8):
                        is_pixel = is_inside and j < span and 0 <= left + j < width
                        value = load_vector(data, offset + j * channels) if is_pixel else splat(0)
                        store_vector(scratch, (8 * i + j) * LANES, value)
                    d = _load_vectors(scratch, 8 * i * LANES, LANES)
                d = _transform_input(d) if padding else _transpose_output_transform(d, size)
                _store_vectors(scratch, 8 * i * LANES, LANES, d)
            offset = (tile - chunk.start) * channels + channel
            for j in range(8):
                d = _load_vectors(scratch, j * LANES, 8 * LANES)
                d = _transform_input(d) if padding else _transpose_output_transform(d, size)
                _store_vectors(out, j * stride + offset, 8 * stride, d)
                _prefetch_next_lines(out, j * stride + offset, 8 * stride)


@compile_function
def restore_tiles(
    products: Pointer,
    chunk: Chunk,
    bias: Pointer,
    skip: Pointer,
    slopes: Pointer,
    key: Pointer,
    y: Images,
) -> None:
    """Write the inverse transform of `products`, plus `bias` and `skip`, to the tiles of `y`.

    The sum is then multiplied by `slopes` where `key`, by default the sum itself, is not positive.
    `skip` and `key` have the shape of `y`. They and `slopes` may be null.
    """
    data, height, width, channels = y
    size, stride, scratch = chunk.tile_size, chunk.stride, chunk.scratch
    for tile in range(chunk.start, chunk.stop):
        image, top, left = _locate_tile(chunk, tile)
        column_count = min(size, width - left)
        for channel in range(0, channels, LANES):
            offset = (tile - chunk.start) * channels + channel
            for j in range(8):
                m = _load_vectors(products, j * stride + offset, 8 * stride)
                _store_vectors(scratch, j * LANES, 8 * LANES, _transform_output(m, size))
                _prefetch_next_lines(products, j * stride + offset, 8 * stride)
            channel_bias = load_vector(bias, channel)
            slope = load_vector(slopes, channel) if is_set(slopes) else splat(1)
            for i in range(min(size, height - top)):
                row = _transform_output(_load_vectors(scratch, 8 * i * LANES, LANES), size)
                offset = ((image * height + top + i) * width + left) * channels + channel
                _prefetch_pixels(data, offset + 6 * channels, channel)
                if is_set(skip):
                    _prefetch_pixels(skip, offset + 6 * channels, channel)
                for j in range(6):  # A constant count is unrolled, which keeps `row` in registers.
                    if j < column_count:
                        value = row[j] + channel_bias
                        if is_set(skip):
                            value = value + load_vector(skip, offset + j * channels)
                        if is_set(slopes):
                            sign = load_vector(key, offset + j * channels) if is_set(key) else value
                            value = select_by_sign(sign, value, value * slope)
                        store_vector(data, offset + j * channels, value)
