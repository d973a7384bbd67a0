"""The JSON file of a set's scores. In memory its paths are absolute; on disk they are not."""

import contextlib
import copy
import json
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

from eusr_tf.errors import EusrError
from eusr_tf.storage.downloads import get_assets_directory
from eusr_tf.storage.files import STANDARD_STREAM, FilePermissions, is_stream, open_atomically

FORMAT = "eusr_tf scores"
# Version 2 had no `bit_depth` or `better`, and its recipe had no digest, denoise or preserve_tone.
# Version 1 also had absolute paths, and no costs or digests of the LR images.
VERSION = 3
ROLES = ("hr", "lr", "sr")
COSTS = {  # Each key, and its label in tables.
    "parameters": "Parameters",
    "flops_per_lr_pixel": "FLOPs per LR pixel",
    "seconds_per_image": "Seconds per image",
}

type Scores = dict[str, Any]
type Recipe = dict[str, Any]  # A model and its settings, with which `compare` can run it again.

# The settings that were in effect in the versions that did not store them.
_RECIPE_DEFAULTS = {
    "self_ensemble": False,
    "perception": None,
    "denoise": 1,
    "preserve_tone": False,
    "fast_path": True,
}
_ASSETS = "$EUSR_ASSETS"


def get_model_identity(recipe: Recipe | None) -> Recipe | None:
    """Return the part of `recipe` that determines the output, or None without a model digest."""
    if not recipe or not recipe["digest"]:
        return None
    return {key: value for key, value in recipe.items() if key not in ("model", "fast_path")}


def write_scores(
    path: Path, scores: Scores, *, permissions: FilePermissions | None, replace: bool
) -> None:
    """Write `scores` through `open_atomically`, with paths that are relative to `path`."""
    directory, anchors = _get_base_directory(path), _get_anchors()

    def to_relative(text: str) -> str:
        target = Path(text)
        for name, anchor in anchors.items():
            if target.is_relative_to(anchor) and not directory.is_relative_to(anchor):
                return f"{name}/{target.relative_to(anchor).as_posix()}"
        with contextlib.suppress(ValueError):  # Windows has no path from one drive to another.
            relative = PurePath(os.path.relpath(target, directory)).as_posix()
            return relative if relative.startswith("../") else f"./{relative}"
        return text

    stored = _convert_paths(scores, to_relative)
    stored["unavailable"] = {
        metric: reason.replace(str(get_assets_directory()), _ASSETS)
        for metric, reason in scores["unavailable"].items()
    }
    with open_atomically(path, permissions=permissions, replace=replace) as file:
        file.write(json.dumps(stored, indent=1, allow_nan=False).encode() + b"\n")


def read_scores(path: Path) -> Scores:
    """Return the scores in `path`, of any version. A missing path, digest or cost is None."""
    directory, anchors = _get_base_directory(path), _get_anchors()

    def to_absolute(text: str) -> str:
        first, _, rest = text.partition("/")
        return os.path.normpath(anchors[first] / rest if first in anchors else directory / text)

    try:
        content = sys.stdin.buffer.read() if path == STANDARD_STREAM else path.read_bytes()
        return _convert_paths(_validate_scores(json.loads(content), path), to_absolute)
    except OSError as error:
        raise EusrError(f"{path} cannot be read ({error.strerror}). Check the path.") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise EusrError(
            f"{path} is not a score file ({reason}). Make one with `eusr evaluate --output`."
        ) from error


def _get_base_directory(path: Path) -> Path:
    """Return the directory that the paths inside the score file `path` are relative to."""
    return Path.cwd().resolve() if is_stream(path) else path.resolve().parent


def _get_anchors() -> dict[str, Path]:
    """Return the machine-specific directories, whose paths may contain a user name, by alias."""
    return {_ASSETS: get_assets_directory().resolve(), "~": Path(os.path.expanduser("~")).resolve()}


def _convert_paths(scores: Scores, convert: Callable[[str], str]) -> Scores:
    scores = copy.deepcopy(scores)
    for source in scores["sources"].values():
        source |= {role: convert(source[role]) for role in ROLES if source[role]}
    recipe = scores["recipe"]
    # A built-in name or a URL is not a path.
    if recipe and not recipe["model"].isidentifier() and "://" not in recipe["model"]:
        recipe["model"] = convert(recipe["model"])
    return scores


def _validate_scores(scores: Any, path: Path) -> Scores:
    """Return `scores`, the JSON in `path`, with defaults for the keys that old versions lack."""
    if scores["format"] != FORMAT:
        raise ValueError(f"its format is '{scores['format']}'")
    if scores["version"] > VERSION:
        raise EusrError(f"{path} was written by a newer eusr_tf. Upgrade to open it.")
    has_names = all(isinstance(scores[key], str) for key in ("method", "set", "protocol"))
    if not has_names or not scores["images"]:
        raise ValueError("it has no images, or no names")
    scores = dict.fromkeys(("scale", *COSTS)) | {"mean": {}, "better": {}} | scores
    if not set(scores["better"].values()) <= {"lower", "higher"}:
        raise ValueError("'better' has a value other than 'lower' and 'higher'")
    numbers = [*scores["images"].items(), ("the mean", scores["mean"])]
    for name, values in [*numbers, ("the cost", {key: scores[key] for key in COSTS})]:
        for key, value in values.items():
            if value is not None and not (type(value) in (int, float) and math.isfinite(value)):
                raise ValueError(f"'{key}' of {name} is not a number")
    empty_source = dict.fromkeys((*ROLES, *(f"{role}_pixels" for role in ROLES)))
    scores["sources"] = {name: empty_source | scores["sources"][name] for name in scores["images"]}
    for source in scores["sources"].values():
        if not all(isinstance(source[key], str | None) for key in empty_source):
            raise ValueError("it has a path or a digest that is not text")
    recipe = scores.get("recipe")
    scores["recipe"] = None
    if recipe and recipe.get("model") and recipe.get("scale"):
        digest = "bicubic" if recipe["model"] == "bicubic" else None
        scores["recipe"] = _RECIPE_DEFAULTS | {"digest": digest} | recipe
        if not isinstance(scores["recipe"]["perception"], int | float | None):
            raise ValueError("'perception' is not a number")
    return scores
