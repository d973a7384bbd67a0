"""Finds whether a Keras layer is a chain of convolutions, by tracing the operations that it runs.

Classes and names are ignored, so an edited residual block is never mistaken for the paper's.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import keras
import tensorflow as tf

Call = Callable[..., tf.Tensor]
# The layer and the input of each placeholder that replaces a convolution.
type ConvPlaceholders = dict[tf.Operation, tuple[keras.Layer, tf.Tensor]]


class ConvNode(NamedTuple):
    """`conv` of the previous output, plus an optional earlier value, then an optional ReLU."""

    conv: keras.layers.Conv2D
    relu: bool
    skip: int | None  # 0 is the chain's input, and 1 the first node's output.


def is_supported_conv(layer: keras.Layer) -> bool:
    """Return whether the kernels can compute `layer`, and it has enough channels to benefit."""
    return (
        type(layer) is keras.layers.Conv2D
        and layer.built
        and layer.kernel_size in ((3, 3), (5, 5))
        and (layer.strides, layer.dilation_rate, layer.groups) == ((1, 1), (1, 1), 1)
        and (layer.padding, layer.data_format) == ("same", "channels_last")
        and layer.dtype_policy.name == "float32"
        and not layer.lora_enabled
        and max(layer.kernel.shape[2:]) >= 16
    )


@contextlib.contextmanager
def replace_calls(calls: Mapping[keras.Layer, Call]) -> Iterator[None]:
    """Replace each layer's `call` method with its value in `calls`, until the block ends."""
    previous_calls = {layer: vars(layer).get("call") for layer in calls}
    for layer, call in calls.items():
        vars(layer)["call"] = call
    try:
        yield
    finally:
        for layer, previous_call in previous_calls.items():
            if previous_call:
                vars(layer)["call"] = previous_call
            else:
                vars(layer).pop("call", None)


def find_chain(
    call: Call, shape: tf.TensorShape, sublayers: list[keras.Layer]
) -> list[ConvNode] | None:
    """Return the chain that `call` computes for an input of `shape`, or None.

    It traces `call` in a separate graph, with placeholders for the convolutions in `sublayers`.
    """
    placeholders: ConvPlaceholders = {}

    def add_placeholder(conv: keras.layers.Conv2D, inputs: tf.Tensor) -> tf.Tensor:
        if inputs.op.type not in ("Placeholder", "AddV2", "Relu"):
            raise LookupError(f"A chain cannot contain {inputs.op.type}.")
        output = tf.compat.v1.placeholder(tf.float32, [*inputs.shape[:3], conv.filters])
        placeholders[output.op] = conv, inputs
        return conv.activation(output)

    calls = {
        layer: functools.partial(
            add_placeholder if is_supported_conv(layer) else type(layer).call, layer
        )
        for layer in sublayers
    }
    # The scope discards any loss that a layer adds, and any update of a variable.
    with tf.Graph().as_default() as graph, keras.StatelessScope(), replace_calls(calls):
        x = tf.compat.v1.placeholder(tf.float32, shape)
        try:
            return _match_chain(x, call(x), graph.get_operations(), placeholders)
        except Exception:  # A layer that cannot be traced here runs unpatched.
            return None


def _match_chain(
    x: tf.Tensor, y: tf.Tensor, operations: list[tf.Operation], placeholders: ConvPlaceholders
) -> list[ConvNode] | None:
    """Return the nodes from `x` to `y`, if each operation is a convolution, its sum or its ReLU."""
    nodes: list[ConvNode] = []
    values = [x]
    for op in operations[1:]:
        other_inputs = [tensor for tensor in op.inputs if tensor is not values[-1]]
        if op in placeholders and placeholders[op][1] is values[-1]:
            nodes.append(ConvNode(placeholders[op][0], False, None))
            values.append(op.outputs[0])
            continue
        if not nodes or nodes[-1].relu:
            return None
        if op.type == "Relu" and not other_inputs:
            nodes[-1] = nodes[-1]._replace(relu=True)
        elif op.type == "AddV2" and len(other_inputs) == 1 and nodes[-1].skip is None:
            indices = [i for i, value in enumerate(values) if value is other_inputs[0]]
            if not indices or other_inputs[0].shape[3] != values[-1].shape[3]:
                return None
            nodes[-1] = nodes[-1]._replace(skip=indices[0])
        else:
            return None
        values[-1] = op.outputs[0]
    return nodes if nodes and y is values[-1] else None
