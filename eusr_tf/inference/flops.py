"""Counts the FLOPs of the convolutions and matrix products in a TensorFlow graph."""

import math

import tensorflow as tf

# These contain multiplications that are not counted.
_UNSUPPORTED_TYPES = ("Call", "While", "If", "Case", "PyFunc", "Conv", "MatMul")


def count_flops(graph: tf.Graph) -> int | None:
    """Return twice the multiplications in `graph`, or None if some cannot be counted."""
    counts = [_count_multiplications(op) for op in graph.get_operations()]
    return None if None in counts else 2 * sum(filter(None, counts))


def _count_multiplications(op: tf.Operation) -> int | None:
    match op.type:
        case "Conv2D" | "DepthwiseConv2dNative":
            factors = [*op.outputs[0].shape[:3], *op.inputs[1].shape]
        case "Conv2DBackpropInput":
            factors = [*op.inputs[2].shape[:3], *op.inputs[1].shape]
        case "MatMul" | "BatchMatMul" | "BatchMatMulV2" | "BatchMatMulV3":
            is_transposed = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
            factors = [*op.outputs[0].shape, op.inputs[0].shape[-2 if is_transposed else -1]]
        case "Einsum" if len(op.inputs) == 2:
            factors = [*op.outputs[0].shape, *_get_contracted_lengths(op)]
        case _:
            return None if any(name in op.type for name in _UNSUPPORTED_TYPES) else 0
    return None if None in factors else math.prod(factors)


def _get_contracted_lengths(op: tf.Operation) -> list[int | None]:
    """Return the lengths of the axes that the Einsum `op` sums its products over."""
    operands, _, output = op.get_attr("equation").decode().partition("->")
    first, second = operands.split(",")
    leading, _, trailing = first.partition("...")
    shape = list(op.inputs[0].shape)
    lengths = dict(zip(leading, shape, strict=False))
    lengths.update(zip(trailing[::-1], shape[::-1], strict=False))
    return [length for label, length in lengths.items() if label in second and label not in output]
