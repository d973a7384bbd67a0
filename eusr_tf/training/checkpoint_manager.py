"""Validates and saves a run periodically, selects best.npz, and detects divergence."""

import dataclasses
import logging
import math
import shutil

import numpy as np

from eusr_tf.errors import EusrError
from eusr_tf.model_io.keras_model import get_named_variables, get_weight_arrays
from eusr_tf.model_io.model_file import ModelFile, blend_models, read_model
from eusr_tf.storage.files import open_atomically
from eusr_tf.training.checkpoints import get_averages, save_checkpoint
from eusr_tf.training.data_splits import DataSplits
from eusr_tf.training.run_directory import TrainingRun
from eusr_tf.training.step import Trainer
from eusr_tf.training.summaries import SummaryLogger
from eusr_tf.training.validation import Scores, Validator, is_better

log = logging.getLogger(__name__)


@dataclasses.dataclass
class DivergenceState:
    """Whether a run has diverged, judged by its validation RMSE. Checkpoints store it."""

    min_rmse: float  # The minimum so far, but never below bicubic's.
    last_good_step: int | None = None  # The step of the last checkpoint before a divergence.
    has_diverged: bool = False

    @property
    def max_rmse(self) -> float:
        """The threshold. A GAN's RMSE rises by some tens of percent, and never doubles."""
        return self.min_rmse + min(max(self.min_rmse, 5), 25)


