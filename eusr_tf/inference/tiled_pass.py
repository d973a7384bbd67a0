"""One pass over an image, tile by tile, on all cores."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import CancelledError

import numpy as np

from eusr_tf.images import array
from eusr_tf.images.memory import check_memory
from eusr_tf.inference.backends.base import ProgressCallback
from eusr_tf.inference.tile_renderer import TileRenderer
from eusr_tf.inference.tiles import TileSpan
from eusr_tf.parallel import CORES, map_in_threads

# Interpolation runs one tile per core across all images. A backend has its own limit.
_core_slots = threading.BoundedSemaphore(CORES)


def render_tiles(
    renderer: TileRenderer,
    size: tuple[int, int],
    tile_size: int | None,
    on_progress: ProgressCallback,
    streaming: bool,
) -> Generator[np.ndarray]:
    """Yield the output image of `size`, in strips if `streaming`, and otherwise as one array.

    `on_progress` receives each newly finished fraction of the image, from one thread at a time.
    """
    thread_count, slots = CORES, _core_slots
    if renderer.network:
        view_count = 8 if renderer.self_ensemble else 1
        network = renderer.network.select_for(math.prod(renderer.pixels.shape[:2]) * view_count)
        renderer = dataclasses.replace(renderer, network=network)
        thread_count, slots = network.concurrency, network.tile_slots
    rows, columns = renderer.plan_tiles(size, tile_size)
    tile_count, dtype = len(rows) * len(columns), renderer.pixels.dtype
    row_shape = size[1], renderer.pixels.shape[2]
    output = None if streaming else _allocate_image((size[0], *row_shape), dtype)
    progress_lock, closed = threading.Lock(), threading.Event()

    def report_progress(fraction: float) -> None:
        if closed.is_set():  # As after Ctrl-C, or an error in another tile.
            raise CancelledError
        with progress_lock:
            on_progress(fraction / tile_count)

    def iter_tiles() -> Iterator[tuple[np.ndarray, TileSpan, TileSpan]]:
        for row in rows:
            shape = row.write.stop - row.write.start, *row_shape
            strip = _allocate_image(shape, dtype) if output is None else output[row.write]
            yield from ((strip, row, column) for column in columns)

    def render_tile(tile: tuple[np.ndarray, TileSpan, TileSpan]) -> np.ndarray | None:
        strip, row, column = tile
        with slots:
            renderer(strip[:, column.write], row, column, report_progress)
        return strip if column is columns[-1] else None

    ahead = max(len(columns) - thread_count, 0)
    strips = (
        map_in_threads(render_tile, iter_tiles(), thread_count, on_exit=closed.set, ahead=ahead)
        if tile_count > 1
        else (render_tile(tile) for tile in iter_tiles())
    )
    with contextlib.closing(strips):
        for strip in strips:
            if strip is not None and streaming:  # A view would keep the full strip in memory.
                yield from (strip[part].copy() for part in array.split_rows(*strip.shape[:2]))
    if output is not None:
        yield output


def _allocate_image(shape: tuple[int, int, int], dtype: np.dtype) -> np.ndarray:
    task = f"An image of {shape[1]}x{shape[0]} pixels"
    check_memory(math.prod(shape) * dtype.itemsize, task, "Request a smaller size.")
    return np.empty(shape, dtype)
