"""Converts a Keras generator to a `Program`, from the TensorFlow operations that it runs.

Classes and layer names are ignored, so an edited network is converted as it is written, or not
at all. The input size stays unknown during the trace, so the program is valid at every size.
"""

import dataclasses
import inspect
from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf

from eusr_tf.models.base import get_scale_argument
from eusr_tf.program import graph
from eusr_tf.program.graph import Geometry, Operation, Parameter, Program

_PROBE_LENGTHS = (1, 2, 3, 8, 61, 1000)  # The axis lengths at which gather indices are evaluated.
_ALL = slice(None)


class _UnsupportedError(Exception):
    """A TensorFlow operation has no equivalent in a program."""


def trace_program(
    generator: keras.Model, scale: int, variables: Mapping[str, keras.Variable]
) -> Program | None:
    """Return the program of `generator`'s branch for `scale`, or None if it is not supported.

    `variables` gives each of the generator's weights the name that the program refers to it by.
    """

    @tf.function(input_signature=[tf.TensorSpec([1, None, None, 3])], autograph=False)
    def call_generator(lr: tf.Tensor) -> tf.Tensor:
        return generator(lr, **get_scale_argument(generator, scale))

    tf_graph = call_generator.get_concrete_function().graph
    tf_operations = tf_graph.get_operations()
    if any(op.op_def.is_stateful and op.type != "ReadVariableOp" for op in tf_operations):
        return None
    handle_names = {id(variable.value.handle): name for name, variable in variables.items()}
    converter = _Converter(
        tf_graph.inputs[0],
        {inner.name: handle_names.get(id(outer)) for outer, inner in tf_graph.captures},
    )
    for op in tf_operations:
        converter.convert_operation(op)
    if not (output := converter.values.get(tf_graph.outputs[0].name)):
        return None
    operations = graph.remove_unused(converter.operations, output)
    geometries = graph.compute_geometries(operations)
    if (
        geometries[-1] != Geometry(scale)
        or min(map(min, geometries)) < 0
        or any(len({geometries[i] for i in operation.inputs}) > 1 for operation in operations)
    ):
        return None
    return Program(operations, {name: tuple(value.shape) for name, value in variables.items()})


