"""A Keras generator as a TensorFlow graph, for a GPU or a network that has no program."""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from eusr_tf.errors import EusrError
from eusr_tf.inference.backends.base import MAX_OUTPUT_PIXELS, TILE_BYTES, Backend
from eusr_tf.inference.flops import count_flops
from eusr_tf.models.base import Generator, get_scale_argument
from eusr_tf.startup import disable_tf32, has_gpu, is_out_of_memory
from eusr_tf.winograd import accelerate

_DEFAULT_FILTERS = 64  # Assumed at the output's size, for a network that is not a `Generator`.
_GPU_TILE_BYTES = 512 * 2**20  # Of a tile's largest feature map.
_FLOPS_INPUT_SIZE = 24
_IMPORT_PID = os.getpid()


class KerasBackend(Backend):
    """Runs `generator` with a copy of `weights`, which by default are its current weights."""

    def __init__(
        self,
        generator: keras.Model,
        scale: int,
        source: str,
        *,
        fast_path: bool = True,
        weights: Sequence[np.ndarray] | None = None,
    ) -> None:
        _check_not_forked()
        self.generator, self.scale, self.source = generator, scale, source
        self.parameters = generator.count_params()
        values_per_pixel = _DEFAULT_FILTERS * scale**2
        if isinstance(generator, Generator):
            self.receptive_radius = generator.get_receptive_radius(scale)
            self.grid = generator.tile_alignment
            values_per_pixel = generator.get_max_values_per_pixel(scale)
        self.is_parallel = self.needs_uniform_tiles = is_gpu = has_gpu()
        # On a CPU, TensorFlow keeps copies of the fast path's inputs and outputs.
        max_pixels = (_GPU_TILE_BYTES if is_gpu else TILE_BYTES // 2) // (4 * values_per_pixel)
        self.tile_size = math.isqrt(min(max_pixels, MAX_OUTPUT_PIXELS // scale**2))
        values = generator.get_weights() if weights is None else weights
        self._state = [
            (variable, tf.constant(np.array(value, variable.dtype)))
            for variable, value in zip(generator.weights, values, strict=True)
        ]
        self._model = accelerate(generator, inference=True) if fast_path else generator
        self._trace_lock = threading.Lock()
        self._gpu_lock = threading.Lock() if is_gpu else None
        self._idle_functions = [self._trace_model(self._model)]

    def _trace_model(
        self, model: Callable[..., tf.Tensor], size: int | None = None
    ) -> tf.types.experimental.ConcreteFunction:
        """Return the graph of `model` for inputs of `size` x `size`, by default of any size."""

        @tf.function(input_signature=[tf.TensorSpec([1, size, size, 3])], autograph=False)
        def call_model(lr: tf.Tensor) -> tf.Tensor:
            with keras.StatelessScope(self._state):
                sr = model(lr, **get_scale_argument(self.generator, self.scale))
            return tf.cast(sr, tf.float32)

        with self._trace_lock:
            return call_model.get_concrete_function()

    @contextlib.contextmanager
    def _acquire_function(self) -> Iterator[Callable[[tf.Tensor], tf.Tensor]]:
        """Yield a graph for this thread alone: oneDNN can crash when two threads run one graph."""
        if self._gpu_lock:
            with self._gpu_lock, disable_tf32():
                yield self._idle_functions[0]
            return
        try:
            function = self._idle_functions.pop()
        except IndexError:
            function = self._trace_model(self._model)
        try:
            yield function
        finally:
            self._idle_functions.append(function)

    def run(self, lr: np.ndarray) -> np.ndarray:
        _check_not_forked()
        try:
            with self._acquire_function() as function:
                return np.asarray(function(tf.constant(lr[None])))[0]
        except tf.errors.OpError as error:
            if not is_out_of_memory(error):
                raise
            raise EusrError(
                f"The device ran out of memory on an input of {lr.shape[1]}x{lr.shape[0]} pixels. "
                "Stop other programs that use it, or set CUDA_VISIBLE_DEVICES=-1 to use the CPU. "
                "When upscaling, a smaller `tile` also needs less memory."
            ) from error

    @functools.cached_property
    def flops(self) -> int | None:  # type: ignore[override]
        """Of the convolutions and matrix products, per pixel of a 24x24 input."""
        without_padding = functools.partial(self.generator, training=True)  # It is never run.
        total = count_flops(self._trace_model(without_padding, _FLOPS_INPUT_SIZE).graph)
        return None if total is None else round(total / _FLOPS_INPUT_SIZE**2)


def _check_not_forked() -> None:
    """Raise in a forked child, which lacks TensorFlow's threads and would wait for them forever."""
    if os.getpid() != _IMPORT_PID:
        raise EusrError(
            "TensorFlow cannot run in a process that was forked after it started. Make the pool "
            'with multiprocessing.get_context("spawn") and call load() in each worker, or use '
            "threads."
        )
