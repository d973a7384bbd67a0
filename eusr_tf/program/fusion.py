"""Binds a program's weights, and merges each convolution with the operations that follow it."""

import collections
import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from eusr_tf.program import graph
from eusr_tf.program.graph import Operation, Program
from eusr_tf.winograd.convolution import FrozenKernel, pad_channels


@dataclasses.dataclass(frozen=True)
class FusedConv(Operation):
    """A convolution of the first input, plus any second input, through any leaky ReLU."""

    weights: np.ndarray
    bias: np.ndarray
    slopes: np.ndarray | None = None  # Padded to a multiple of the vector width.

    @functools.cached_property
    def kernel(self) -> FrozenKernel:
        return FrozenKernel(self.weights, self.bias)


def fuse_operations(program: Program, weights: Mapping[str, np.ndarray]) -> tuple[Operation, ...]:
    """Return the operations of `program`, with a FusedConv for each Conv and no weight names."""
    use_counts = collections.Counter(i for op in program.operations for i in op.inputs)
    operations: list[Operation] = []

    def get_vector(parameter: graph.Parameter, channels: int) -> np.ndarray:
        return graph.get_channel_vector(parameter, weights, channels).copy()

    def fuse_with_input(operation: Operation) -> Operation | None:
        for position, value in enumerate(operation.inputs):
            conv = operations[value - 1] if value and use_counts[value] == 1 else None
            if not isinstance(conv, FusedConv) or conv.slopes is not None:
                continue
            has_skip, channels = len(conv.inputs) > 1, conv.channels
            match operation:
                case graph.LeakyRelu(slope=slope):
                    slopes = pad_channels(get_vector(slope, channels))
                    return dataclasses.replace(conv, slopes=slopes)
                case graph.Add(inputs=inputs) if not has_skip:
                    return dataclasses.replace(conv, inputs=(*conv.inputs, inputs[1 - position]))
                case graph.Affine() if not has_skip:
                    gain = get_vector(operation.gain, channels)
                    bias = conv.bias * gain + get_vector(operation.offset, channels)
                    return dataclasses.replace(conv, weights=conv.weights * gain, bias=bias)
        return None

    for operation in program.operations:
        inputs, channels = operation.inputs, operation.channels
        if isinstance(operation, graph.Conv):
            kernel = graph.get_array(operation.kernel, weights)
            operation = FusedConv(inputs, channels, kernel, get_vector(operation.bias, channels))
        elif isinstance(operation, graph.LeakyRelu):
            slopes = get_vector(operation.slope, channels)
            operation = graph.LeakyRelu(inputs, channels, slopes.tolist())
        operations.append(fuse_with_input(operation) or operation)
    return graph.remove_unused(operations, len(operations))
