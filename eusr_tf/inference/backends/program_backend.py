"""A generator's traced program, which runs on the CPU without TensorFlow."""

import math
import threading
from collections.abc import Callable, Mapping

import numpy as np

from eusr_tf.inference.backends.base import MAX_OUTPUT_PIXELS, Backend, ProgressCallback
from eusr_tf.parallel import CORES
from eusr_tf.program.executor import Executor
from eusr_tf.program.graph import Program

_MAX_HISTORY_BYTES = 512 * 2**20  # Of the rows that pass from strip to strip.
# The work that the CPU finishes in about the time that TensorFlow takes to start on a GPU.
_MIN_GPU_FLOPS = 1e12 * CORES


class ProgramBackend(Backend):
    """Streams rows through the network, so only its input and output are in memory whole.

    `open_gpu_backend` returns a backend for the same network on a GPU, or None if there is no GPU.
    """

    is_parallel = True

    def __init__(
        self,
        program: Program,
        weights: Mapping[str, np.ndarray],
        source: str,
        open_gpu_backend: Callable[[], Backend | None] = lambda: None,
    ) -> None:
        self.scale, self.source = program.scale, source
        self.receptive_radius, self.flops = program.receptive_radius, program.flops
        self.parameters = sum(map(math.prod, program.weight_shapes.values()))
        self._executor = Executor(program, weights)
        max_width = _MAX_HISTORY_BYTES // max(self._executor.bytes_per_column, 1)
        self.tile_size = min(math.isqrt(MAX_OUTPUT_PIXELS) // max(self.scale, 2), max_width)
        self._open_gpu_backend = open_gpu_backend
        self._selected: Backend | None = None
        self._total_flops = 0
        self._selection_lock = threading.Lock()

    def select_for(self, pixel_count: int) -> Backend:
        with self._selection_lock:
            self._total_flops += pixel_count * (self.flops or 0)
            if self._selected is None and self._total_flops > _MIN_GPU_FLOPS:
                self._selected = self._open_gpu_backend() or self
            return self._selected or self

    def run(self, lr: np.ndarray) -> np.ndarray:
        return self.run_with_progress(lr, lambda fraction: None)

    def run_with_progress(self, lr: np.ndarray, on_progress: ProgressCallback) -> np.ndarray:
        return self._executor(lr, on_progress)
