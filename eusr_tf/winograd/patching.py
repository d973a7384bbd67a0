"""`accelerate`: while a model is called, its supported layers are patched to use the fast path."""

import functools
import threading
from typing import Any

import keras
import tensorflow as tf

from eusr_tf.keras_internals import list_sublayers
from eusr_tf.winograd.availability import is_fast_path_available
from eusr_tf.winograd.dense import call_dense, is_large_dense
from eusr_tf.winograd.tracing import Call, ConvNode, find_chain, is_supported_conv, replace_calls

_MIN_PIXELS_PER_WEIGHT = 1 / 16  # With fewer, transforming a kernel and its gradient costs more.
_patch_lock = threading.RLock()


def accelerate(model: keras.Model, *, inference: bool = False) -> Call:
    """Return a faster function that computes the built `model`, from the same variables.

    It patches float32 `Conv2D` layers of 3x3 and 5x5 with stride 1, and runs a layer that contains
    only such convolutions, sums and ReLUs as one chain. It also speeds up the gradient of a large
    `Dense` layer. TensorFlow runs the other layers. With a GPU, it returns `model` itself.

    The weights of a layer that is not trainable are read once. With `inference`, all weights are
    read once, and there is no gradient.
    """
    has_supported_conv = any(map(is_supported_conv, list_sublayers(model)))
    if tf.config.list_logical_devices("GPU") or not has_supported_conv:
        return model
    return _AcceleratedModel(model, inference) if is_fast_path_available() else model


class _AcceleratedModel:
    def __init__(self, model: keras.Model, inference: bool) -> None:
        from eusr_tf.winograd.ops import ChainRunner  # It imports LLVM, which may be unusable.

        self.model, self.runner = model, ChainRunner(inference)
        self.sublayers = {layer: list_sublayers(layer) for layer in list_sublayers(model)}
        # The layers whose weights all belong to supported convolutions.
        self.candidates = [
            layer
            for layer, sublayers in self.sublayers.items()
            if 0
            < len(layer.weights)
            == sum(len(c.weights) for c in sublayers if is_supported_conv(c))
        ]
        self.candidates += filter(is_large_dense, self.sublayers)

    def __call__(self, *args: Any, **kwargs: Any) -> tf.Tensor:
        if tf.distribute.has_strategy() and len(tf.config.list_logical_devices("CPU")) > 1:
            return self.model(*args, **kwargs)  # Its replicas would interleave within the call.
        graph = tf.compat.v1.get_default_graph()
        calls = {
            layer: functools.partial(self._call_layer, layer, graph) for layer in self.candidates
        }
        with _patch_lock, replace_calls(calls):
            return self.model(*args, **kwargs)

    def _call_layer(
        self, layer: keras.Layer, graph: tf.Graph, *args: Any, **kwargs: Any
    ) -> tf.Tensor:
        call_original = functools.partial(type(layer).call, layer, **kwargs)
        x: Any = args[0] if len(args) == 1 else None
        is_dense = is_large_dense(layer)
        is_supported = isinstance(x, tf.Tensor) and x.dtype == tf.float32
        is_supported = is_supported and x.shape.rank == (2 if is_dense else 4)
        # Another graph belongs to a loop or a compiled function inside the model.
        if not is_supported or tf.compat.v1.get_default_graph() is not graph:
            return call_original(*args)
        if is_dense:
            return call_dense(layer, x)
        if is_supported_conv(layer):
            relu = layer.activation is keras.activations.relu
            nodes = [ConvNode(layer, relu, None)]
            if self._is_profitable(x, nodes):
                return self.runner(x, nodes) if relu else layer.activation(self.runner(x, nodes))
        elif not tf.executing_eagerly():  # Eagerly, a layer's own code runs, for debugging.
            chain = find_chain(call_original, x.shape, self.sublayers[layer])
            if chain and self._is_profitable(x, chain):
                return self.runner(x, chain)
        return call_original(x)

    def _is_profitable(self, x: tf.Tensor, nodes: list[ConvNode]) -> bool:
        pixel_count = x.shape[:3].num_elements()
        if self.runner.is_frozen(nodes) or pixel_count is None:
            return True
        max_weight_count = max(node.conv.kernel.shape[2] * node.conv.filters for node in nodes)
        return pixel_count >= max_weight_count * _MIN_PIXELS_PER_WEIGHT
