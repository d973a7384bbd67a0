"""The names of the files in a run directory."""

from pathlib import Path

RUN_FIRST_LINE = "# eusr_tf run, format "  # The header of config.flags, before the version.
CHECKPOINT_VERSION = 3


class RunPaths:
    """The paths of the run in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.settings = directory / "config.flags"
        self.checkpoint = directory / "checkpoint.npz"
        self.generator = directory / "generator.npz"
        self.best = directory / "best.npz"
        self.start = directory / "start.npz"
        self.history = directory / "history.jsonl"
        self.tensorboard = directory / "tensorboard"
        self.last_good = directory / "last_good"
        self.lock = directory / ".lock"
        # Until the first checkpoint exists, this empty file shows that a run wrote the others.
        self.unsaved_marker = directory / ".eusr-unsaved-run"

    def get_snapshot(self, step: int) -> Path:
        """Return the path of the snapshot of `step`."""
        return self.directory / f"snapshot_{step:07d}.npz"

    def list_snapshots(self) -> list[Path]:
        """Return the paths of the existing snapshots."""
        return sorted(self.directory.glob("snapshot_" + "[0-9]" * 7 + "*.npz"))
