"""Adam with a fused kernel, the base class of SOAP and Muon, and loss scaling."""

import collections
from typing import Any

import keras
import tensorflow as tf

from eusr_tf.keras_internals import BulkUpdateMixin

Slots = dict[str, keras.Variable]
State = dict[str, tf.Tensor]

_ADAM_RATE_FACTOR = 0.2  # At the kernels' learning rate, biases would deactivate the ReLUs.


class Adam(keras.optimizers.Optimizer):
    """Adam by TensorFlow's fused kernel. Keras's several passes cost a CPU over 5% of a step."""

    def __init__(
        self,
        learning_rate: Any,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon

    def get_config(self) -> dict[str, Any]:
        settings = {"beta_1": self.beta_1, "beta_2": self.beta_2, "epsilon": self.epsilon}
        return super().get_config() | settings

    def build(self, variables: list[keras.Variable]) -> None:
        super().build(variables)
        self._slots = [self.create_slots(variable) for variable in variables]
        # Keras passes `update_step` the TensorFlow variable, or one device's copy of it.
        get_copies = tf.distribute.get_strategy().experimental_local_results
        self._slot_indices = {
            id(alias): index
            for index, variable in enumerate(variables)
            for alias in (variable.value, *get_copies(variable.value))
        }

    def create_slots(self, variable: keras.Variable) -> Slots:
        """Return new state for `variable`, keyed by the names that checkpoints use."""
        return {name: self.add_variable_from_reference(variable) for name in ("mean", "square")}

    def get_slots(self, variable: tf.Variable) -> Slots:
        """Return the state of `variable`, the `value` of a Keras variable."""
        return dict(self._slots[self._slot_indices[id(variable)]])

    def apply(self, grads: list[Any], trainable_variables: Any = None) -> None:
        # These are computed once, since each scalar operation is a kernel launch on a GPU.
        step = tf.cast(tf.convert_to_tensor(self.iterations) + 1, tf.float32)
        beta_1, beta_2, epsilon = tf.unstack(
            tf.constant([self.beta_1, self.beta_2, self.epsilon], tf.float32)
        )
        self._coefficients = (beta_1**step, beta_2**step, beta_1, beta_2, epsilon)
        super().apply(grads, trainable_variables)

    def update_step(self, gradient: Any, variable: tf.Variable, learning_rate: Any) -> None:
        slots = self.get_slots(variable)
        beta_1_power, beta_2_power, beta_1, beta_2, epsilon = self._coefficients
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=slots["mean"].value.handle,
            v=slots["square"].value.handle,
            beta1_power=beta_1_power,
            beta2_power=beta_2_power,
            lr=tf.convert_to_tensor(learning_rate),
            beta1=beta_1,
            beta2=beta_2,
            epsilon=epsilon,
            grad=tf.convert_to_tensor(gradient),
        )


class KernelOptimizer(BulkUpdateMixin, Adam):
    """A subclass's rule, with `weight_decay`, for convolution kernels, and Adam for the rest.

    Kernels of one shape are updated as a stack, which takes no more operations than one kernel.
    """

    def __init__(self, *args: Any, weight_decay: float = 0.05, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.kernel_decay = weight_decay

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"weight_decay": self.kernel_decay}

    def is_supported_shape(self, shape: tuple[int, ...]) -> bool:
        """Return whether the subclass's rule applies to a variable of `shape`."""
        return len(shape) == 4

    def create_kernel_slots(self, kernel: keras.Variable) -> Slots:
        """Return new state for `kernel`, keyed by the names that checkpoints use."""
        raise NotImplementedError

    def compute_update(self, gradients: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        """Return the update at a learning rate of 1 and the next state, for a stack of kernels."""
        raise NotImplementedError

    def create_slots(self, variable: keras.Variable) -> Slots:
        if self.is_supported_shape(variable.shape):
            return self.create_kernel_slots(variable)
        return super().create_slots(variable)

    def update_all(self, gradients: list[Any], variables: list[Any], learning_rate: Any) -> None:
        # Each replica updates its own copies, with the sum of all the replicas' gradients.
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            gradients = tf.distribute.get_replica_context().all_reduce("SUM", gradients)
        rate = tf.cast(learning_rate, tf.float32)
        adam_rate, groups = rate * _ADAM_RATE_FACTOR, collections.defaultdict(list)
        for gradient, variable in zip(gradients, variables, strict=True):
            if self.is_supported_shape(variable.shape):
                groups[tuple(variable.shape)].append((gradient, variable.value))
            else:
                Adam.update_step(self, gradient, variable.value, adam_rate)
        for group in groups.values():
            group_gradients, kernels = zip(*group, strict=True)
            slots = [self.get_slots(kernel) for kernel in kernels]
            stacks = {name: [slot[name].value for slot in slots] for name in slots[0]}
            state = {name: tf.stack(stack) for name, stack in stacks.items()}
            update, state = self.compute_update(tf.stack(group_gradients), state)
            decayed_kernels = tf.stack(kernels) * (1 - rate * self.kernel_decay)
            _assign_unstacked(kernels, decayed_kernels - rate * update)
            for name, stack in stacks.items():
                _assign_unstacked(stack, state[name])


def _assign_unstacked(variables: Any, stack: tf.Tensor) -> None:
    """Assign each element of `stack` to this replica's copy of the matching variable."""
    for variable, value in zip(variables, tf.unstack(stack), strict=True):
        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """Unlike Keras's, this checks every replica for overflow, and counts a skipped step."""

    def check_finite(self, grads: list[Any]) -> tf.Tensor:
        overflows = 1 - tf.cast(super().check_finite(grads), tf.float32)
        return tf.distribute.get_replica_context().all_reduce("SUM", overflows) == 0

    def apply(self, grads: list[Any], trainable_variables: Any = None) -> None:
        next_step = tf.convert_to_tensor(self.iterations) + 1
        super().apply(grads, trainable_variables)
        tf.raw_ops.AssignVariableOp(resource=self.iterations.value.handle, value=next_step)


def get_inner_optimizer(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Return the optimizer that `optimizer` wraps for loss scaling, or else `optimizer` itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)
