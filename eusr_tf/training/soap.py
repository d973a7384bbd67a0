"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of a kernel's gradient covariance.

A kernel has three axes here: taps, inputs and outputs. Their bases are far smaller than one for
taps and inputs together. Every tensor is a stack of kernels of one shape.
"""

import contextlib
from typing import Any

import keras
import tensorflow as tf

from eusr_tf.keras_internals import is_in_xla_context
from eusr_tf.training.optimizers import KernelOptimizer, Slots, State

_REFRESH_INTERVAL = 19  # A prime, so that each scale of a round-robin gets new bases.


def is_refresh_step(step: Any) -> Any:
    """Return whether SOAP computes new bases in `step`, an int or a tensor that counts from 1."""
    return (step <= 3) | (step % _REFRESH_INTERVAL == 0)


class SOAP(KernelOptimizer):
    """SOAP for convolution kernels, and Adam for the other variables."""

    # XLA runs `eigh` as a loop of small kernels. `StepRunner` sets this, and then updates outside
    # XLA in the refresh steps.
    skips_refresh_in_xla = False

    def create_kernel_slots(self, kernel: keras.Variable) -> Slots:
        height, width, *channels = kernel.shape
        sizes = (height * width, *channels)
        slots = {"mean": self.add_variable(kernel.shape), "square": self.add_variable(sizes)}
        for axis, size in enumerate(sizes):
            slots[f"covariance{axis}"] = self.add_variable((size, size))
            slots[f"basis{axis}"] = self.add_variable((size, size), "identity")
        return slots

    def compute_update(self, gradients: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        beta_1, beta_2, step = self.beta_1, self.beta_2, tf.convert_to_tensor(self.iterations) + 1
        count, *sizes = state["square"].shape
        rows, covariances = gradients, []
        for axis, size in enumerate(sizes):
            rows = tf.reshape(rows, [count, size, -1])
            product = tf.matmul(rows, rows, transpose_b=True)
            covariances.append(beta_2 * state[f"covariance{axis}"] + (1 - beta_2) * product)
            rows = tf.transpose(rows, [0, 2, 1])
        bases = old_bases = [state[f"basis{axis}"] for axis in range(3)]
        if not (self.skips_refresh_in_xla and is_in_xla_context()):
            bases = tf.cond(
                is_refresh_step(step),
                lambda: [_compute_eigenvectors(covariance) for covariance in covariances],
                lambda: old_bases,
            )

        def rotate(tensor: tf.Tensor) -> tf.Tensor:
            # Each product rotates the first axis and moves it to the end.
            for size, basis in zip(sizes, bases, strict=True):
                tensor = tf.matmul(tf.reshape(tensor, [count, size, -1]), basis, transpose_a=True)
            return tf.reshape(tensor, [count, *sizes])

        mean = beta_1 * state["mean"] + (1 - beta_1) * gradients
        square = beta_2 * state["square"] + (1 - beta_2) * tf.square(rotate(gradients))
        bias_1, bias_2 = (1 - beta ** tf.cast(step, tf.float32) for beta in (beta_1, beta_2))
        update = rotate(mean) / bias_1 * tf.math.rsqrt(square / bias_2 + 1e-20)
        for size, basis in zip(sizes[::-1], bases[::-1], strict=True):
            update = tf.matmul(basis, tf.reshape(update, [count, -1, size]), transpose_b=True)
        state = {"mean": mean, "square": square}
        for axis in range(3):
            state |= {f"covariance{axis}": covariances[axis], f"basis{axis}": bases[axis]}
        return tf.reshape(update, gradients.shape), state


def _compute_eigenvectors(covariance: tf.Tensor) -> tf.Tensor:
    """Return the eigenvectors sorted by eigenvalue, so that the old second moments still apply."""
    covariance /= tf.linalg.trace(covariance)[:, None, None] + 1e-30
    covariance += 1e-9 * tf.eye(covariance.shape[1])
    # TensorFlow's GPU kernel solves a batch one matrix at a time, and its CPU kernel in parallel.
    with contextlib.nullcontext() if is_in_xla_context() else tf.device("CPU:0"):
        return tf.linalg.eigh(covariance)[1]
