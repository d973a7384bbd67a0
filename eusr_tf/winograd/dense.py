"""A faster gradient for a large Dense layer, such as the paper's discriminator has.

TensorFlow's own gradient transposes the whole kernel, which for a small batch on a CPU takes ten
times as long as the product.
"""

from collections.abc import Callable

import keras
import tensorflow as tf

_MIN_WEIGHT_COUNT = 2**22


def is_large_dense(layer: keras.Layer) -> bool:
    """Return whether `call_dense` computes `layer`, and its kernel is large enough to benefit."""
    return (
        type(layer) is keras.layers.Dense
        and layer.built
        and layer.dtype_policy.name == "float32"
        and not layer.lora_enabled
        and layer.kernel.shape.num_elements() >= _MIN_WEIGHT_COUNT
    )


def call_dense(layer: keras.layers.Dense, x: tf.Tensor) -> tf.Tensor:
    """Return the output of `layer` for the matrix `x`."""
    y = _multiply_matrices(x, tf.convert_to_tensor(layer.kernel.value))
    return layer.activation(y + layer.bias if layer.use_bias else y)


@tf.custom_gradient
def _multiply_matrices(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    def compute_gradients(dy: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        dx = tf.transpose(tf.matmul(kernel, dy, transpose_b=True))
        return dx, tf.matmul(x, dy, transpose_a=True)

    return tf.matmul(x, kernel), compute_gradients
