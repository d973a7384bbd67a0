"""Groups score files by set and by method, and rejects those that are not comparable."""

import dataclasses
import functools
import logging
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from eusr_tf.errors import EusrError
from eusr_tf.evaluation.naming import PERCEPTION_SUFFIX
from eusr_tf.evaluation.score_file import Scores, get_model_identity, read_scores
from eusr_tf.metrics.registry import METRICS
from eusr_tf.metrics.scorer import compute_mean_score

log = logging.getLogger(__name__)

ScoreFile = tuple[Path, Scores]

# A run's default name ends in its seed, unless that is 0.
_SEED_SUFFIX = re.compile(rf"(?<=.)[-_ ]seed[-_ ]?\d+(?=$|/|{PERCEPTION_SUFFIX})")


@dataclasses.dataclass
class MethodScores:
    """One method on one set, from one run or several."""

    name: str
    paths: list[Path]
    runs: list[Scores]

    @functools.cached_property
    def metrics(self) -> list[str]:
        rows = (row for run in self.runs for row in (run["mean"], *run["images"].values()))
        names = dict.fromkeys(name for row in rows for name in row)
        return [name for name in names if self.get_run_means(name)]

    def get_values(self, metric: str) -> np.ndarray:
        """Return `metric` as [runs, images], in an order that all methods share, or NaN."""
        runs = [[run["images"][name] for _, name in list_image_ids(run)] for run in self.runs]
        return np.array([[image.get(metric) for image in images] for images in runs], float)

    def get_run_means(self, metric: str) -> list[float]:
        """Return each run's mean of `metric`. A set-level score such as FID has only a mean."""
        means = []
        for run in self.runs:
            mean = compute_mean_score(metric, run["images"].values())
            means.append(run["mean"].get(metric) if mean is None else mean)
        return [mean for mean in means if mean is not None]

    def compute_mean_cost(self, key: str) -> float | None:
        costs = [run[key] for run in self.runs if run[key] is not None]
        return statistics.mean(costs) if costs else None


Sets = dict[str, list[MethodScores]]


def list_image_ids(scores: Scores) -> list[tuple[str, str]]:
    """Return the sorted (ID, name) of each image in `scores`. The ID is the HR digest, if any."""
    return sorted((scores["sources"][name]["hr_pixels"] or name, name) for name in scores["images"])


def get_lr_digests(scores: Scores) -> tuple[str, ...] | None:
    """Return the LR digests in `scores`, or None for an SR directory or a file of version 1."""
    digests = [scores["sources"][name]["lr_pixels"] for _, name in list_image_ids(scores)]
    return tuple(sorted(digests)) if all(digests) else None


def get_lr_directories(scores: Scores) -> set[Path]:
    return {Path(source["lr"]).parent for source in scores["sources"].values() if source["lr"]}


def list_metrics(sets: Sets, extra_metrics: Sequence[str] = ()) -> list[str]:
    """Return the metrics in `sets` and `extra_metrics`, with the built-in metrics first."""
    names = [*(m for methods in sets.values() for x in methods for m in x.metrics), *extra_metrics]
    return list(dict.fromkeys([*(metric for metric in METRICS if metric in names), *names]))


def list_shared_methods(sets: Sets) -> list[str]:
    names = [[method.name for method in methods] for methods in sets.values()]
    return [name for name in names[0] if all(name in others for others in names)]


