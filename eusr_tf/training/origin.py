"""The digests of the weights that a run started from, which a resuming command must match."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from eusr_tf.errors import EusrError
from eusr_tf.model_io.loading import open_generator
from eusr_tf.model_io.model_file import ModelFile
from eusr_tf.storage.archive import Arrays, read_archive
from eusr_tf.storage.digests import compute_array_digest
from eusr_tf.storage.run_paths import CHECKPOINT_VERSION, RunPaths
from eusr_tf.training.stored_settings import get_run_paths


def compute_weights_digest(weights: Arrays) -> str:
    """Return the digest of the values in `weights`, whatever dtype a file stored them in."""
    return compute_array_digest(weights[name].astype(np.float32) for name in sorted(weights))


def describe_branch_source(source: RunPaths) -> dict[str, Any]:
    """Return the entries of a branch's "origin" that identify the checkpoint of `source`."""
    header, arrays = read_archive(source.checkpoint, "checkpoint", CHECKPOINT_VERSION)
    return {"branch_digest": compute_weights_digest(arrays), "branch_step": header["step"]}


def check_init_from(
    init_from: str,
    start: ModelFile | None,
    run: RunPaths,
    header: dict[str, Any],
    plugins: Sequence[str],
) -> None:
    """Raise EusrError unless `run`, which has `start` and `header`, started from `init_from`.

    The recorded path is also accepted if it is gone, or is a run that has been trained further.
    """
    is_recorded_path = init_from == header["settings"]["init_from"]
    try:
        requested = open_generator(init_from, "`init_from`", plugins)
    except EusrError:
        if is_recorded_path:
            return
        raise
    digest = header.get("origin", {}).get("init_digest")
    if compute_weights_digest(requested.weights) == digest:
        return
    if start is None:  # The run started from random weights, or start.npz was deleted.
        is_same = is_recorded_path and not digest
    else:
        is_run = get_run_paths(init_from).checkpoint.exists()
        has_advanced = is_run and requested.notes.get("step", 0) > start.notes.get("step", 0)
        is_same = (is_recorded_path and has_advanced) or _has_same_weights(requested, start)
    if not is_same:
        raise EusrError(
            f"{run.directory} did not start from the weights in `init_from={init_from}`. To start "
            "from those, choose a new `run_dir`, without `branch_from`. To continue from its "
            f"checkpoint, pass `init_from={run.start if start else ''}`."
        )


def _has_same_weights(requested: ModelFile, start: ModelFile) -> bool:
    """Return whether `requested` has the weights of `start`, besides any other scales' branches."""
    if set(start.config.scales) <= set(requested.config.scales):
        requested = requested.with_scales(start.config.scales)
    return compute_weights_digest(requested.weights) == compute_weights_digest(start.weights)


def check_branch_source(requested: RunPaths, run: RunPaths, header: dict[str, Any]) -> None:
    """Raise EusrError unless `run`, whose checkpoint has `header`, branched from `requested`.

    The recorded path is also accepted if that run has since been trained further or deleted.
    """
    origin = header.get("origin", {})
    is_recorded_path = str(requested.directory) == header["settings"]["branch_from"]
    if not requested.checkpoint.is_file() or "branch_digest" not in origin:
        is_same = is_recorded_path
    else:
        actual = describe_branch_source(requested)
        has_advanced = is_recorded_path and actual["branch_step"] > origin["branch_step"]
        is_same = has_advanced or actual["branch_digest"] == origin["branch_digest"]
    if not is_same:
        raise EusrError(
            f"{run.directory} already exists, and did not branch from the weights in "
            f"{requested.directory}. Choose another `run_dir`, or resume it with `branch_from=`."
        )
