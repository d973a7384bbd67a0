"""Float32 arrays for the kernels, reused because page faults cost as much as a convolution."""

import functools
import math
import threading
import weakref
from collections.abc import Callable

import numpy as np

_CACHE_LINE = 16  # Float32 values.
_scratch_buffers = threading.local()


def allocate_aligned(*shape: int) -> np.ndarray:
    """Return an array of zeros that starts on a cache line. TensorFlow would copy any other."""
    size = math.prod(shape)
    memory = np.zeros(size + _CACHE_LINE, np.float32)
    start = -(memory.ctypes.data // memory.itemsize) % _CACHE_LINE
    return memory[start : start + size].reshape(shape)


def get_scratch_buffer(name: str, *shape: int) -> np.ndarray:
    """Return the calling thread's buffer `name`, with its previous contents."""
    buffers, size = vars(_scratch_buffers), math.prod(shape)
    if name not in buffers or len(buffers[name]) < size:
        buffers[name] = allocate_aligned(size)
    return buffers[name][:size].reshape(shape)


class BufferPool:
    """Allocates arrays, and reuses one's memory when the array is deleted, even if it has views.

    It retains memory for the last `shape_count` shapes only.
    """

    def __init__(self, shape_count: int) -> None:
        cache_by_shape = functools.lru_cache(shape_count)
        self._get_free_list: Callable[[tuple[int, ...]], list[np.ndarray]] = cache_by_shape(
            lambda shape: []
        )

    def __call__(self, *shape: int) -> np.ndarray:
        free_list = self._get_free_list(shape)
        try:
            memory = free_list.pop()
        except IndexError:
            memory = allocate_aligned(*shape)
        array = memory.view()
        weakref.finalize(array, free_list.append, memory)
        return array