class CheckpointManager:
    """Writes all the files of `run`. Only the chief worker has one."""

    def __init__(
        self, run: TrainingRun, trainer: Trainer, splits: DataSplits, replica_count: int
    ) -> None:
        self.run, self.paths, self.trainer, self.splits = run, run.paths, trainer, splits
        step = run.first_step
        self.validate = Validator(splits.validation, run.config, run.model)
        run.write_initial_files()
        self.logger = SummaryLogger(run, replica_count, splits.validation)
        recorded = run.header.get("images", {}).get("validation") if run.is_resumed else None
        scores = {}
        if recorded and list(recorded.values()) == list(splits.identity["validation"].values()):
            stored = run.header["health"]
            self.state = DivergenceState(stored["lowest"], stored["good_step"], stored["collapsed"])
        else:
            if recorded is not None:
                log.warning("The validation images have changed, so earlier scores do not compare.")
            scores = self._reset_scores(step)
        self.best_max_rmse = math.inf
        if run.config.phase == "gan" and run.initial:
            start_scores = self.validate(run.initial)[0] if run.source else scores
            self.best_max_rmse = run.config.rmse_cap * start_scores["rmse"]
            log.info("best.npz may have a validation RMSE of up to %.4f.", self.best_max_rmse)
        if run.is_resumed:  # The process may have been killed between the two files of a save.
            self._get_generator(step).write(self.paths.generator)

    def _reset_scores(self, step: int) -> Scores:
        """Return the scores on new validation images, and make them the baseline for later ones."""
        scores, crops = self.validate(self._get_generator(step))
        min_rmse = min(max(scores["rmse"], self.validate.bicubic_scores["rmse"]), 255)
        self.state = DivergenceState(min_rmse, step if self.run.is_resumed else None)
        if not self.run.is_resumed:
            self.logger.log_validation(scores, self.validate.bicubic_scores, crops, is_best=False)
        if self.paths.best.exists():
            best = read_model(self.paths.best, plugins=self.run.plugins)
            self._write_best(best, self.validate(best)[0])
        return scores

    def close(self) -> None:
        self.logger.close()

    def record_steps(self, step: int, terms: dict[str, np.ndarray], seconds: float) -> None:
        """Record the `terms` of the steps up to `step`, and report or save if either is due."""
        config = self.run.config
        self.run.has_progress = True
        self.logger.add_steps(step, terms, seconds)
        if config.snapshot_every and step % config.snapshot_every == 0:
            try:
                self._get_generator(step).write(self.paths.get_snapshot(step))
            except EusrError as error:
                log.warning("A snapshot was not saved, and training continues. %s", error)
        if step % config.report_every == 0:
            self.logger.log_means()
        if step % config.checkpoint_every == 0 or step == config.steps:
            self.save(step, is_last=step == config.steps)

    def save(self, step: int, *, is_last: bool) -> None:
        """Validate and save. Unless `is_last`, a failed write is only logged."""
        self.logger.log_means()
        generator = self._get_generator(step)
        scores, crops = self.validate(generator)
        try:
            self._check_divergence(step, scores["rmse"])
            state, is_best = self.state, self._is_best(scores)
            self.logger.log_validation(scores, self.validate.bicubic_scores, crops, is_best=is_best)
            good_step = state.last_good_step if state.has_diverged else step
            health = {"lowest": state.min_rmse, "good_step": good_step}
            health["collapsed"] = state.has_diverged
            header = {"step": step, "settings": self.run.settings, "health": health}
            header |= {"images": self.splits.identity, "origin": self.run.origin}
            save_checkpoint(self.paths.checkpoint, self.trainer, header)
            state.last_good_step = good_step
            generator.write(self.paths.generator)
            self.run.mark_saved()
            if is_best:
                self._write_best(generator, scores)
        except EusrError as error:
            if is_last:
                raise
            log.warning("Step %d was not saved, and training continues. %s", step, error)

    def _check_divergence(self, step: int, rmse: float) -> None:
        """Update `state`. When the run diverges, copy its last checkpoint to last_good/."""
        paths, state = self.paths, self.state
        if rmse <= state.max_rmse:
            state.min_rmse = min(state.min_rmse, max(rmse, self.validate.bicubic_scores["rmse"]))
            state.has_diverged = False
            return
        if not state.has_diverged and state.last_good_step is not None:
            for path in (paths.settings, paths.start, paths.generator, paths.checkpoint):
                if path.exists():
                    with open_atomically(paths.last_good / path.name) as copy, path.open("rb") as f:
                        shutil.copyfileobj(f, copy)
        state.has_diverged = True
        log.warning(
            f"The generator has diverged: at step {step} its validation RMSE is {rmse:.1f}, and "
            f"the minimum was {state.min_rmse:.1f}. {self.format_recovery_hint()}"
        )

    def format_recovery_hint(self) -> str:
        """Return the next step for the user after a divergence or a non-finite loss."""
        change = "a lower `learning_rate` or lower weights in `losses`"
        if self.state.last_good_step is None:
            return f"There is no earlier checkpoint. Start a new run with {change}."
        directory = self.paths.last_good if self.state.has_diverged else self.paths.directory
        return (
            f"The last good checkpoint, of step {self.state.last_good_step}, is in {directory}. To "
            f"continue from it, add `branch_from={directory}`, another `run_dir`, and {change}."
        )

    def check_result(self) -> None:
        """Raise EusrError if the finished run has diverged, and warn if it has no best.npz."""
        if self.state.has_diverged:
            raise EusrError(f"The run has ended after a divergence. {self.format_recovery_hint()}")
        if self.validate.best_by and not self.paths.best.exists():
            log.warning(
                "There is no best.npz: no checkpoint had a score for %s and was under `rmse_cap`.",
                " or ".join(self.validate.best_by),
            )

    def _is_best(self, scores: Scores) -> bool:
        """Return whether `scores` is the best so far under the RMSE cap, which is PIRM's rule."""
        if scores["rmse"] > self.best_max_rmse or self.state.has_diverged:
            return False
        path = self.paths.best
        notes = read_model(path, plugins=self.run.plugins).notes if path.exists() else {}
        return is_better(scores, notes.get("validation"), self.validate.best_by)

    def _write_best(self, generator: ModelFile, scores: Scores) -> None:
        """Write best.npz with its `scores`, which a resumed run compares against."""
        notes = generator.notes | {"validation": scores}
        dataclasses.replace(generator, notes=notes).write(self.paths.best)

    def _get_generator(self, step: int) -> ModelFile:
        """Return the generator to validate and save at `step`."""
        config, initial = self.run.config, self.run.initial
        variables = get_named_variables(self.trainer.networks["generator"])
        weights = get_weight_arrays(variables | get_averages(self.trainer))
        generator = ModelFile(self.run.model, weights, {"phase": config.phase, "step": step})
        if initial and config.blend != 1:
            return blend_models(initial, generator, config.blend)
        return generator
