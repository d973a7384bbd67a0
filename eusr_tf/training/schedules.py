"""The learning rate schedules of a run."""

from typing import Any

import tensorflow as tf
from keras.optimizers import schedules

from eusr_tf.train_config import TrainConfig


class LearningRateSchedule(schedules.LearningRateSchedule):
    """The learning rate that `config` specifies for `role`: "generator" or "discriminator"."""

    def __init__(self, config: TrainConfig, role: str = "generator") -> None:
        rate = config.learning_rate
        if role == "discriminator" and config.discriminator_learning_rate is not None:
            rate = config.discriminator_learning_rate
        self.config = config
        self.decay_start, self.decay_end = config.decay_steps or (0, config.steps)
        if config.schedule == "cosine":
            cosine = schedules.CosineDecay(rate, self.decay_end - self.decay_start)
            self.base = lambda step: cosine(
                tf.maximum(tf.cast(step, tf.int32) - self.decay_start, 0)
            )
        elif config.milestones:
            # Keras keeps the old rate at a boundary, and the rate decays after `milestone` steps.
            boundaries = [milestone - 1 for milestone in config.milestones]
            rates = [rate * config.cut_factor**index for index in range(len(boundaries) + 1)]
            self.base = schedules.PiecewiseConstantDecay(boundaries, rates)
        else:
            self.base = schedules.ExponentialDecay(
                rate, config.halve_every, config.cut_factor, staircase=True
            )

    def __call__(self, step: Any) -> tf.Tensor:
        """Return the learning rate that follows `step` finished steps."""
        rate, step = self.base(step), tf.cast(step, tf.float32)
        if self.config.warmup_steps:
            rate *= tf.minimum((step + 1) / self.config.warmup_steps, 1.0)
        if self.config.decay_steps and self.config.schedule == "step":
            rate *= tf.minimum((self.decay_end - step) / (self.decay_end - self.decay_start), 1.0)
        return rate
