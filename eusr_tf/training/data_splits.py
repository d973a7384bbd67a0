"""Loads a run's training and validation pairs, and compares them with its checkpoint's."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from eusr_tf.data.loading import RECORDED_DIGEST_LENGTH, load_pairs
from eusr_tf.data.pairs import ImagePair
from eusr_tf.errors import EusrError
from eusr_tf.training.run_directory import TrainingRun
from eusr_tf.training.stored_settings import DATA_KEYS

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class DataSplits:
    training: list[ImagePair]
    validation: list[ImagePair]
    identity: dict[str, Any]  # Their digests, as the checkpoint stores them.


def load_data_splits(run: TrainingRun) -> DataSplits:
    """Return the pairs of `run`. A resumed run keeps its validation images."""
    config, scales = run.config, run.model.scales
    recorded = run.header.get("images") if run.is_resumed else None
    if recorded and run.header["settings"]["validation_data"] != run.settings["validation_data"]:
        recorded = recorded | {"validation": {}}
    training, validation = load_pairs(
        config.data,
        scales,
        config.patch_size,
        config.validation_images,
        hr=config.hr,
        lr=config.lr,
        validation_data=config.validation_data,
        recorded=recorded,
    )
    identity: dict[str, Any] = {
        "training": [pair.digest[:RECORDED_DIGEST_LENGTH] for pair in training],
        "validation": {pair.name: pair.digest[:RECORDED_DIGEST_LENGTH] for pair in validation},
    }
    has_overlap = not set(identity["training"]).isdisjoint(identity["validation"].values())
    if has_overlap and not config.validation_data:
        cause = "Too few images" if config.validation_images else "No held-out image"
        log.warning("%s: validation sees training images, so its scores are too good.", cause)
    if 1 in scales and not config.degrade and not any(1 in p.lr_file_scales for p in training):
        raise EusrError(
            "With `scales=1`, each input would equal its target. Choose a `damage`, or give "
            "degraded images of the same size with `hr` and `lr`."
        )
    if run.is_resumed:
        _check_same_images(run, identity)
    if config.drawings:
        from eusr_tf.data.synthetic import render_synthetic_pairs

        size = config.patch_size * max(scales)
        training = [*training, *render_synthetic_pairs(config.drawings, scales, size)]
    return DataSplits(training, validation, identity)


def _check_same_images(run: TrainingRun, identity: dict[str, Any]) -> None:
    """Raise EusrError unless every image that `run` has trained on is still in `identity`."""
    stored, directory = run.header["settings"], run.paths.directory
    if recorded := run.header.get("images"):
        present = {*identity["training"], *identity["validation"].values()}
        missing = set(recorded["training"]) - present
        reason = f"{len(missing)} of its training images are missing or changed" if missing else ""
    else:  # Format 1 identified its data by the path alone.
        has_moved = any(stored[key] != run.settings[key] for key in DATA_KEYS)
        is_other = has_moved and (stored["data"] == "div2k" or Path(stored["data"]).exists())
        reason = "it has another path" if is_other else ""
    if reason:
        source = " ".join(f"`{key}={stored[key]}`" for key in DATA_KEYS if stored[key])
        raise EusrError(
            f"{directory} was trained on other images, from {source}: {reason}. Give those to "
            f"resume it. To continue with these, add `branch_from={directory}` and choose another "
            "`run_dir`."
        )
    if recorded and recorded["training"] != identity["training"]:
        log.warning(
            "The training images have been added to or renamed (%d are new), so the patches "
            "differ from those of an uninterrupted run.",
            len(set(identity["training"]) - set(recorded["training"])),
        )