class _Converter:
    """Gives a value index to each tensor that a program can compute.

    Other tensors get none, which matters only if the output depends on them outside a pattern.
    """

    def __init__(self, lr: tf.Tensor, weight_names: dict[str, str | None]) -> None:
        self.operations: list[Operation] = []
        self.values = {lr.name: 0}  # By tensor name.
        self._weight_names = weight_names  # By the tensor name of the variable's handle.

    def convert_operation(self, op: tf.Operation) -> None:
        """Append the equivalent of `op`, if there is one."""
        if len(op.outputs) != 1 or not _is_image(output := op.outputs[0]):
            return
        try:
            if op.type in ("Identity", "StopGradient", "Cast"):
                self.values[output.name] = self._get_value(op.inputs[0])
            else:
                self.values[output.name] = self._append(self._match(op, output.shape[3]))
        except _UnsupportedError:
            return

    def _append(self, operation: Operation) -> int:
        self.operations.append(operation)
        return len(self.operations)

    def _get_value(self, tensor: tf.Tensor) -> int:
        _require(tensor.name in self.values)
        return self.values[tensor.name]

    def _get_producer(self, tensor: tf.Tensor) -> Operation | None:
        value = self._get_value(tensor)
        return self.operations[value - 1] if value else None

    def _match(self, op: tf.Operation, channels: int) -> Operation:
        if "data_format" in op.node_def.attr:
            _require(op.get_attr("data_format") == b"NHWC")
        if op.type in ("AddV2", "BiasAdd", "Sub", "Mul", "RealDiv"):
            return self._match_arithmetic(op, channels)
        if op.type == "ConcatV2":
            return self._match_concat(op, channels)
        _require(len(op.inputs) > 0)
        inputs = (self._get_value(op.inputs[0]),)
        match op.type:
            case "Conv2D":
                return self._match_conv(op, channels)
            case "Relu":
                return graph.LeakyRelu(inputs, channels, 0.0)
            case "LeakyRelu":
                return graph.LeakyRelu(inputs, channels, op.get_attr("alpha"))
            case "DepthToSpace":
                return graph.DepthToSpace(inputs, channels, op.get_attr("block_size"))
            case "GatherV2":
                return self._make_pad(op.inputs[0], *_match_symmetric_padding(op), "symmetric")
            case "StridedSlice":
                batch, rows, columns, depth = _get_slices(op)
                _require(batch == depth == _ALL)
                return graph.Crop(inputs, channels, _get_border(rows), _get_border(columns))
        raise _UnsupportedError

    def _match_conv(self, op: tf.Operation, channels: int) -> Operation:
        image, kernel = op.inputs
        size = kernel.shape[0]
        _require(size in (3, 5) and kernel.shape[1:3] == (size, image.shape[3]))
        _require(op.get_attr("strides") == op.get_attr("dilations") == [1, 1, 1, 1])
        inputs = (self._get_value(image),)
        conv = graph.Conv(inputs, channels, size, self._get_parameter(kernel), 0.0)
        if op.get_attr("padding") == b"SAME":
            return conv
        _require(op.get_attr("padding") == b"VALID")
        return graph.Crop((self._append(conv),), channels, size // 2, size // 2)

    def _match_arithmetic(self, op: tf.Operation, channels: int) -> Operation:
        image, operand = op.inputs
        is_sum = op.type in ("AddV2", "BiasAdd")
        if image.name not in self.values and (is_sum or op.type == "Mul"):
            image, operand = operand, image
        inputs = (self._get_value(image),)
        _require(image.shape[3] == channels)
        if is_sum and operand.name in self.values:
            _require(operand.shape[3] == channels)
            return graph.Add((*inputs, self._get_value(operand)), channels)
        if is_sum and image.op.type == "Relu" and operand.op.type == "Mul":
            return self._match_prelu(image.op, operand.op, channels)
        _require(_is_channel_vector(operand))
        while operand.op.type in ("Reshape", "Squeeze"):
            operand = operand.op.inputs[0]
        parameter, producer = self._get_parameter(operand), self._get_producer(image)
        if is_sum and isinstance(producer, graph.Conv) and producer.bias == 0:
            return dataclasses.replace(producer, bias=parameter)
        _require(not isinstance(parameter, str))
        vector = np.ravel(parameter)
        if op.type in ("Mul", "RealDiv"):
            gain = vector if op.type == "Mul" else 1 / vector
            return graph.Affine(inputs, channels, gain.tolist(), 0.0)
        return graph.Affine(inputs, channels, 1.0, (vector if is_sum else -vector).tolist())

    def _match_prelu(
        self, positive: tf.Operation, negative: tf.Operation, channels: int
    ) -> Operation:
        """Match Keras's PReLU, `relu(x) + -alpha * relu(-x)`, given the two terms."""
        image, alpha = positive.inputs[0], _get_operand(negative.inputs[0], "Neg")
        _require(_get_operand(_get_operand(negative.inputs[1], "Relu"), "Neg") is image)
        _require(_is_channel_vector(alpha))
        return graph.LeakyRelu((self._get_value(image),), channels, self._get_parameter(alpha))

    def _match_concat(self, op: tf.Operation, channels: int) -> Operation:
        """Match a concatenation of channels, or of an image with copies of its two edges."""
        *parts, axis_tensor = op.inputs
        axis = _get_axis(axis_tensor)
        if axis == 3:
            return graph.Concat(tuple(map(self._get_value, parts)), channels)
        padding = len(parts) // 2
        image = parts[padding]
        _require(axis in (1, 2) and len(parts) % 2 == 1)
        for edges, edge_slice in (parts[:padding], slice(1)), (parts[-padding:], slice(-1, None)):
            expected_slices = [edge_slice if i == axis else _ALL for i in range(4)]
            for edge in edges:
                _require(_get_operand(edge, "StridedSlice") is image)
                _require(_get_slices(edge.op) == expected_slices)
        return self._make_pad(image, axis, padding, "edge")

    def _make_pad(self, image: tf.Tensor, axis: int, padding: int, mode: str) -> Operation:
        """Return the padding of `image` along `axis`, merged with that of its rows if possible."""
        inputs, channels = (self._get_value(image),), image.shape[3]
        if axis == 1:
            return graph.Pad(inputs, channels, padding, 0, mode)
        producer = self._get_producer(image)
        if isinstance(producer, graph.Pad) and (producer.columns, producer.mode) == (0, mode):
            return dataclasses.replace(producer, columns=padding)
        return graph.Pad(inputs, channels, 0, padding, mode)

    def _get_parameter(self, tensor: tf.Tensor) -> Parameter:
        """Return the name of the weight that `tensor` reads, or its constant value."""
        if tensor.op.type == "ReadVariableOp":
            parameter = self._weight_names.get(tensor.op.inputs[0].name)
        else:
            constant = tf.get_static_value(tensor)
            parameter = None if constant is None else np.asarray(constant).tolist()
        if parameter is None:
            raise _UnsupportedError
        return parameter


def _require(condition: bool) -> None:
    if not condition:
        raise _UnsupportedError


def _is_image(tensor: tf.Tensor) -> bool:
    return tensor.dtype == tf.float32 and tensor.shape.rank == 4 and tensor.shape[3] is not None


def _is_channel_vector(tensor: tf.Tensor) -> bool:
    return tensor.shape.is_fully_defined() and all(length == 1 for length in tensor.shape[:-1])


def _get_operand(tensor: tf.Tensor, op_type: str) -> tf.Tensor:
    """Return the first input of the operation that computes `tensor`, which must be `op_type`."""
    _require(tensor.op.type == op_type)
    return tensor.op.inputs[0]


def _get_axis(tensor: tf.Tensor) -> int:
    axis = tf.get_static_value(tensor)
    _require(axis is not None)
    return int(axis) % 4


def _get_slices(op: tf.Operation) -> list[slice]:
    """Return the four slices of the StridedSlice `op`, which must be constant and have step 1."""
    begins, ends, steps = bounds = [tf.get_static_value(tensor) for tensor in op.inputs[1:]]
    _require(all(bound is not None for bound in bounds) and all(steps == 1))
    _require(
        not any(op.get_attr(f"{name}_mask") for name in ("ellipsis", "new_axis", "shrink_axis"))
    )
    slices = [
        slice(
            None if op.get_attr("begin_mask") >> axis & 1 else int(begin) or None,
            None if op.get_attr("end_mask") >> axis & 1 else int(end),
        )
        for axis, (begin, end) in enumerate(zip(begins, ends, strict=True))
    ]
    return slices + [_ALL] * (4 - len(slices))


def _get_border(axis_slice: slice) -> int:
    """Return the number of pixels that `axis_slice` removes from each end."""
    border = axis_slice.start or 0
    _require(border >= 0 and axis_slice.stop == (-border or None))
    return border


def _match_symmetric_padding(op: tf.Operation) -> tuple[int, int]:
    """Return the axis and the width of the symmetric padding that the GatherV2 `op` computes."""
    image, indices, axis_tensor = op.inputs
    axis = _get_axis(axis_tensor)
    _require(axis in (1, 2) and indices.shape.rank == 1 and not op.get_attr("batch_dims"))
    paddings = set()
    for length in _PROBE_LENGTHS:
        shape = [1, 7, 7, image.shape[3]]
        shape[axis] = length
        actual = _evaluate_indices(indices, image, shape).numpy()
        paddings.add(padding := max((len(actual) - length) // 2, 0))
        _require(np.array_equal(actual, np.pad(np.arange(length), padding, "symmetric")))
    _require(len(paddings) == 1)
    return axis, padding


def _evaluate_indices(tensor: tf.Tensor, image: tf.Tensor, shape: list[int]) -> tf.Tensor:
    """Return the value of the integer `tensor` if `image` has `shape`, its only dependency."""
    op = tensor.op
    _require(tensor.dtype.is_integer)
    if op.type == "Shape" and op.inputs[0] is image:
        return tf.constant(shape, tensor.dtype)
    if op.type == "Const":
        return tf.constant(tf.get_static_value(tensor))
    input_names = [argument.name for argument in op.op_def.input_arg]
    _require(len(input_names) == len(op.inputs) > 0 and len(op.outputs) == 1)
    function = getattr(tf.raw_ops, op.type)
    attribute_names = inspect.signature(function).parameters.keys() & set(op.node_def.attr)
    inputs = [_evaluate_indices(operand, image, shape) for operand in op.inputs]
    return function(
        **dict(zip(input_names, inputs, strict=True)),
        **{name: op.get_attr(name) for name in attribute_names},
    )
