"""A chain of convolutions as one operation of a TensorFlow graph.

TensorFlow copies every tensor that it passes to Python, so intermediate values never reach it.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from eusr_tf.winograd import chains
from eusr_tf.winograd.buffers import BufferPool
from eusr_tf.winograd.convolution import FrozenKernel, Kernel
from eusr_tf.winograd.tracing import ConvNode

# Inference frees each output a layer or two later, so all its chains share their memory.
_inference_buffers = BufferPool(shape_count=6)
_call_numpy = functools.partial(tf.numpy_function, stateful=False)


class ChainRunner:
    """Runs one model's chains, and caches the transforms of its frozen kernels."""

    def __init__(self, inference: bool) -> None:
        self.inference = inference
        self._frozen_kernels: dict[keras.Layer, Kernel] = {}
        self._buffer_pool = BufferPool(shape_count=64)

    def is_frozen(self, nodes: list[ConvNode]) -> bool:
        return self.inference or not any(node.conv.trainable for node in nodes)

    def __call__(self, x: tf.Tensor, nodes: list[ConvNode]) -> tf.Tensor:
        convs, is_frozen = [node.conv for node in nodes], self.is_frozen(nodes)
        frozen_kernels = list(map(self._get_frozen_kernel, convs)) if is_frozen else None

        def make_layers(*weights: np.ndarray) -> list[chains.ChainLayer]:
            kernels = frozen_kernels or map(Kernel, weights[::2], weights[1::2], strict=True)
            return [
                chains.ChainLayer(kernel, node.relu, node.skip)
                for kernel, node in zip(kernels, nodes, strict=True)
            ]

        if self.inference:
            layers = make_layers()
            y = _call_numpy(lambda x: chains.infer(x, layers, _inference_buffers), [x], tf.float32)
        else:
            weights = [] if is_frozen else [w for conv in convs for w in _read_weights(conv)]
            y = self._call_with_gradient(make_layers, x, *weights)
        return tf.ensure_shape(y, [*x.shape[:3], convs[-1].filters])

    def _get_frozen_kernel(self, conv: keras.layers.Conv2D) -> Kernel:
        if conv not in self._frozen_kernels:
            with tf.init_scope():
                self._frozen_kernels[conv] = FrozenKernel(*(w.numpy() for w in _read_weights(conv)))
        return self._frozen_kernels[conv]

    def _call_with_gradient(
        self, make_layers: Callable[..., list[chains.ChainLayer]], *inputs: tf.Tensor
    ) -> tf.Tensor:
        # The last run's tape, once for each gradient in the graph, so that the last one frees it.
        # A discriminator has two. Eager code may request any number, and frees it with its own.
        tapes: list[chains.Tape] = []
        gradient_count, is_eager = 0, tf.executing_eagerly()

        def forward(x: np.ndarray, *weights: np.ndarray) -> tuple[np.ndarray, np.bool_]:
            y, tape = chains.forward(x, make_layers(*weights), self._buffer_pool)
            tapes[:] = [tape] * max(gradient_count, 1)
            return y, np.True_

        def backward(is_recorded: np.bool_, dy: np.ndarray) -> list[np.ndarray]:
            return chains.backward(tapes[0] if is_eager else tapes.pop(), dy, self._buffer_pool)

        @tf.custom_gradient
        def apply_chain(*inputs: tf.Tensor) -> tuple[tf.Tensor, Any]:
            y, is_recorded = _call_numpy(forward, inputs, [tf.float32, tf.bool])

            def compute_gradients(dy: tf.Tensor) -> list[tf.Tensor]:
                nonlocal gradient_count
                gradient_count += 1
                dtypes = [tf.float32] * len(inputs)
                gradients = tf.nest.flatten(_call_numpy(backward, [is_recorded, dy], dtypes))
                for gradient, source in zip(gradients, inputs, strict=True):
                    gradient.set_shape(source.shape)
                return gradients

            return y, compute_gradients

        return apply_chain(*inputs)


def _read_weights(conv: keras.layers.Conv2D) -> list[tf.Tensor]:
    bias = conv.bias.value if conv.use_bias else tf.zeros(conv.filters)
    return [tf.convert_to_tensor(conv.kernel.value), tf.convert_to_tensor(bias)]
