"""`TrainingRun`: resolves a command's settings against the run directory that it names.

The checkpoint is the record of a run: its header has the settings and the identity of the data.
"""

import contextlib
import dataclasses
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from eusr_tf import plugins
from eusr_tf.data.degradations import Degradation
from eusr_tf.errors import EusrError
from eusr_tf.metrics.registry import METRICS
from eusr_tf.model_io.loading import open_generator
from eusr_tf.model_io.model_file import ModelFile
from eusr_tf.settings import to_text
from eusr_tf.storage import files
from eusr_tf.storage.outputs import check_output
from eusr_tf.storage.run_paths import CHECKPOINT_VERSION, RUN_FIRST_LINE, RunPaths
from eusr_tf.train_config import TrainConfig
from eusr_tf.train_specs import get_name
from eusr_tf.training import origin, stored_settings
from eusr_tf.training.stored_settings import DATA_KEYS

_MIN_HR_PATCH_SIZES = {"band": 24, "features": 20, "vgg54": 24, "perceptual": 16}  # By loss.


class TrainingRun:
    """The run that `requested` describes. The constructor validates it, and writes nothing.

    Attributes:
        config: `requested`, with all its defaults resolved.
        source: The run whose checkpoint is restored: this one, that of `branch_from`, or None.
        header: The header of that checkpoint, or {}.
        initial: The generator that the run starts from, if any.
        origin: The digests of the weights of `init_from` and `branch_from`.
        has_progress: Whether this process has finished a step.
    """

    def __init__(self, requested: TrainConfig) -> None:
        config = requested.resolved()
        assert config.run_dir is not None
        self.paths = RunPaths(config.run_dir)
        files.check_writable(config.run_dir, "`run_dir`", directory=True)
        _check_names(config)

        self.is_resumed = self.paths.checkpoint.exists()
        self.source = self.paths if self.is_resumed else _find_branch_source(config)
        self.header = stored_settings.read_checkpoint_header(self.source) if self.source else {}
        self.first_step: int = self.header.get("step", 0)
        self.initial: ModelFile | None = None
        self.origin: dict[str, Any] = dict(self.header.get("origin", {}))
        self.has_progress = self._has_created_files = self._had_flagfile = False
        model_module = get_name(config.model or "").rpartition(".")[0]
        self.plugins = (*config.plugin, model_module) if model_module else config.plugin
        if self.source:
            config = self._restore_origin(config, requested.init_from, self.source)
        else:
            self.initial = self._load_initial_model(config.init_from)
        self.model = config.get_model_config(self.initial.config if self.initial else None)
        model_settings = self.model.to_header()
        if plugins.is_plugin_name(self.model.name):
            model_settings = {key: model_settings[key] for key in ("model", "scales")}
        self.config = dataclasses.replace(config, **model_settings, **self._resolve_data(config))
        self.settings = stored_settings.format_settings(self.config)
        self._validate()

    def _validate(self) -> None:
        config, paths = self.config, self.paths
        for name, size in _MIN_HR_PATCH_SIZES.items():
            if name in config.loss_names and config.patch_size * min(self.model.scales) < size:
                raise EusrError(
                    f"`losses`: {name} needs HR patches of {size} pixels. Raise `patch_size`."
                )
        if self.is_resumed:
            stored_settings.check_resume(self.header["settings"], self.settings, paths)
        elif trained := [path for path in (paths.generator, paths.best) if path.exists()]:
            raise EusrError(
                f"{paths.directory} has a trained generator but no checkpoint.npz to resume from. "
                f"Choose another `run_dir`, with `init_from={trained[0]}` to continue from it."
            )
        else:
            self._check_no_foreign_files()
            if self.source:
                stored_settings.check_branch(self.header["settings"], self.settings, self.source)
                self.origin |= origin.describe_branch_source(self.source)
        if self.source and self.first_step > config.steps:
            raise EusrError(
                f"{self.source.directory} is already at step {self.first_step}. Raise `steps`."
            )

    def _check_no_foreign_files(self) -> None:
        """Raise EusrError if this new run would replace a file that no run wrote."""
        paths, flagfile = self.paths, self.format_flagfile().encode(errors="backslashreplace")
        is_ours = paths.unsaved_marker.exists()
        inputs = [Path(self.initial.source)] if self.initial else []
        for path in (paths.settings, paths.history, paths.start, *paths.list_snapshots()):
            check_output(
                path,
                "run_dir",
                is_same_job=lambda path: is_ours or path.read_bytes() == flagfile,
                inputs=inputs,
            )
        check_output(paths.lock, "run_dir", is_same_job=lambda path: not path.stat().st_size)
        for path in (paths.tensorboard, paths.last_good):
            if os.path.lexists(path) and not is_ours:
                raise EusrError(f"{path} already exists, without a run. Choose another `run_dir`.")

    def _load_initial_model(self, init_from: str | None) -> ModelFile | None:
        """Return the generator that a new run starts from, and record its digest."""
        if not init_from:
            return None
        if init_from.startswith("runs/") and not Path(init_from).exists():
            raise EusrError(
                f"This run starts from a trained generator, but there is no {init_from}. "
                "Train with `phase=pretrain` first, or pass `init_from`."
            )
        initial = open_generator(init_from, "`init_from`", self.plugins)
        self.origin["init_digest"] = origin.compute_weights_digest(initial.weights)
        return initial

    def _restore_origin(
        self, config: TrainConfig, init_from: str | None, source: RunPaths
    ) -> TrainConfig:
        """Load `initial` from `source`, and return `config` with any unset origin taken from it.

        Raise EusrError if `init_from` or `branch_from` names other weights.
        """
        stored, branch_from = self.header["settings"], config.branch_from
        if source.start.exists():
            self.initial = open_generator(source.start, "`init_from`", self.plugins)
        if init_from:
            origin.check_init_from(init_from, self.initial, source, self.header, self.plugins)
        if self.is_resumed and branch_from:
            origin.check_branch_source(RunPaths(branch_from), source, self.header)
        return dataclasses.replace(
            config,
            init_from=init_from or stored["init_from"] or None,
            branch_from=branch_from
            or (Path(stored["branch_from"]) if stored["branch_from"] else None),
        )

    def _resolve_data(self, config: TrainConfig) -> dict[str, Any]:
        """Return the data settings as absolute paths. If unset, they are the preceding run's."""
        settings = {key: to_text(getattr(config, key)) for key in DATA_KEYS}
        if not any(settings.values()):
            settings = self.header.get("settings") or stored_settings.find_run_settings(
                config.init_from
            )
        paths = {key: _resolve_path(key, settings[key]) for key in DATA_KEYS if settings.get(key)}
        paths = paths or {"data": "div2k"}
        if config.validation_data and Path(config.validation_data).expanduser().is_dir():
            paths["validation_data"] = _resolve_path("validation_data", config.validation_data)
        return paths

    def format_flagfile(self, **overrides: str) -> str:
        """Return the text of config.flags, with `overrides` instead of those settings."""
        lines = [f"--{key}={text}" for key, text in (self.settings | overrides).items() if text]
        return "\n".join([f"{RUN_FIRST_LINE}{CHECKPOINT_VERSION}", *lines, ""])

    @contextlib.contextmanager
    def lock_directory(self) -> Iterator[None]:
        """Exclude other processes in the block. A new run that finishes no step leaves no files."""
        directory = self.paths.directory
        ancestors = (directory, *directory.parents)
        new_directories = list(itertools.takewhile(lambda path: not path.exists(), ancestors))
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.paths.lock).acquire(timeout=0)
        except filelock.Timeout:
            raise EusrError(
                f"Another process is training {directory}. Stop it, or choose another `run_dir`."
            ) from None
        try:
            with lock:
                files.remove_partial_files(directory)
                yield
        finally:
            if not (self.has_progress or self.paths.checkpoint.exists()):
                with contextlib.suppress(OSError):  # A directory may have gained other files.
                    self._remove_files(new_directories)

    def _remove_files(self, new_directories: list[Path]) -> None:
        paths = self.paths
        if self._has_created_files:
            shutil.rmtree(paths.tensorboard, ignore_errors=True)
            for path in (paths.history, paths.start):
                path.unlink(missing_ok=True)
            if not self._had_flagfile:
                paths.settings.unlink(missing_ok=True)
                paths.unsaved_marker.unlink(missing_ok=True)
        paths.lock.unlink(missing_ok=True)
        for directory in new_directories:
            directory.rmdir()

    def write_initial_files(self) -> None:
        """Write config.flags, and start.npz if the run is new."""
        paths = self.paths
        if self.is_resumed:
            # A flagfile follows a moved run only while its `run_dir` equals the checkpoint's.
            run_dir = self.header["settings"]["run_dir"]
            files.write_text(paths.settings, self.format_flagfile(run_dir=run_dir))
            return
        self._has_created_files, self._had_flagfile = True, paths.settings.exists()
        files.write_text(paths.unsaved_marker, "")
        files.write_text(paths.settings, self.format_flagfile())
        for path in (paths.start, *paths.list_snapshots()):
            path.unlink(missing_ok=True)
        if self.initial:
            self.initial.write(paths.start)

    def mark_saved(self) -> None:
        """Update the directory after a checkpoint has been written."""
        files.write_text(self.paths.settings, self.format_flagfile())
        self.paths.unsaved_marker.unlink(missing_ok=True)


