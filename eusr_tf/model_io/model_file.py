"""Finds, reads, writes and blends generator files, without TensorFlow."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from eusr_tf.config import ModelConfig
from eusr_tf.errors import EusrError
from eusr_tf.specs import parse_spec
from eusr_tf.storage.archive import Arrays, read_archive, write_archive
from eusr_tf.storage.digests import compute_array_digest
from eusr_tf.storage.run_paths import RunPaths

VERSION = 3  # Version 2 renamed the PReLU weights, and version 3 allows arguments in "model".

# Each file of eusr_tf/weights, and the models that `perception` 0 and 1 then stand for.
BUNDLED: dict[str, tuple[str, str] | None] = {
    "photo": None,
    "sharp": ("psnr", "sharp"),
    "pcl": ("psnr", "pcl"),
    "psnr": ("psnr", "pcl"),
}
DEFAULT_MODEL = "photo"
DEFAULT_PERCEPTION_MODEL = "pcl"  # The default if `perception` is given.


@dataclasses.dataclass(frozen=True)
class ModelFile:
    """A generator's config and weights."""

    config: ModelConfig
    weights: Arrays
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)  # Such as the training step.
    source: str = "the generator"  # For messages.
    # The digest of the PyTorch file that it was converted from, which output images record.
    file_digest: str | None = None

    def write(self, path: Path) -> None:
        """Write the generator file `path` atomically."""
        header = {"config": self.config.to_header(), "notes": self.notes}
        write_archive(path, "generator", VERSION, header, self.weights)

    def compute_digest(self) -> str:
        """Return the digest of the config and weights. Output images and score files store it."""
        settings = ", ".join(f"{key}={value!r}" for key, value in self.config.to_header().items())
        arrays = (self.weights[name] for name in sorted(self.weights))
        return compute_array_digest(arrays, f"ModelConfig({settings})")

    def with_scales(self, scales: tuple[int, ...]) -> ModelFile:
        """Return a copy without the other scales' branches, whose weights are named x2_*, ..."""
        removed_prefixes = tuple(f"x{scale}_" for scale in set(self.config.scales) - set(scales))
        weights = {
            name: value
            for name, value in self.weights.items()
            if not name.startswith(removed_prefixes)
        }
        config = dataclasses.replace(self.config, scales=scales)
        return dataclasses.replace(self, config=config, weights=weights)

    def validate_weights(self) -> ModelFile:
        """Return `self`, or raise if a weight is not finite or the config needs more weights."""
        for name, value in self.weights.items():
            is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "fiub"
            if not is_numeric or not np.isfinite(value).all():
                raise EusrError(
                    f"{self.source}: the weight {name} is not finite. Use another copy."
                )
        weight_count = sum(value.size for value in self.weights.values())
        check_weight_count(self.config, weight_count, self.source)
        return self


def check_weight_count(config: ModelConfig, weight_count: int, source: str | Path) -> None:
    """Raise if `config` needs more than `weight_count` weights, before its network is built."""
    if weight_count < config.get_min_weight_count():
        raise EusrError(
            f"{source} has too few weights for the network that it describes. Use another copy."
        )


def find_model(model: str | Path, flag: str = "`model`") -> Path:
    """Return the file of `model`: a bundled name, a run directory or a path.

    A bundled name has precedence: write ./photo for a directory. `flag` labels any error.
    """
    if isinstance(model, str) and model.lower() in BUNDLED:
        return Path(__file__).parents[1] / "weights" / f"{model.lower()}.npz"
    path = Path(os.path.expanduser(model))
    if path.is_dir():
        path = RunPaths(path).generator
    if not path.is_file():
        raise EusrError(
            f"{flag}: there is no {path}. Give a run that has reached a checkpoint, "
            f"a model file, or one of: {', '.join(BUNDLED)}."
        )
    return path


def read_model(model: str | Path, flag: str = "`model`", plugins: Sequence[str] = ()) -> ModelFile:
    """Read the generator file of `model`. It may name a plugin only if `plugins` allows that."""
    path = find_model(model, flag)
    header, weights = read_archive(path, "generator", VERSION)
    try:
        config, notes = ModelConfig(**header["config"]), dict(header["notes"])
    except (KeyError, TypeError, ValueError, AttributeError, EusrError) as error:
        raise EusrError(
            f"{path} describes no known generator ({error}). Use another copy."
        ) from error
    module = config.name.rpartition(".")[0]
    if module and not {module, config.name} & {parse_spec(p, "`plugins`").name for p in plugins}:
        raise make_plugin_error(path, config.name, module)
    model_file = ModelFile(config, weights, notes, str(path)).validate_weights()
    if header["version"] == 1:
        return dataclasses.replace(model_file, weights=from_format_1(weights))
    return model_file


def make_plugin_error(path: Path, class_name: str, module: str) -> EusrError:
    """Return the error for the file `path`, whose class is in a `module` that was not allowed."""
    return EusrError(
        f"{path} needs the class {class_name}, and a model file is never allowed to import code. "
        f"If you trust its module, add `plugins={module}`."
    )


def from_format_1(arrays: Arrays) -> Arrays:
    """Return `arrays` with each PReLU's one-dimensional `slope` converted to Keras's `alpha`."""
    return {
        name.replace("/slope", "/alpha"): value.reshape(-1, 1, 1) if "/slope" in name else value
        for name, value in arrays.items()
    }


def blend_models(start: ModelFile, end: ModelFile, fraction: float) -> ModelFile:
    """Return the generator with the weights `(1 - fraction) * start + fraction * end`."""
    start = start.with_scales(end.config.scales)
    if _describe_architecture(start) != _describe_architecture(end):
        raise EusrError(
            f"{start.source} and {end.source} differ in shape, so they cannot be blended. Restore "
            "the run that the second one started from."
        )
    weights = {
        name: (1 - fraction) * start.weights[name].astype(np.float32)
        + fraction * value.astype(np.float32)
        for name, value in end.weights.items()
    }
    return dataclasses.replace(end, weights=weights, file_digest=None)


def _describe_architecture(model_file: ModelFile) -> tuple[dict[str, Any], ...]:
    """Return the settings and weight shapes, without `initializer`, which only affects step 0."""
    config = model_file.config
    return (
        config.to_header() | {"model": config.name},
        config.arguments | {"initializer": None},
        {name: value.shape for name, value in model_file.weights.items()},
    )
