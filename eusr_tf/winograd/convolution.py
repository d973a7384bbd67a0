"""One convolution of NHWC NumPy arrays, or its gradients, with the tiles split among threads.

The images' channels are padded to a multiple of LANES, and a kernel is padded with zeros to match.
"""

import functools
import threading

import numpy as np

from eusr_tf.winograd.buffers import BufferPool, allocate_aligned, get_scratch_buffer
from eusr_tf.winograd.native import call_kernel
from eusr_tf.winograd.target import LANES
from eusr_tf.winograd.thread_pool import ForkJoinPool

_MIN_TILES_PER_THREAD = 16
# Tiles per chunk. A narrow layer's chunk fits in the L2 cache. A wide layer's does not in any case,
# and a larger chunk reads its weights less often.
_NARROW_CHUNK, _WIDE_CHUNK = 24 if LANES == 8 else 36, 48
_MAX_NARROW_CHANNELS = 192
_tile_pool = ForkJoinPool()


def round_up_channels(channels: int) -> int:
    return -(-channels // LANES) * LANES


def pad_channels(vector: np.ndarray) -> np.ndarray:
    """Return the per-channel `vector` with zeros appended, up to a multiple of LANES."""
    return np.pad(vector, (0, -len(vector) % LANES))


def copy_channels(source: np.ndarray, target: np.ndarray) -> None:
    """Copy the pixels of `source` to `target`, dropping extra channels or adding zeros."""
    if source.shape[:-1] != target.shape[:-1]:
        raise ValueError(f"Shape mismatch: {source.shape=}, {target.shape=}.")
    pixel_count = source.size // source.shape[-1]
    call_kernel("copy_channels", source, source.shape[-1], target, target.shape[-1], pixel_count)


class Kernel:
    """A convolution with stride 1 and zero padding, whose weights are valid for one step."""

    trainable = True

    def __init__(self, kernel: np.ndarray, bias: np.ndarray) -> None:
        self.size, _, self.input_channels, self.output_channels = kernel.shape
        self.kernel, self.bias = kernel, bias
        if self.input_channels % LANES or self.output_channels % LANES:
            shape = round_up_channels(self.input_channels), round_up_channels(self.output_channels)
            self.kernel, self.bias = np.zeros((*kernel.shape[:2], *shape), "f"), pad_channels(bias)
            self.kernel[..., : self.input_channels, : self.output_channels] = kernel

    def get_transformed_kernel(self, is_backward: bool) -> np.ndarray:
        """Return the Winograd-domain kernel, in a scratch buffer that is likely to be cached."""
        out = get_scratch_buffer("weights", 64, self.kernel[0, 0].size)
        return self._transform_kernel(is_backward, out)

    def _transform_kernel(self, is_backward: bool, out: np.ndarray) -> np.ndarray:
        kernel = self.kernel[::-1, ::-1].swapaxes(2, 3) if is_backward else self.kernel
        panels = kernel.reshape(*kernel.shape[:3], -1, LANES).swapaxes(2, 3)
        packed = get_scratch_buffer("packed", *panels.shape)
        packed[...] = panels
        return _multiply_matrices(_make_kernel_transform(self.size), packed, out)

    def forward(
        self,
        x: np.ndarray,
        y: np.ndarray,
        skip: np.ndarray | None = None,
        slopes: np.ndarray | None = None,
        thread_count: int = 1,
        first_row: int = 0,
    ) -> None:
        """Write the convolution of `x`, plus `skip`, through a leaky ReLU with `slopes`, to `y`.

        `y` may be a strip of the output, whose row 0 is centered on `first_row` of `x`.
        """
        self._convolve(x, y, self.bias, skip, slopes, thread_count, first_row, None)

    def backward(
        self,
        x: np.ndarray,
        dy: np.ndarray,
        dx: np.ndarray,
        skip: np.ndarray | None,
        has_relu_input: bool,
        thread_count: int,
        buffer_pool: BufferPool,
    ) -> list[np.ndarray]:
        """Write the gradient of `x` plus `skip` to `dx`, back through the ReLU that made `x`.

        Return the gradients of the kernel and the bias, or no gradient if they are frozen.
        """
        zeros = np.zeros(x.shape[3], np.float32)
        slopes = zeros if has_relu_input else None
        partial_sums = self._convolve(dy, dx, zeros, skip, slopes, thread_count, 0, x)
        if not self.trainable:
            return []
        dkernel = buffer_pool(self.size, self.size, self.input_channels, self.output_channels)
        total = functools.reduce(np.add, partial_sums)
        dkernel[...] = total[..., : self.input_channels, : self.output_channels]
        dbias = np.zeros_like(self.bias)
        call_kernel("sum_pixels", dy, dy.size // len(dbias), len(dbias), dbias)
        return [dkernel, dbias[: self.output_channels]]

    def _convolve(
        self,
        x: np.ndarray,
        y: np.ndarray,
        bias: np.ndarray,
        skip: np.ndarray | None,
        slopes: np.ndarray | None,
        thread_count: int,
        first_row: int,
        forward_input: np.ndarray | None,
    ) -> list[np.ndarray]:
        """Run the kernel. Given `forward_input`, return each thread's part of its gradient."""
        is_backward, tile_size = forward_input is not None, 9 - self.size
        batch_size, height, width, y_channels = y.shape
        x_channels = x.shape[3]
        channels = (y_channels, x_channels) if is_backward else (x_channels, y_channels)
        if (
            channels != self.kernel.shape[2:]
            or (len(x), x.shape[2]) != (batch_size, width)
            or any(image is not None and image.shape != y.shape for image in (skip, forward_input))
            or any(vector is not None and len(vector) != y_channels for vector in (bias, slopes))
        ):
            raise ValueError(f"Shape mismatch: {x.shape=}, {y.shape=}, {self.kernel.shape=}.")
        chunk_size = _NARROW_CHUNK if max(channels) <= _MAX_NARROW_CHANNELS else _WIDE_CHUNK
        # The 16 extra values keep the 64 frequencies from mapping to one cache set.
        stride = max(chunk_size * max(channels), 64 * LANES) + 16
        tile_count = batch_size * -(-height // tile_size) * -(-width // tile_size)
        part_count = max(min(thread_count, tile_count // _MIN_TILES_PER_THREAD), 1)
        matrix_size = x_channels * y_channels

        def run_part(index: int) -> np.ndarray:
            correlation = None
            if is_backward and self.trainable:
                correlation = get_scratch_buffer("correlation", 64, matrix_size)
            call_kernel(
                "convolve_tiles",
                *(x, x.shape[1], first_row, y, height, width, x_channels, y_channels, tile_size),
                *(tile_count * index // part_count, tile_count * (index + 1) // part_count),
                *(chunk_size, self.get_transformed_kernel(is_backward), bias, skip, slopes),
                *(forward_input, correlation, get_scratch_buffer("workspace", 130, stride), stride),
            )
            if correlation is None:
                return y
            taps = get_scratch_buffer("taps", self.size**2, matrix_size)
            _multiply_matrices(_make_gradient_transform(self.size), correlation, taps)
            taps = taps.reshape(self.kernel.shape)
            return taps if part_count == 1 else taps.copy()

        return _tile_pool(run_part, part_count)


class FrozenKernel(Kernel):
    """A convolution whose weights are constant: they have no gradient, and are transformed once."""

    trainable = False

    def __init__(self, kernel: np.ndarray, bias: np.ndarray) -> None:
        super().__init__(kernel, bias)
        self._transformed: dict[bool, np.ndarray] = {}
        self._lock = threading.Lock()

    def get_transformed_kernel(self, is_backward: bool) -> np.ndarray:
        with self._lock:
            if is_backward not in self._transformed:
                out = allocate_aligned(64, self.kernel[0, 0].size)
                self._transformed[is_backward] = self._transform_kernel(is_backward, out)
            return self._transformed[is_backward]


@functools.cache
def _make_kernel_transform(size: int) -> np.ndarray:
    """Return the [64, size * size] matrix that matches the points and gains of `transforms`."""
    powers = np.vstack([np.vander([0, 1, -1, 2, -2, 0.5, -0.5], size, True), np.eye(size)[-1]])
    axis = powers.T * [1, -2 / 9, -2 / 9, 1 / 90, 1 / 90, 32 / 45, 32 / 45, 1]
    return np.kron(axis, axis).T.astype(np.float32, order="C")


@functools.cache
def _make_gradient_transform(size: int) -> np.ndarray:
    """Return the matrix from a Winograd-domain correlation to the gradient of a kernel."""
    return _make_kernel_transform(size).T[::-1].copy()


def _multiply_matrices(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> np.ndarray:
    call_kernel("multiply_matrices", a, a.shape[1], 1, b, 0, out, *a.shape, out.shape[1], 0)
    return out
