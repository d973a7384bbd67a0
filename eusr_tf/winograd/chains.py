"""The forward and backward passes of a chain of convolutions, on NumPy arrays.

In training, each thread takes whole images where the batch allows, so that the threads need not
synchronize after every layer. The partition is fixed, so the sums are deterministic.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from eusr_tf.parallel import CORES
from eusr_tf.winograd.buffers import BufferPool
from eusr_tf.winograd.convolution import Kernel, copy_channels, round_up_channels
from eusr_tf.winograd.thread_pool import ForkJoinPool

_image_pool = ForkJoinPool()
_active_inferences: list[None] = []  # One entry for each thread that is in `infer`.


class ChainLayer(NamedTuple):
    kernel: Kernel
    relu: bool
    skip: int | None  # The index of the earlier value that is added. 0 is the chain's input.


class Tape(NamedTuple):
    layers: Sequence[ChainLayer]
    values: list[list[np.ndarray]]  # For each group of images, the input and each layer's output.


def infer(x: np.ndarray, layers: Sequence[ChainLayer], buffer_pool: BufferPool) -> np.ndarray:
    """Return the output of `layers` for `x`. Concurrent calls divide the cores among them."""
    last_use = {layer.skip: index for index, layer in enumerate(layers)}
    values = {0: _pad_channels(x, buffer_pool)}
    _active_inferences.append(None)
    try:
        for index, layer in enumerate(layers):
            thread_count = max(CORES // len(_active_inferences), 1)
            skip = None if layer.skip is None else values[layer.skip]
            y = _apply_layer(layer, values[index], skip, buffer_pool, thread_count)
            values = {i: value for i, value in values.items() if last_use.get(i, 0) > index}
            values[index + 1] = y
    finally:
        _active_inferences.pop()
    return _join_groups([y], layers[-1].kernel.output_channels, buffer_pool)


def forward(
    x: np.ndarray, layers: Sequence[ChainLayer], buffer_pool: BufferPool
) -> tuple[np.ndarray, Tape]:
    """Return the output of `layers` for `x`, and the tape for `backward`."""
    groups = np.split(x, math.gcd(len(x), CORES))
    thread_count = CORES // len(groups)

    def run_group(group_index: int) -> list[np.ndarray]:
        values = [_pad_channels(groups[group_index], buffer_pool)]
        for layer in layers:
            skip = None if layer.skip is None else values[layer.skip]
            values.append(_apply_layer(layer, values[-1], skip, buffer_pool, thread_count))
        return values

    tape = Tape(layers, _image_pool(run_group, len(groups)))
    outputs = [values[-1] for values in tape.values]
    return _join_groups(outputs, layers[-1].kernel.output_channels, buffer_pool), tape


def backward(tape: Tape, dy: np.ndarray, buffer_pool: BufferPool) -> list[np.ndarray]:
    """Return the gradients of the input and, unless they are frozen, of each kernel and bias."""
    layers, groups = tape.layers, np.split(dy, len(tape.values))
    thread_count = CORES // len(groups)

    def run_group(group_index: int) -> list[np.ndarray]:
        values, dy = tape.values[group_index], _pad_channels(groups[group_index], buffer_pool)
        if layers[-1].relu:
            dy = np.multiply(dy, values[-1] > 0, out=buffer_pool(*dy.shape))
        skip_gradients: dict[int, np.ndarray] = {}  # By the index of the value.
        weight_gradients: list[np.ndarray] = []
        for index, (kernel, _, skip) in reversed(list(enumerate(layers))):
            if skip is not None:
                skip_gradients[skip] = dy + skip_gradients[skip] if skip in skip_gradients else dy
            x, has_relu_input = values[index], index > 0 and layers[index - 1].relu
            dx, skip_gradient = buffer_pool(*x.shape), skip_gradients.pop(index, None)
            weight_gradients[:0] = kernel.backward(
                x, dy, dx, skip_gradient, has_relu_input, thread_count, buffer_pool
            )
            dy = dx
        return [dy, *weight_gradients]

    input_gradients, *partial_sums = zip(*_image_pool(run_group, len(groups)), strict=True)
    totals = (functools.reduce(operator.iadd, terms) for terms in partial_sums)
    return [_join_groups(input_gradients, layers[0].kernel.input_channels, buffer_pool), *totals]


def _apply_layer(
    layer: ChainLayer,
    x: np.ndarray,
    skip: np.ndarray | None,
    buffer_pool: BufferPool,
    thread_count: int,
) -> np.ndarray:
    y = buffer_pool(*x.shape[:3], round_up_channels(layer.kernel.output_channels))
    slopes = np.zeros(y.shape[3], np.float32) if layer.relu else None
    layer.kernel.forward(x, y, skip, slopes, thread_count)
    return y


def _pad_channels(x: np.ndarray, buffer_pool: BufferPool) -> np.ndarray:
    """Return `x` with zero channels appended, up to a multiple of the vector width."""
    channels = round_up_channels(x.shape[3])
    if channels == x.shape[3]:
        return x
    padded = buffer_pool(*x.shape[:3], channels)
    copy_channels(x, padded)
    return padded


def _join_groups(
    groups: Sequence[np.ndarray], channels: int, buffer_pool: BufferPool
) -> np.ndarray:
    """Return `groups` as one batch, with their first `channels` channels."""
    if len(groups) == 1 and groups[0].shape[3] == channels:
        return groups[0]
    batch = buffer_pool(sum(map(len, groups)), *groups[0].shape[1:3], channels)
    for group, part in zip(groups, np.split(batch, len(groups)), strict=True):
        copy_channels(group, part)
    return batch
