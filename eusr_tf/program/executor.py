"""Runs a program on an image, strip by strip, with NumPy and the Winograd kernels.

Each thread takes one strip through all the operations. It follows the thread of the strip above,
from which it receives the last rows of each value.
"""

import contextlib
import math
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from eusr_tf.parallel import CORES
from eusr_tf.program import graph
from eusr_tf.program.fusion import FusedConv, fuse_operations
from eusr_tf.program.graph import Operation, Program
from eusr_tf.program.schedule import plan_values
from eusr_tf.winograd.buffers import allocate_aligned

_STRIP_PIXELS = 12_288  # Enough LR pixels to amortize reading each layer's weights.
_STRIP_MULTIPLE = 12  # Rows. Winograd tiles have 6 or 4.
_MAX_THREADS = 32  # More would wait for the GIL.

# Runs that use every core are serialized, which bounds the memory at no cost in time.
_all_cores_lock = threading.RLock()


class _Window(NamedTuple):
    """The rows of a value that are available in the current strip."""

    first_row: int
    data: np.ndarray  # With any padding channels.
    channels: int
    height: int  # Of the whole value.

    def get_rows(self, start: int, stop: int) -> np.ndarray:
        return self.data[start - self.first_row : stop - self.first_row, :, : self.channels]


class Executor:
    """A program with its weights. Several threads may call it at once."""

    def __init__(self, program: Program, weights: Mapping[str, np.ndarray]) -> None:
        self.operations = fuse_operations(program, weights)
        self.plans = plan_values(self.operations)

    @property
    def bytes_per_column(self) -> int:
        """The memory that passes from strip to strip, per column of the LR image."""
        return sum(4 * p.history * p.geometry.scale * p.stored_channels for p in self.plans)

    def __call__(self, lr: np.ndarray, on_progress: Callable[[float], object]) -> np.ndarray:
        """Return the SR image of `lr`.

        `on_progress` receives each finished strip's fraction of the work, in the calling thread.
        If it raises an exception, the run is cancelled.
        """
        run = _Run(self, lr)
        thread_count = min(CORES, _MAX_THREADS, len(run.boundaries))
        lock = _all_cores_lock if thread_count == CORES else contextlib.nullcontext()
        with lock, ThreadPoolExecutor(thread_count) as pool:
            try:
                strips = [pool.submit(run.compute_strip, i) for i in range(len(run.boundaries))]
                for strip in strips:
                    strip.result()
                    on_progress(1 / len(strips))
            finally:
                run.is_cancelled = True
        return run.sr


