"""Muon (Jordan et al., 2024): momentum, with each update's singular values scaled to near 1."""

from typing import Any

import keras
import tensorflow as tf

from eusr_tf.training.optimizers import KernelOptimizer, Slots, State


class Muon(KernelOptimizer):
    """Muon for a generator's hidden convolutions. Keras's own Muon takes only matrices."""

    def __init__(self, *args: Any, momentum: float = 0.95, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.momentum = momentum

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"momentum": self.momentum}

    def is_supported_shape(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == 4 and min(shape[2:]) > 3

    def create_kernel_slots(self, kernel: keras.Variable) -> Slots:
        return {"mean": self.add_variable(kernel.shape)}

    def compute_update(self, gradients: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        mean = self.momentum * state["mean"] + gradients
        matrices = tf.reshape(gradients + self.momentum * mean, [mean.shape[0], -1, mean.shape[-1]])
        # This factor gives the update the root mean square that Adam's typically has.
        update = _orthogonalize(matrices) * (0.2 * max(matrices.shape[1:]) ** 0.5)
        return tf.reshape(update, mean.shape), {"mean": mean}


def _orthogonalize(matrices: tf.Tensor) -> tf.Tensor:
    """Return the batch `matrices` after five Newton-Schulz iterations."""
    # The squares underflow only well below the epsilon.
    matrices /= tf.sqrt(tf.reduce_sum(matrices * matrices, [1, 2], keepdims=True)) + 1e-12
    for _ in range(5):
        gram = tf.matmul(matrices, matrices, transpose_a=True)
        matrices @= 3.4445 * tf.eye(matrices.shape[2]) - 4.7750 * gram + 2.0315 * (gram @ gram)
    return matrices
