"""The training loop: restores a run, runs its steps, checks the losses and handles signals."""

import contextlib
import dataclasses
import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from eusr_tf.config import ModelConfig
from eusr_tf.data.augment import make_patch_sampler
from eusr_tf.data.pipeline import build_dataset
from eusr_tf.errors import EusrError
from eusr_tf.model_io.keras_model import assign_weights, get_named_variables, get_weight_arrays
from eusr_tf.model_io.model_file import ModelFile
from eusr_tf.startup import has_gpu, is_out_of_memory
from eusr_tf.training.builder import build_trainer
from eusr_tf.training.checkpoint_manager import CheckpointManager
from eusr_tf.training.checkpoints import get_averages, restore_checkpoint
from eusr_tf.training.data_splits import DataSplits
from eusr_tf.training.distribute import describe_devices
from eusr_tf.training.run_directory import TrainingRun
from eusr_tf.training.step import Trainer
from eusr_tf.training.step_runner import StepRunner

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0  # The interval between checks of the losses and of a stop request.
_MIN_LOSS_SCALE = 2**-10


def run_loop(
    run: TrainingRun, splits: DataSplits, strategy: tf.distribute.Strategy, *, is_chief: bool
) -> None:
    """Train `run` on `splits` up to its last step. Only a worker that `is_chief` writes files."""
    config, scales, replica_count = run.config, run.model.scales, strategy.num_replicas_in_sync
    if config.batch_size % replica_count:
        raise EusrError(
            f"`batch_size={config.batch_size}` cannot be divided among {replica_count} devices. "
            f"Use a multiple of {replica_count}, or select GPUs with CUDA_VISIBLE_DEVICES."
        )
    log.info("Training on %s.", describe_devices(replica_count))
    sampler = make_patch_sampler(splits.training, config)
    patches_per_step = config.batch_size * config.accumulation_steps
    try:
        trainer = _restore_trainer(run, strategy)
        dataset = strategy.distribute_datasets_from_function(
            lambda context: build_dataset(
                sampler, scales, patches_per_step, config.seed, run.first_step, context
            )
        )
        shape = config.batch_size // replica_count, config.patch_size
        runner = StepRunner(
            trainer,
            strategy,
            scales,
            shape,
            xla=uses_xla(),
            accumulation_steps=config.accumulation_steps,
        )
        manager = CheckpointManager(run, trainer, splits, replica_count) if is_chief else None
        with contextlib.closing(manager) if manager else contextlib.nullcontext():
            _run_steps(run, runner, iter(dataset), manager)
    except (tf.errors.OpError, MemoryError) as error:
        if sampler.error:  # tf.data has wrapped the exception of a plugin.
            raise sampler.error from None
        if message := _describe_error(error, strategy):
            raise EusrError(message) from error
        raise


def _describe_error(error: Exception, strategy: tf.distribute.Strategy) -> str | None:
    """Return a message for the user if `error` means exhausted memory or a lost worker."""
    errors = tf.errors
    if is_out_of_memory(error):
        return (
            "The device ran out of memory. Lower `batch_size` and raise `accumulation_steps` by "
            "the same factor, lower `patch_size`, try `precision=bfloat16`, or stop other "
            "programs that use the device."
        )
    is_cluster = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
    if is_cluster and isinstance(
        error, errors.UnavailableError | errors.AbortedError | errors.CancelledError
    ):
        return (
            "A worker was lost. Start the same commands again to resume from the last checkpoint."
        )
    return None


def uses_xla() -> bool:
    """Return whether to compile the step with XLA. On a CPU, XLA's convolutions are slow."""
    return has_gpu()


def _restore_trainer(run: TrainingRun, strategy: tf.distribute.Strategy) -> Trainer:
    """Return the trainer of `run`, with the state of its checkpoint or its initial weights."""
    step, replica_count = run.first_step, strategy.num_replicas_in_sync
    with strategy.scope():
        trainer = build_trainer(run.config, run.model)
    if run.source:
        restore_checkpoint(run.source.checkpoint, trainer)
        log.info("Resuming after step %d.", step)
    else:
        variables = get_named_variables(trainer.networks["generator"])
        if run.initial:
            run.initial = _load_initial_weights(variables, run.initial, run.model)
        for name, average in get_averages(trainer).items():
            average.value.assign(variables[name].numpy())
    if replica_count > 1:
        total = strategy.reduce("SUM", strategy.run(lambda: tf.constant(step, tf.int64)), None)
        if total != step * replica_count:
            raise EusrError(
                "The workers found different checkpoints. Put `run_dir` on shared storage."
            )
    return trainer


