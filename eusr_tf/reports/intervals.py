"""Differences between methods, with 95% intervals that cover the images and the seeds."""

import math

import numpy as np
from scipy import stats

from eusr_tf.errors import EusrError
from eusr_tf.metrics.registry import get_metric
from eusr_tf.reports.grouping import (
    MethodScores,
    Sets,
    get_lr_digests,
    get_lr_directories,
    list_shared_methods,
)
from eusr_tf.reports.tables import Cell

_RESAMPLES = 10_000
_BATCH_VALUES = 2**20


def compute_paired_interval(
    metric: str, values: np.ndarray, baseline_values: np.ndarray
) -> tuple[float, float, float]:
    """Return the mean of `values` minus that of `baseline_values`, and its interval's bounds.

    Each array is [images] or [runs, images]. A paired bootstrap gives the margin for the images.
    Welch's interval gives that for the seeds, whose bootstrap would be far too narrow. The two
    margins add in quadrature.
    """
    power = 2 if metric == "rmse" else 1
    arrays = [np.atleast_2d(array) ** power for array in (values, baseline_values)]
    images = np.arange(arrays[0].shape[1])

    def compute_run_means(indices: np.ndarray) -> list[np.ndarray]:
        return [array[:, indices].mean(axis=-1) ** (1 / power) for array in arrays]

    def compute_difference(indices: np.ndarray, axis: int = -1) -> np.ndarray:
        first, second = compute_run_means(indices)
        return first.mean(axis=0) - second.mean(axis=0)

    low, high = stats.bootstrap(
        [images],
        compute_difference,
        n_resamples=_RESAMPLES,
        batch=max(1, _BATCH_VALUES // arrays[0].size),
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    mean, margin = (
        float(compute_difference(images)),
        _compute_seed_margin(compute_run_means(images)),
    )
    return mean, mean - math.hypot(mean - low, margin), mean + math.hypot(high - mean, margin)


def _compute_seed_margin(means: list[np.ndarray]) -> float:
    """Return the half-width of Welch's interval, for the run `means` of two methods."""
    parts = [(runs.var(ddof=1) / len(runs), len(runs) - 1) for runs in means if len(runs) > 1]
    variance = sum(part for part, _ in parts)
    if not variance:
        return 0.0
    degrees_of_freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts)
    return float(stats.t.ppf(0.975, degrees_of_freedom) * math.sqrt(variance))


def make_difference_rows(sets: Sets, metrics: list[str], baseline: str | None) -> list[list[Cell]]:
    """Return rows of each method minus `baseline`, by default the first method in all `sets`."""
    shared = list_shared_methods(sets)
    if baseline is not None and baseline not in shared:
        raise EusrError(
            f"`baseline={baseline}` is not a method of every set. Choose from {', '.join(shared)}."
        )
    baseline = baseline or shared[0]
    heading = ["Set", "Method", "Baseline", "Metric", "Difference", "95% from", "95% to"]
    rows: list[list[Cell]] = [[*heading, "Excludes 0", "Caution"]]
    for set_name, methods in sets.items():
        reference = next(method for method in methods if method.name == baseline)
        for method in (method for method in methods if method is not reference):
            caution = _get_caution(method, reference)
            for metric in metrics:
                arrays = method.get_values(metric), reference.get_values(metric)
                complete = ~np.isnan(np.vstack(arrays)).any(axis=0)
                if complete.sum() < 2:
                    continue
                mean, low, high = compute_paired_interval(metric, *(x[:, complete] for x in arrays))
                names = [set_name, method.name, baseline, get_metric(metric).label]
                rows.append([*names, mean, low, high, "yes" if low * high > 0 else "no", caution])
    return rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows]


def _get_caution(method: MethodScores, reference: MethodScores) -> str:
    """Return why `method` and `reference` may have had different inputs, or an empty string."""
    runs = [*method.runs, *reference.runs]
    if all(map(get_lr_digests, runs)):
        return ""
    if not all(source["hr_pixels"] for source in runs[0]["sources"].values()):
        return "paired by name alone"
    inputs = [get_lr_directories(run) for run in runs if run["recipe"] or get_lr_directories(run)]
    has_same_inputs = all(directories == inputs[0] for directories in inputs)
    return "" if has_same_inputs else "different LR directories"
