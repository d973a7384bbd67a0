"""Reads the settings that a run has stored, and compares a new command's with them."""

import dataclasses
from pathlib import Path
from typing import Any

from eusr_tf.config import ModelConfig
from eusr_tf.errors import EusrError
from eusr_tf.flagfiles import read_flag_values
from eusr_tf.model_io.model_file import BUNDLED
from eusr_tf.settings import to_text
from eusr_tf.storage.archive import read_archive
from eusr_tf.storage.run_paths import CHECKPOINT_VERSION, RunPaths
from eusr_tf.train_config import TrainConfig
from eusr_tf.train_fields import MODEL_FIELDS, REMOVED_SETTINGS
from eusr_tf.train_specs import OPTIMIZERS, get_name

Settings = dict[str, str]  # Each field of `TrainConfig`, as text.

DATA_KEYS = ("data", "hr", "lr")
# These do not affect what is learned, or name an input that is compared by its digest.
_MUTABLE_KEYS = {
    *DATA_KEYS,
    *("steps", "run_dir", "init_from", "branch_from", "plugin", "fast_path", "blend"),
    *("report_every", "checkpoint_every", "validation_data", "metrics", "vgg_weights"),
    "snapshot_every",
}
# These determine which arrays a checkpoint contains.
_STRUCTURE_KEYS = ("phase", "optimizer", "discriminator", *MODEL_FIELDS)


def format_settings(config: TrainConfig | ModelConfig) -> Settings:
    """Return each field of `config` as the text of its flag."""
    return {key: to_text(value) for key, value in dataclasses.asdict(config).items()}


def read_checkpoint_header(paths: RunPaths) -> dict[str, Any]:
    """Return a checkpoint's header. A setting that is newer than the run gets its default."""
    header, _ = read_archive(paths.checkpoint, "checkpoint", CHECKPOINT_VERSION, header_only=True)
    defaults = format_settings(TrainConfig()) | format_settings(ModelConfig())
    # Format 1 stored the settings only in config.flags.
    return header | {
        "settings": defaults | (header.get("settings") or read_flag_values(paths.settings))
    }


def get_run_paths(model: str) -> RunPaths:
    """Return the paths of the run that has `model` as a generator file, or as its directory."""
    path = Path(model).expanduser()
    parent = RunPaths(path.parent)
    is_run_file = path in (parent.generator, parent.best, parent.start, *parent.list_snapshots())
    return parent if is_run_file else RunPaths(path)


def find_run_settings(model: str | None) -> Settings:
    """Return the settings of `model` if it is a run or one of a run's files, and otherwise {}."""
    if not model or model.lower() in BUNDLED:
        return {}
    paths = get_run_paths(model)
    if paths.checkpoint.is_file():
        return read_checkpoint_header(paths)["settings"]
    # Users delete the large checkpoint of a finished run.
    return read_flag_values(paths.settings) if paths.settings.is_file() else {}


def check_resume(stored: Settings, requested: Settings, paths: RunPaths) -> None:
    """Raise EusrError if `requested` changes what the run at `paths` learns."""
    for key in filter(stored.get, REMOVED_SETTINGS):
        raise EusrError(f"{paths.directory} has {key}={stored[key]}. {REMOVED_SETTINGS[key]}")
    changes = [
        f"  `{key}`: {stored[key] or 'unset'} in the run, {text or 'unset'} now\n"
        for key, text in requested.items()
        if key not in _MUTABLE_KEYS and text != stored[key]
    ]
    if changes:
        raise EusrError(
            f"{paths.directory} was started with other settings:\n{''.join(changes)}Resume it with "
            f"those, which are in {paths.settings} if that flagfile is unedited. To change them, "
            f"add `branch_from={paths.directory}` and choose another `run_dir`."
        )


def check_branch(stored: Settings, requested: Settings, source: RunPaths) -> None:
    """Raise EusrError if the checkpoint of `source` lacks arrays that `requested` needs."""
    for key in _STRUCTURE_KEYS:
        values = {requested[key], stored[key]}
        if key == "optimizer" and get_name(stored[key]) in OPTIMIZERS:
            values = set(map(get_name, values))  # A built-in's arguments do not affect its slots.
        if len(values) > 1:
            raise EusrError(
                f"`branch_from`: {source.directory} has {key}={stored[key]}, and this run "
                f"{requested[key]}. Start from its settings, in the flagfile {source.settings}."
            )