def _load_initial_weights(
    variables: dict[str, keras.Variable], initial: ModelFile, model: ModelConfig
) -> ModelFile:
    """Assign the weights of `initial` to the `variables` of `model`, and return the result.

    If `model` has a scale that `initial` lacks, the variables that do not match stay as they are.
    """
    if set(model.scales) <= set(initial.config.scales):
        initial = initial.with_scales(model.scales)
    else:
        weights = get_weight_arrays(variables)
        matches = {
            name: value
            for name, value in initial.weights.items()
            if name in weights and weights[name].shape == value.shape
        }
        if not matches:
            raise EusrError(f"`init_from`: no weight of {initial.source} fits these `scales`.")
        log.info(
            f"Loaded {len(matches)} of {len(weights)} weights from {initial.source}. These start "
            f"fresh: {', '.join(name for name in weights if name not in matches) or 'none'}."
        )
        initial = dataclasses.replace(initial, config=model, weights=weights | matches)
    assign_weights(variables, initial.weights, initial.source)
    return initial


def _run_steps(
    run: TrainingRun, runner: StepRunner, batches: Iterator[Any], manager: CheckpointManager | None
) -> None:
    config, step, steps_per_poll = run.config, run.first_step, 1
    intervals = config.report_every, config.checkpoint_every, config.snapshot_every
    with _handle_stop_signals() as stop_request:
        while step < config.steps and not stop_request.is_set():
            steps_until_due = min(interval - step % interval for interval in intervals if interval)
            count = min(steps_per_poll, config.steps - step, steps_until_due)
            start_time = time.perf_counter()
            terms = runner(batches, step, step + count)
            seconds = time.perf_counter() - start_time
            steps_per_poll = math.ceil(_POLL_SECONDS * count / seconds)
            if message := _describe_non_finite(terms, step, runner.trainer):
                hint = f" {manager.format_recovery_hint()}" if manager else ""
                raise EusrError(message + hint)
            step += count
            if manager:
                manager.record_steps(step, terms, seconds)
        if step < config.steps:
            if manager:
                manager.save(step, is_last=True)
            log.warning("Stopped after step %d. The same command resumes.", step)
            raise KeyboardInterrupt
    if manager:
        manager.check_result()


def _describe_non_finite(terms: dict[str, np.ndarray], start: int, trainer: Trainer) -> str | None:
    """Return a message about the first non-finite value in `terms`, which follow step `start`."""
    names = [name for name in terms if name.startswith("loss/")]
    for role, optimizer in trainer.optimizers.items():
        # While float16's loss scale can still decrease, a gradient overflow is routine.
        if float(getattr(optimizer, "dynamic_scale", 0)) < _MIN_LOSS_SCALE:
            names.append(f"gradient_norm/{role}")
    is_non_finite = ~np.isfinite([terms[name] for name in names])
    if not is_non_finite.any():
        return None
    index = is_non_finite.any(axis=0).argmax()
    names = [name for name in names if not np.isfinite(terms[name][index])]
    causes = [name for name in names if not name.endswith(("/generator", "/discriminator"))]
    return f"At step {start + index + 1}, {' and '.join(causes or names)} stopped being finite."


@contextlib.contextmanager
def _handle_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that SIGINT, SIGTERM and SIGHUP set, instead of ending the process."""
    stop_request, previous_handlers = threading.Event(), {}
    if threading.current_thread() is threading.main_thread():
        for number in signal.Signals:
            is_hangup = number.name == "SIGHUP" and signal.getsignal(number) != signal.SIG_IGN
            if number.name in ("SIGINT", "SIGTERM") or is_hangup:  # nohup ignores SIGHUP.
                previous_handlers[number] = signal.signal(number, lambda *_: stop_request.set())
    try:
        yield stop_request
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