class _Run:
    """The state of one image."""

    def __init__(self, executor: Executor, lr: np.ndarray) -> None:
        self.operations, self.plans, self.lr = executor.operations, executor.plans, lr
        height, width = lr.shape[:2]
        self.shapes = [
            (height * scale + extra_rows, width * scale + extra_columns, plan.stored_channels)
            for plan in self.plans
            for scale, extra_rows, extra_columns in [plan.geometry]
        ]
        self.sr = np.empty((*self.shapes[-1][:2], self.plans[-1].channels), np.float32)
        row_count = min(_STRIP_PIXELS / width, height / (2 * min(CORES, _MAX_THREADS) - 1))
        self.strip_height = max(round(row_count / _STRIP_MULTIPLE), 1) * _STRIP_MULTIPLE
        # The first strips are above the image, where only the first layers have rows.
        max_lead = max(math.ceil(plan.lead / plan.geometry.scale) for plan in self.plans)
        self.boundaries = range(-max_lead, height, self.strip_height)
        self.histories = [
            np.empty((min(plan.history, shape[0]), *shape[1:]), np.float32)
            for plan, shape in zip(self.plans, self.shapes, strict=True)
        ]
        # A strip signals True for each history that it has written, and False when it ends.
        self.signals = [queue.SimpleQueue[bool]() for _ in self.boundaries]
        self.is_cancelled = False
        self._thread_state = threading.local()

    def compute_strip(self, index: int) -> None:
        """Compute the rows of every value in strip `index`, and copy the last ones to `sr`."""
        try:
            with np.errstate(all="ignore"):  # The backend reports values that are not finite.
                self._compute_values(index)
        finally:
            self.signals[index].put(False)

    def _compute_values(self, index: int) -> None:
        windows: list[_Window] = []
        for value, plan in enumerate(self.plans):
            if self.is_cancelled:
                return
            height, scale = self.shapes[value][0], plan.geometry.scale
            start = self.boundaries[index] * scale + plan.lead
            stop = start + self.strip_height * scale
            first_row, start, next_first_row, stop = (
                min(max(row, 0), height)
                for row in (start - plan.history, start, stop - plan.history, stop)
            )
            data = self._get_buffer(value, stop - first_row)
            if start < stop and value == 0:
                data[start - first_row :, :, : plan.channels] = self.lr[start:stop]
            elif start < stop:
                operation = self.operations[value - 1]
                inputs = [windows[i] for i in operation.inputs]
                _compute_rows(operation, inputs, start, data[start - first_row :])
            if plan.history:
                if index and not self.signals[index - 1].get():
                    return  # The previous strip failed, and raises the error.
                history = self.histories[value]
                data[: start - first_row] = history[: start - first_row]
                history[: stop - next_first_row] = data[next_first_row - first_row :]
                self.signals[index].put(True)
            windows.append(_Window(first_row, data, plan.channels, height))
        self.sr[start:stop] = windows[-1].get_rows(start, stop)

    def _get_buffer(self, value: int, row_count: int) -> np.ndarray:
        """Return `row_count` rows of this thread's buffer for `value`, with zero padding."""
        buffers, plan = vars(self._thread_state), self.plans[value]
        name, (height, *row_shape) = str(plan.buffer_index), self.shapes[value]
        if name not in buffers or len(buffers[name]) < row_count:
            capacity = min(self.strip_height * plan.geometry.scale + plan.history, height)
            buffers[name] = allocate_aligned(capacity, *row_shape)
        return buffers[name][:row_count]


def _compute_rows(
    operation: Operation, inputs: Sequence[_Window], start: int, data: np.ndarray
) -> None:
    """Write the rows of `operation`'s output from row `start` on to `data`."""
    source, stop, out = inputs[0], start + len(data), data[..., : operation.channels]
    match operation:
        case FusedConv(kernel=kernel, slopes=slopes):
            skips = [w.data[None, start - w.first_row : stop - w.first_row] for w in inputs[1:]]
            skip, first_row = skips[0] if skips else None, start - source.first_row
            kernel.forward(source.data[None], data[None], skip, slopes, first_row=first_row)
        case graph.Add():
            np.add(source.get_rows(start, stop), inputs[1].get_rows(start, stop), out=out)
        case graph.Affine(gain=gain, offset=offset):
            np.multiply(source.get_rows(start, stop), np.asarray(gain, np.float32), out=out)
            if np.any(offset):
                out += np.asarray(offset, np.float32)
        case graph.LeakyRelu(slope=slope):
            rows = source.get_rows(start, stop)
            out[...] = np.where(rows <= 0, rows * np.asarray(slope, np.float32), rows)
        case graph.Concat():
            np.concatenate([window.get_rows(start, stop) for window in inputs], -1, out=out)
        case graph.Crop(rows=top, columns=left):
            out[...] = source.get_rows(start + top, stop + top)[:, left : left + out.shape[1]]
        case graph.Pad():
            row_indices = _pad_indices(source.height, operation.rows, operation.mode)
            rows = source.data[row_indices[start:stop] - source.first_row, :, : source.channels]
            out[...] = rows.take(_pad_indices(rows.shape[1], operation.columns, operation.mode), 1)
        case graph.DepthToSpace(factor=factor):
            for row in range(start, min(start + factor, stop)):
                target = out[row - start :: factor]
                rows = source.get_rows(row // factor, row // factor + len(target))
                cells = rows.reshape(*rows.shape[:2], factor, factor, -1)[:, :, row % factor]
                target.reshape(cells.shape, copy=False)[...] = cells
        case _:
            raise TypeError(f"Unknown operation: {operation}.")


def _pad_indices(length: int, padding: int, mode: Any) -> np.ndarray:
    return np.pad(np.arange(length), padding, mode)
