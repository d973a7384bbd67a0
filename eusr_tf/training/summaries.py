"""Reports a run's progress in the progress bar, the log, TensorBoard and history.jsonl."""

import collections
import contextlib
import itertools
import json
import logging
import math
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tqdm import tqdm

from eusr_tf.data.pairs import ImagePair
from eusr_tf.storage.files import restrict_directory, write_text
from eusr_tf.training.run_directory import TrainingRun
from eusr_tf.training.schedules import LearningRateSchedule

log = logging.getLogger(__name__)

Scalars = dict[str, float]


class SummaryLogger:
    """Reports the steps of `run`, on `replica_count` devices.

    TensorBoard's files contain crops of `pairs`, so they are no more accessible than those files.
    """

    def __init__(self, run: TrainingRun, replica_count: int, pairs: list[ImagePair]) -> None:
        config, step = run.config, run.first_step
        self.paths, self.step = run.paths, step
        self.values: dict[str, list[float]] = collections.defaultdict(list)
        self.schedules = {"learning_rate": LearningRateSchedule(config)}
        if config.discriminator_learning_rate:
            self.schedules["discriminator_learning_rate"] = LearningRateSchedule(
                config, "discriminator"
            )
        self.last_step, self.has_failed = config.steps, False
        _truncate_history(run.paths.history, step if run.is_resumed else -1)
        self.bar = tqdm(
            total=config.steps, initial=step, unit="step", dynamic_ncols=True, disable=None
        )
        environment = {
            "versions": {module.__name__: module.__version__ for module in (tf, keras, np)},
            "devices": [device.name for device in tf.config.list_logical_devices()],
            "replicas": replica_count,
        }
        self.writer = tf.summary.create_noop_writer()
        with self._suppress_write_errors():
            self.writer = _create_writer(run.paths.tensorboard, pairs)
        with self._suppress_write_errors():
            self._append_history(environment)
            # The indent makes it a code block, so TensorBoard does not render it as Markdown.
            tf.summary.text("settings", textwrap.indent(run.format_flagfile(), "    "))

    def add_steps(self, step: int, terms: dict[str, np.ndarray], seconds: float) -> None:
        """Buffer the `terms` of the steps up to `step`, except for float16 overflows."""
        count = step - self.step
        for name, values in (*terms.items(), ("time/step", np.full(count, seconds / count))):
            self.values[name] += values[np.isfinite(values)].tolist()
        self.bar.update(count)
        self.step = step

    def log_means(self) -> None:
        """Report the mean of each buffered term, and empty the buffer."""
        if not self.values:
            return
        means = {name: float(np.mean(values)) for name, values in self.values.items() if values}
        means |= {name: float(rate(self.step - 1)) for name, rate in self.schedules.items()}
        self._write_scalars(means)
        self.values.clear()
        losses = ", ".join(
            f"{name.removeprefix('loss/')} {value:.3f}"
            for name, value in means.items()
            if name.startswith("loss/") and name != "loss/generator"
        )
        seconds = means["time/step"]
        status = f"{losses}, waiting for data {means['time/waiting_for_data'] / seconds:.1%}"
        self.bar.set_postfix_str(status)
        if self.bar.disable:  # Standard error is not a terminal.
            remaining = tqdm.format_interval((self.last_step - self.step) * seconds)
            log.info("Step %d: %s, %.3f s/step, %s left", self.step, status, seconds, remaining)

    def log_validation(
        self, scores: Scalars, bicubic_scores: Scalars, crops: list[np.ndarray], *, is_best: bool
    ) -> None:
        """Report the validation `scores` and `crops` of the current step."""
        with self._suppress_write_errors():
            for index, crop in enumerate(crops):
                tf.summary.image(f"bicubic_output_hr/{index}", crop[None])
        scalars = {f"validation/{name}": v for name, v in scores.items() if math.isfinite(v)}
        scalars |= {f"validation_bicubic/{name}": v for name, v in bicubic_scores.items()}
        self._write_scalars(scalars)
        text = ", ".join(f"{name.upper()} {value:.4f}" for name, value in scores.items())
        if "psnr" in bicubic_scores:
            text += f" (bicubic's PSNR is {bicubic_scores['psnr']:.2f})"
        if is_best:
            text += "; saved as best.npz"
        log.info("Validation at step %d: %s", self.step, text)

    def _write_scalars(self, scalars: Scalars) -> None:
        with self._suppress_write_errors():
            self._append_history(scalars)
            for name, value in scalars.items():
                tf.summary.scalar(name, value)

    def _append_history(self, values: dict[str, Any]) -> None:
        with self.paths.history.open("a") as file:
            file.write(json.dumps({"step": self.step, **values}) + "\n")

    @contextlib.contextmanager
    def _suppress_write_errors(self) -> Iterator[None]:
        """Direct summaries to `writer`. Warn once about write errors, which never end training."""
        try:
            with self.writer.as_default(self.step):
                yield
        except (OSError, tf.errors.OpError) as error:
            if not self.has_failed:
                reason = getattr(error, "strerror", None) or getattr(error, "message", error)
                log.warning(
                    f"Reports cannot be written in {self.paths.directory} ({reason}). Check the "
                    "free space. Training continues."
                )
            self.has_failed = True

    def close(self) -> None:
        self.bar.close()
        with contextlib.suppress(tf.errors.OpError):  # `_suppress_write_errors` has reported it.
            self.writer.close()


def _create_writer(directory: Path, pairs: list[ImagePair]) -> tf.summary.SummaryWriter:
    """Return a writer of a new event file in `directory`, restricted like the files of `pairs`."""
    limits = {pair.permissions for pair in pairs if pair.permissions}
    directory.mkdir(exist_ok=True)
    existing_paths = set(directory.iterdir())
    for limit in limits:
        restrict_directory(directory, limit)
    writer = tf.summary.create_file_writer(str(directory))
    for path, limit in itertools.product(set(directory.iterdir()) - existing_paths, limits):
        status = path.stat()
        with contextlib.suppress(OSError):  # Some file systems have no permissions.
            path.chmod(status.st_mode & limit.to_mode(status.st_gid))
    return writer


def _truncate_history(path: Path, step: int) -> None:
    """Remove the corrupt lines of `path`, and the reports that come after `step`."""
    lines, corrupt_count = [], 0
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            report = json.loads(line.strip(b"\0").decode())
            if report["step"] <= step:
                lines.append(f"{json.dumps(report)}\n")
        except ValueError, KeyError, TypeError:
            if line.strip():
                corrupt_count += 1
    if corrupt_count:
        log.warning("%s: %d corrupt lines were removed.", path, corrupt_count)
    write_text(path, "".join(lines))