def _find_branch_source(config: TrainConfig) -> RunPaths | None:
    source = RunPaths(config.branch_from.expanduser()) if config.branch_from else None
    if source and not source.checkpoint.is_file():
        raise EusrError(f"`branch_from`: {source.directory} has no checkpoint.npz. Give a run.")
    return source


def list_plugins(config: TrainConfig) -> list[tuple[str, str]]:
    """Return the label of the setting and the name, for each plugin in `config`."""
    specs = {
        "`model`": [config.model or ""],
        "`losses`": list(config.loss_weights),
        "`discriminator`": list(config.discriminator_weights),
        "`optimizer`": [config.optimizer],
        "`damage`": [config.damage],
    }
    names = ((label, get_name(text)) for label, texts in specs.items() for text in texts)
    return [(label, name) for label, name in names if plugins.is_plugin_name(name)]


def _check_names(config: TrainConfig) -> None:
    """Raise EusrError if a module, degradation or metric of `config` is unknown. Import nothing."""
    for label, name in list_plugins(config):
        plugins.check_module(name, label)
    if not plugins.is_plugin_name(get_name(config.damage)):
        Degradation(config.damage)
    for key, metrics in (("best_by", [config.best_by]), ("metrics", config.metrics)):
        for metric in set(metrics) - {None, *METRICS}:
            raise EusrError(f"`{key}={metric}` is unknown. Choose from: {', '.join(METRICS)}.")


def _resolve_path(key: str, text: str) -> str:
    """Return `text`, the value of the setting `key`, as an absolute directory path or "div2k"."""
    directory = Path(text).expanduser()
    if key == "data" and (text == "div2k" or (text.lower() == "div2k" and not directory.is_dir())):
        return "div2k"
    if not directory.is_dir():
        expected = "a directory of images, or div2k" if key == "data" else "a directory of images"
        raise EusrError(f"`{key}`: {text} is not a directory. Give {expected}.")
    return str(directory.resolve())
