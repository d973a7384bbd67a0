"""The entry points of the machine code: a Winograd convolution, its gradients and two helpers.

A tile takes 64 multiplications per pair of channels, where the direct method takes 324 for a 3x3
kernel, or 400 for a 5x5 one. Tiles are processed in chunks that fit in the cache.
"""

import numpy as np

from eusr_tf.winograd.matmul import multiply_matrices
from eusr_tf.winograd.simd import (
    Pointer,
    advance_pointer,
    is_set,
    load_vector,
    store_vector,
)
from eusr_tf.winograd.target import LANES
from eusr_tf.winograd.transforms import Chunk, Images, restore_tiles, transform_tiles


def convolve_tiles(
    x: Pointer,
    x_height: int,
    first_row: int,
    y: Pointer,
    y_height: int,
    width: int,
    input_channels: int,
    output_channels: int,
    tile_size: int,
    start: int,
    stop: int,
    chunk_size: int,
    weights: Pointer,
    bias: Pointer,
    skip: Pointer,
    slopes: Pointer,
    forward_input: Pointer,
    correlation: Pointer,
    workspace: Pointer,
    stride: int,
) -> None:
    """Compute the tiles `start` to `stop` of `y`, whose row 0 is centered on `first_row` of `x`.

    `weights` is the kernel in the Winograd domain. `bias`, `skip` and `slopes` are as in
    `restore_tiles`. In the backward pass, `forward_input` selects where `slopes` apply, and
    `correlation`, unless null, receives its Winograd-domain correlation with `x`. `workspace` is
    [130, stride].
    """
    inputs = Images(x, x_height, width, input_channels)
    outputs = Images(y, y_height, width, output_channels)
    forward_inputs = Images(forward_input, y_height, width, output_channels)
    # Each product overwrites the row before its operand, which halves the cache that they need.
    scratch, products = workspace, advance_pointer(workspace, stride)
    operands = advance_pointer(products, stride)
    forward_operands = advance_pointer(operands, 64 * stride)
    row_count, column_count = -(-y_height // tile_size), -(-width // tile_size)
    zero, one = np.intp(0), np.intp(1)  # Numba would compile a function again for each literal.
    for chunk_index in range(-((start - stop) // chunk_size)):
        first = start + chunk_index * chunk_size
        count = min(chunk_size, stop - first)
        chunk = Chunk(first, first + count, tile_size, row_count, column_count, stride, scratch)
        transform_tiles(inputs, first_row, (8 - tile_size) // 2, chunk, operands)
        if is_set(correlation):
            transform_tiles(forward_inputs, zero, zero, chunk, forward_operands)
        for frequency in range(64):
            row_offset = frequency * stride
            matrix_offset = frequency * input_channels * output_channels
            operand = advance_pointer(operands, row_offset)
            if is_set(correlation):
                multiply_matrices(
                    advance_pointer(forward_operands, row_offset),
                    one,
                    output_channels,
                    operand,
                    zero,
                    advance_pointer(correlation, matrix_offset),
                    output_channels,
                    count,
                    input_channels,
                    chunk_index,
                )
            multiply_matrices(
                operand,
                input_channels,
                one,
                advance_pointer(weights, matrix_offset),
                one,
                advance_pointer(products, row_offset),
                count,
                input_channels,
                output_channels,
                zero,
            )
        restore_tiles(products, chunk, bias, skip, slopes, forward_input, outputs)


def sum_pixels(pixels: Pointer, pixel_count: int, channels: int, total: Pointer) -> None:
    """Add each of the `pixel_count` rows of `pixels` to `total`."""
    for pixel in range(pixel_count):
        for channel in range(0, channels, LANES):
            value = load_vector(pixels, pixel * channels + channel)
            store_vector(total, channel, load_vector(total, channel) + value)


def copy_channels(
    source: Pointer, source_channels: int, target: Pointer, target_channels: int, pixel_count: int
) -> None:
    """Copy pixels, dropping channels or adding zeros. NumPy is slow at copying such short rows."""
    shared_channels = min(source_channels, target_channels)
    for pixel in range(pixel_count):
        for channel in range(shared_channels):
            target[pixel * target_channels + channel] = source[pixel * source_channels + channel]
        for channel in range(shared_channels, target_channels):
            target[pixel * target_channels + channel] = 0


ENTRY_POINTS = (convolve_tiles, multiply_matrices.py_func, sum_pixels, copy_channels)