def group_score_files(paths: list[Path], *, average_runs: bool) -> Sets:
    """Return the score files at `paths` by set and method. `average_runs` groups seeds too."""
    files = [(path, read_scores(path)) for path in paths]
    first_path, protocol = files[0][0], files[0][1]["protocol"]
    by_images: dict[tuple[str, ...], list[ScoreFile]] = {}
    for path, scores in files:
        if scores["protocol"] != protocol:
            raise EusrError(
                f"{first_path} ({protocol}) and {path} ({scores['protocol']}) have different "
                "protocols. Score them with one, or compare them separately."
            )
        key = tuple(identity for identity, _ in list_image_ids(scores))
        by_images.setdefault(key, []).append((path, scores))

    sets: Sets = {}
    for same_images in by_images.values():
        for name, members in _group_by_lr_images(same_images):
            if name in sets:
                raise EusrError(
                    f"{sets[name][0].paths[0]} and {members[0][0]} are both called {name}, but "
                    "are of different images. Score both with the same --hr and --lr."
                )
            sets[name] = _group_by_method(members, average_runs)
    if not list_shared_methods(sets):
        listing = ", ".join(f"{methods[0].paths[0]} ({name})" for name, methods in sets.items())
        raise EusrError(
            f"{listing} are of different image sets. Score the methods with the same --hr and "
            "--lr. A table of several sets needs one method that is in all of them."
        )
    return sets


def _group_by_lr_images(files: list[ScoreFile]) -> list[tuple[str, list[ScoreFile]]]:
    """Return `files`, which share their HR images, as one named set for each set of LR images."""
    groups: dict[tuple[str, ...] | None, list[ScoreFile]] = {}
    for file in files:
        groups.setdefault(get_lr_digests(file[1]), []).append(file)
    files_without_lr = groups.pop(None, [])
    if len(groups) < 2:
        return [(files[0][1]["set"], files)]
    first_files = [members[0] for members in groups.values()]
    if files_without_lr:
        raise EusrError(
            f"{first_files[0][0]} and {first_files[1][0]} were scored on different LR images, and "
            f"{files_without_lr[0][0]} does not record its own. Compare them separately."
        )
    names = [scores["set"] for _, scores in first_files]
    for index, (_, scores) in enumerate(first_files):
        if [other["set"] for _, other in first_files].count(scores["set"]) > 1:
            directories = sorted(get_lr_directories(scores))
            names[index] += f" ({directories[0].name if directories else 'bicubic'})"
    return list(zip(names, groups.values(), strict=True))


def _group_by_method(files: list[ScoreFile], average_runs: bool) -> list[MethodScores]:
    """Return `files`, which are of one set, by method name. Each run counts once."""
    methods: dict[str, MethodScores] = {}
    for path, scores in files:
        name = _SEED_SUFFIX.sub("", scores["method"]) if average_runs else scores["method"]
        method = methods.setdefault(name, MethodScores(name, [], []))
        runs = zip(method.paths, method.runs, strict=True)
        if original := next((file for file in runs if _is_same_run(file[1], scores)), None):
            log.info("%s and %s are of the same run, which counts once.", original[0], path)
            _merge_scores(original[1], scores)
        elif method.runs and not average_runs:
            raise EusrError(
                f"{method.paths[0]} and {path} both contain '{name}'. Score them with different "
                "--name values, or pass `average_runs=True` if they are seeds of one method."
            )
        else:
            method.paths.append(path)
            method.runs.append(scores)
    return list(methods.values())


def _is_same_run(first: Scores, second: Scores) -> bool:
    """Return whether `first` and `second` have the same model digest, SR digests or scores."""
    identity = get_model_identity(first["recipe"])
    if identity and identity == get_model_identity(second["recipe"]):
        return True
    digests, other_digests = (
        [run["sources"][name]["sr_pixels"] for _, name in list_image_ids(run)]
        for run in (first, second)
    )
    if all(digests) and all(other_digests):
        return digests == other_digests
    return (first["images"], first["mean"]) == (second["images"], second["mean"])


def _merge_scores(run: Scores, duplicate: Scores) -> None:
    """Add to `run` the metrics that only `duplicate` has."""
    rows = [(run["mean"], duplicate["mean"]), (run["better"], duplicate["better"])]
    for (_, name), (_, other_name) in zip(
        list_image_ids(run), list_image_ids(duplicate), strict=True
    ):
        rows.append((run["images"][name], duplicate["images"][other_name]))
    for row, other_row in rows:
        row.update({key: value for key, value in other_row.items() if row.get(key) is None})
