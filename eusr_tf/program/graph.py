"""The operations of a program. Images are [height, width, channels] float32 arrays."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

INPUT_CHANNELS = 3

# The name of a weight in the generator file, or a literal: a number or nested lists of numbers.
type Parameter = str | float | list[Any]


@dataclasses.dataclass(frozen=True)
class Operation:
    """Computes one value from earlier values."""

    inputs: tuple[int, ...]  # Value 0 is the LR image, and value i + 1 the output of operation i.
    channels: int  # Of the output.


@dataclasses.dataclass(frozen=True)
class Conv(Operation):
    """A convolution with stride 1 and zero padding that keeps the size."""

    size: int  # 3 or 5.
    kernel: Parameter  # [size, size, input channels, channels].
    bias: Parameter  # One value, or one per channel.


@dataclasses.dataclass(frozen=True)
class LeakyRelu(Operation):
    """A ReLU if `slope` is 0, and a PReLU if it is a weight."""

    slope: Parameter  # One value, or one per channel.


@dataclasses.dataclass(frozen=True)
class Affine(Operation):
    """`input * gain + offset`. Each is a literal with one value, or one per channel."""

    gain: Parameter
    offset: Parameter


@dataclasses.dataclass(frozen=True)
class Add(Operation):
    """The sum of two inputs of one shape."""


@dataclasses.dataclass(frozen=True)
class Concat(Operation):
    """The channels of all inputs, in order. An input may be repeated."""


@dataclasses.dataclass(frozen=True)
class Pad(Operation):
    """Adds `rows` above and below, and `columns` on the left and on the right."""

    rows: int
    columns: int
    mode: str  # "symmetric" or "edge", as in `np.pad`.


@dataclasses.dataclass(frozen=True)
class Crop(Operation):
    """Removes `rows` above and below, and `columns` on the left and on the right."""

    rows: int
    columns: int


@dataclasses.dataclass(frozen=True)
class DepthToSpace(Operation):
    """`tf.nn.depth_to_space`: input channels are ordered by row, column and output channel."""

    factor: int


_TYPES = {operation_type.__name__: operation_type for operation_type in Operation.__subclasses__()}


class Geometry(NamedTuple):
    """A value's size is `scale` times the LR size, plus the extra rows and columns."""

    scale: int = 1
    extra_rows: int = 0
    extra_columns: int = 0


@dataclasses.dataclass(frozen=True)
class Program:
    """Maps an LR image of 0 to 255 to the SR image, which is the last operation's output."""

    operations: tuple[Operation, ...]
    weight_shapes: dict[str, tuple[int, ...]]  # Of every weight of the generator, used or not.

    @property
    def scale(self) -> int:
        return compute_geometries(self.operations)[-1].scale

    @property
    def receptive_radius(self) -> int:
        """The radius of the receptive field, in LR pixels."""
        radii, geometries = [0.0], compute_geometries(self.operations)
        for operation, geometry in zip(self.operations, geometries[1:], strict=True):
            own_radius = operation.size // 2 if isinstance(operation, Conv) else 0
            radii.append(max(radii[i] for i in operation.inputs) + own_radius / geometry.scale)
        return math.ceil(radii[-1])

    @property
    def flops(self) -> int:
        """The convolutions' FLOPs per LR pixel by the direct method, without any padding."""
        channels = [INPUT_CHANNELS, *(operation.channels for operation in self.operations)]
        geometries = compute_geometries(self.operations)[1:]
        return sum(
            2 * (operation.size * scale) ** 2 * channels[operation.inputs[0]] * operation.channels
            for operation, (scale, _, _) in zip(self.operations, geometries, strict=True)
            if isinstance(operation, Conv)
        )

    def to_json(self) -> str:
        """Return the program as JSON, with one operation per line."""
        lines = [json.dumps({"type": type(op).__name__, **vars(op)}) for op in self.operations]
        shapes = json.dumps(self.weight_shapes)
        return f'{{"weight_shapes": {shapes},\n"operations": [\n{",\n".join(lines)}\n]}}\n'

    @classmethod
    def from_json(cls, text: str) -> Program:
        """Return the program that `to_json` wrote as `text`."""
        content = json.loads(text)
        operations = tuple(
            _TYPES[fields.pop("type")](tuple(fields.pop("inputs")), **fields)
            for fields in content["operations"]
        )
        shapes = {name: tuple(shape) for name, shape in content["weight_shapes"].items()}
        return cls(operations, shapes)


def get_array(parameter: Parameter, weights: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the float32 value of `parameter`, looking a name up in `weights`."""
    return np.asarray(weights[parameter] if isinstance(parameter, str) else parameter, np.float32)


def get_channel_vector(
    parameter: Parameter, weights: Mapping[str, np.ndarray], channels: int
) -> np.ndarray:
    """Return a bias, slope, gain or offset `parameter` with the shape [channels]."""
    return np.broadcast_to(get_array(parameter, weights).ravel(), channels)


def compute_geometries(operations: Sequence[Operation]) -> list[Geometry]:
    """Return the geometry of each value, starting with the LR image's."""
    geometries = [Geometry()]
    for operation in operations:
        scale, extra_rows, extra_columns = geometry = geometries[operation.inputs[0]]
        match operation:
            case Pad(rows=rows, columns=columns):
                geometry = Geometry(scale, extra_rows + 2 * rows, extra_columns + 2 * columns)
            case Crop(rows=rows, columns=columns):
                geometry = Geometry(scale, extra_rows - 2 * rows, extra_columns - 2 * columns)
            case DepthToSpace(factor=factor):
                geometry = Geometry(scale * factor, extra_rows * factor, extra_columns * factor)
        geometries.append(geometry)
    return geometries


def remove_unused[T: Operation](operations: Sequence[T], output: int) -> tuple[T, ...]:
    """Return the `operations` that the value `output` depends on, with values renumbered."""
    used = {0, output}
    for value in range(output, 0, -1):
        if value in used:
            used.update(operations[value - 1].inputs)
    new_values = {value: index for index, value in enumerate(sorted(used))}
    return tuple(
        dataclasses.replace(operation, inputs=tuple(new_values[i] for i in operation.inputs))
        for value, operation in enumerate(operations, 1)
        if value in used
    )
