"""The matrix product of the kernels, on one core."""

from typing import Any

from eusr_tf.winograd.simd import (
    Pointer,
    Vectors,
    compile_function,
    compile_inline,
    load_vector,
    prefetch_line,
    splat,
    store_vector,
)
from eusr_tf.winograd.target import LANES

# A block of the product is 6 rows by 2 vectors, which with its operands fills 16 registers.
BLOCK_ROWS = 6

type Offsets = tuple[int, ...]


@compile_inline
def _get_row_offsets(first_row: int, row_count: int, stride: int) -> Offsets:
    """Return the offsets of BLOCK_ROWS rows. Past `row_count`, the last row is repeated."""
    first, last = first_row * stride, (row_count - 1) * stride
    return (
        first,
        min(first + stride, last),
        min(first + 2 * stride, last),
        min(first + 3 * stride, last),
        min(first + 4 * stride, last),
        min(first + 5 * stride, last),
    )


@compile_inline
def _add_product_pair(sums: Vectors, value: float, left: Any, right: Any) -> Vectors:
    return sums[0] + left * splat(value), sums[1] + right * splat(value)


@compile_inline
def _load_pair(c: Pointer, row: int, columns: Offsets) -> Vectors:
    return load_vector(c, row + columns[0]), load_vector(c, row + columns[1])


@compile_function
def multiply_matrices(
    a: Pointer,
    a_row_stride: int,
    a_column_stride: int,
    b: Pointer,
    is_packed: int,
    c: Pointer,
    row_count: int,
    depth: int,
    column_count: int,
    accumulate: int,
) -> None:
    """Compute `c = a @ b`, or `c += a @ b` if `accumulate`. `column_count` is a multiple of LANES.

    `c` is row-major. So is `b`, unless it `is_packed` as [column_count / LANES, depth, LANES].
    """
    b_row_stride, b_panel_stride = (LANES, depth) if is_packed else (column_count, 1)
    # The loop order passes once, in memory order, over the matrix that is not in the cache.
    streamed, group_rows = (b, row_count) if is_packed else (c, BLOCK_ROWS)
    group_start = 0
    while group_start < row_count:
        for column in range(0, column_count, 2 * LANES):
            # With an odd number of panels, the last one is computed twice.
            columns = column, min(column + LANES, column_count - LANES)
            left_panel, right_panel = columns[0] * b_panel_stride, columns[1] * b_panel_stride
            prefetch_offset = (
                left_panel + 2 * LANES * depth
                if is_packed
                else (group_start + BLOCK_ROWS) * column_count + column * BLOCK_ROWS
            )
            for row in range(group_start, group_start + group_rows, BLOCK_ROWS):
                a_rows = _get_row_offsets(row, row_count, a_row_stride)
                c_rows = _get_row_offsets(row, row_count, column_count)
                s0 = s1 = s2 = s3 = s4 = s5 = splat(0), splat(0)
                if accumulate:
                    s0, s1 = _load_pair(c, c_rows[0], columns), _load_pair(c, c_rows[1], columns)
                    s2, s3 = _load_pair(c, c_rows[2], columns), _load_pair(c, c_rows[3], columns)
                    s4, s5 = _load_pair(c, c_rows[4], columns), _load_pair(c, c_rows[5], columns)
                for k in range(depth):
                    prefetch_line(streamed, prefetch_offset)
                    prefetch_offset += 8
                    left = load_vector(b, left_panel + k * b_row_stride)
                    right = load_vector(b, right_panel + k * b_row_stride)
                    offset = k * a_column_stride
                    s0 = _add_product_pair(s0, a[a_rows[0] + offset], left, right)
                    s1 = _add_product_pair(s1, a[a_rows[1] + offset], left, right)
                    s2 = _add_product_pair(s2, a[a_rows[2] + offset], left, right)
                    s3 = _add_product_pair(s3, a[a_rows[3] + offset], left, right)
                    s4 = _add_product_pair(s4, a[a_rows[4] + offset], left, right)
                    s5 = _add_product_pair(s5, a[a_rows[5] + offset], left, right)
                sums = s0, s1, s2, s3, s4, s5
                for i in range(BLOCK_ROWS):
                    store_vector(c, c_rows[i] + columns[0], sums[i][0])
                    store_vector(c, c_rows[i] + columns[1], sums[i][1])
        group_start += group_rows
