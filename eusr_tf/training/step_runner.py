"""Runs a trainer's step as a graph: on one device or several, and with XLA on a GPU."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from eusr_tf.training.optimizers import get_inner_optimizer
from eusr_tf.training.soap import SOAP, is_refresh_step
from eusr_tf.training.step import Gradients, Terms, Trainer


class StepRunner:
    """Runs the steps of `trainer` for `scales` round-robin, in the order of the pipeline's batches.

    A step is one graph, or else a graph for each batch's gradients and one for the update. Keras's
    `gradient_accumulation_steps` is not used, since it fails on several devices.

    Args:
        shape: One replica's batch size and LR patch size.
        xla: Whether to compile with XLA, which is for GPUs.
        accumulation_steps: The number of batches of `shape` in each element of the pipeline.
    """

    def __init__(
        self,
        trainer: Trainer,
        strategy: tf.distribute.Strategy,
        scales: tuple[int, ...],
        shape: tuple[int, int],
        *,
        xla: bool,
        accumulation_steps: int = 1,
    ) -> None:
        self.trainer, self.strategy, self.scales, self.shape = trainer, strategy, scales, shape
        self.xla, self.accumulation_steps = xla, accumulation_steps
        self.term_names: list[str] = []  # Set when the step is traced.
        self._step, self._compute_gradients = self._compute_and_apply, trainer.compute_gradients
        self._clipped_roles, self._skips_soap_refresh = [], False
        replica_count = strategy.num_replicas_in_sync
        compile_function = functools.partial(tf.function, jit_compile=True, autograph=False)
        # XLA can compile neither the replicas' updates nor batch statistics that they share.
        has_state = any(network.non_trainable_weights for network in trainer.networks.values())
        if xla and (replica_count == 1 or not has_state):
            self._compute_gradients = compile_function(trainer.compute_gradients)
        if xla and replica_count == 1:
            self._step = compile_function(trainer.step)
        for role, optimizer in trainer.optimizers.items():
            optimizer = get_inner_optimizer(optimizer)
            if isinstance(optimizer, SOAP) and xla and replica_count == 1:
                optimizer.skips_refresh_in_xla = self._skips_soap_refresh = True
            if optimizer.global_clipnorm and replica_count > 1:
                # Keras clips before it sums, so each replica gets an equal part of the total.
                optimizer.global_clipnorm /= replica_count
                self._clipped_roles.append(role)
        self._step_graph = self._make_graph(self._run_whole_step)
        self._gradient_graph = self._make_graph(self._compute_contribution)
        self._sum_graph = self._make_graph(functools.partial(_map_tensors, tf.add))
        self._update_graph = self._make_graph(self._apply_accumulated)

    def __call__(self, batches: Iterator[Any], start: int, stop: int) -> dict[str, np.ndarray]:
        """Run the steps after `start`, up to `stop`. Return each term's value at each step."""
        rows, wait_times = [], []
        with contextlib.nullcontext() if self.xla else _disable_arithmetic_optimization():
            for step in range(start, stop):
                request_time = time.perf_counter()
                lr, hr = next(batches)
                wait_times.append(time.perf_counter() - request_time)
                rows.append(self._run_step(step, lr, hr))
        # Values are fetched only now, so that a GPU does not wait for Python between steps.
        terms = dict(zip(self.term_names, tf.stack(rows, 1).numpy(), strict=True))
        return terms | {"time/waiting_for_data": np.array(wait_times)}

    def _run_step(self, step: int, lr: Any, hr: Any) -> tf.Tensor:
        """Run the step that follows `step`, and return the values of `term_names`."""
        scale = self.scales[step % len(self.scales)]
        needs_uncompiled_update = self._skips_soap_refresh and is_refresh_step(step + 1)
        if self.accumulation_steps == 1 and not needs_uncompiled_update:
            return self._step_graph(scale, lr, hr)
        total = self._gradient_graph(scale, lr, hr, tf.constant(0))
        for index in range(1, self.accumulation_steps):
            total = self._sum_graph(total, self._gradient_graph(scale, lr, hr, tf.constant(index)))
        return self._update_graph(*total)

    def _make_graph(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a `tf.function` that runs `function` on every replica, and averages its logs."""

        def run_on_replicas(*arguments: Any) -> Any:
            result = self.strategy.run(function, arguments)
            if not self.xla and not tf.executing_eagerly():
                _fix_summation_order(tf.compat.v1.get_default_graph())
            if isinstance(result, tuple):  # Terms and gradients, which stay on their replicas.
                return result
            return self.strategy.reduce("MEAN", result, axis=None)

        return tf.function(run_on_replicas, autograph=False)

    def _run_whole_step(self, scale: int, lr: tf.Tensor, hr: tf.Tensor) -> tf.Tensor:
        return self._stack_terms(self._step(*self._set_shapes(scale, lr, hr)))

    def _compute_contribution(
        self, scale: int, lr: tf.Tensor, hr: tf.Tensor, index: tf.Tensor
    ) -> tuple[Terms, Gradients]:
        """Return the contribution of batch number `index` in `lr` and `hr` to a step's means."""
        # With strided rows, a batch has the same patches on one local device as on several.
        rows = tf.range(self.shape[0]) * self.accumulation_steps + index
        lr, hr = self._set_shapes(scale, tf.gather(lr, rows), tf.gather(hr, rows))
        result = self._compute_gradients(lr, hr)
        return _map_tensors(lambda x: tf.convert_to_tensor(x) / self.accumulation_steps, result)

    def _apply_accumulated(self, terms: Terms, gradients: Gradients) -> tf.Tensor:
        return self._stack_terms(terms | self._apply_gradients(gradients))

    def _compute_and_apply(self, lr: tf.Tensor, hr: tf.Tensor) -> Terms:
        terms, gradients = self._compute_gradients(lr, hr)
        return terms | self._apply_gradients(gradients)

    def _apply_gradients(self, gradients: Gradients) -> Terms:
        gradients = dict(gradients)
        for role in self._clipped_roles:
            present = [gradient for gradient in gradients[role] if gradient is not None]
            means = iter(tf.distribute.get_replica_context().all_reduce("MEAN", present))
            gradients[role] = [None if g is None else next(means) for g in gradients[role]]
        return self.trainer.apply_gradients(gradients)

    def _set_shapes(self, scale: int, lr: tf.Tensor, hr: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return `lr` and `hr` with static shapes, which a distributed iterator does not give."""
        batch_size, size = self.shape
        lr = tf.ensure_shape(lr, [batch_size, size, size, 3])
        return lr, tf.ensure_shape(hr, [batch_size, size * scale, size * scale, 3])

    def _stack_terms(self, terms: Terms) -> tf.Tensor:
        self.term_names = self.term_names or list(terms)
        return tf.stack([terms[name] for name in self.term_names])


def _map_tensors(function: Callable[..., tf.Tensor], *structures: Any) -> Any:
    """Return `tf.nest.map_structure` of `function` over `structures`, with each None kept."""
    return tf.nest.map_structure(lambda *x: None if x[0] is None else function(*x), *structures)


def _fix_summation_order(graph: tf.Graph) -> None:
    """Keep the inputs of each AddN in `graph` alive until it has run, so that resuming is exact.

    AddN otherwise starts from any input whose buffer is free, which depends on thread timing.
    This is for a CPU only: on a GPU, Assert would copy its inputs to the host.
    """
    for op in graph.get_operations():
        if op.type == "AddN" and len(op.inputs) > 2:
            with tf.control_dependencies([op]):
                tf.raw_ops.Assert(condition=True, data=list(op.inputs))


@contextlib.contextmanager
def _disable_arithmetic_optimization() -> Iterator[None]:
    """Keep the graph optimizer from creating more AddN operations in the block."""
    previous = tf.config.optimizer.get_experimental_options().get("arithmetic_optimization", True)
    tf.config.optimizer.set_experimental_options({"arithmetic_optimization": False})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"arithmetic_optimization": previous})
