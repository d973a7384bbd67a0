"""Table 1: each method's means on each set, as rows that every format of the table shares."""

import dataclasses
import statistics

import numpy as np

from eusr_tf.evaluation.score_file import COSTS
from eusr_tf.metrics.registry import get_metric
from eusr_tf.metrics.scorer import Values
from eusr_tf.reports.curves import CurvePoint, find_curve_points
from eusr_tf.reports.grouping import MethodScores, Sets
from eusr_tf.reports.published import PUBLISHED_BSD100, PUBLISHED_METRICS, is_published_setting
from eusr_tf.reports.tables import Cell


@dataclasses.dataclass(frozen=True)
class SummaryRow:
    name: str
    means: dict[str, float]
    deviations: dict[str, float] = dataclasses.field(
        default_factory=dict
    )  # Between the runs' means.
    costs: Values = dataclasses.field(default_factory=dict)
    run_count: int = 0  # A published row has none.
    image_count: int = 0
    coverage: dict[str, str] = dataclasses.field(default_factory=dict)  # Of each partial mean.
    better: dict[str, str] = dataclasses.field(default_factory=dict)  # As in the score file.
    curve: str | None = None  # The label of the perception curve that it lies on.
    perception: float = 0


Summary = dict[str, list[SummaryRow]]


def summarize_scores(sets: Sets, *, published: bool) -> Summary:
    """Return the rows of each of `sets`, best first. `published` adds the paper's rows."""
    summary = {}
    for set_name, methods in sets.items():
        points = find_curve_points(methods)
        rows = [_summarize_method(method, points.get(method.name)) for method in methods]
        common = set.intersection(*(set(row.means) for row in rows))
        key = next((m for m in ("pi", "niqe", "lpips_vgg", "dists", "rmse") if m in common), "psnr")
        if published and all(is_published_setting(run) for x in methods for run in x.runs):
            rows += _make_published_rows()
        sign = -1 if key == "psnr" else 1
        rows.sort(key=lambda x: (x.means.get(key) is None, sign * (x.means.get(key) or 0)))
        summary[set_name] = rows
    return summary


def _make_published_rows() -> list[SummaryRow]:
    rows = []
    for name, values in PUBLISHED_BSD100.items():
        means = zip(PUBLISHED_METRICS, values, strict=True)
        rows.append(SummaryRow(f"{name} (published)", {m: x for m, x in means if x is not None}))
    return rows


def _summarize_method(method: MethodScores, point: CurvePoint | None) -> SummaryRow:
    """Return the row of `method`, which lies at `point` if it is part of a curve."""
    run_count, image_count = len(method.runs), len(method.runs[0]["images"])
    deviations = {}
    coverage = {}
    for metric in method.metrics:
        means = method.get_run_means(metric)
        counts = (~np.isnan(method.get_values(metric))).sum(axis=1)
        if len(means) > 1:
            deviations[metric] = statistics.stdev(means)
        if len(means) < run_count:
            coverage[metric] = f"{len(means)} of {run_count} runs"
        elif 0 < counts.min() < image_count:
            coverage[metric] = str(counts.min())
    return SummaryRow(
        method.name,
        {metric: statistics.fmean(method.get_run_means(metric)) for metric in method.metrics},
        deviations,
        {key: method.compute_mean_cost(key) for key in COSTS},
        run_count,
        image_count,
        coverage,
        method.runs[0]["better"],
        *(point or ()),
    )


def make_summary_rows(summary: Summary, metrics: list[str], *, costs: bool) -> list[list[Cell]]:
    """Return a table of `metrics`, and optionally `costs`, with a row for each set and method."""
    rows = [(set_name, row) for set_name, group in summary.items() for row in group]
    columns: list[list[Cell]] = [
        ["Set", *(set_name for set_name, _ in rows)],
        ["Method", *(_format_title(row) for _, row in rows)],
    ]
    for metric in metrics:
        label = get_metric(metric).label
        columns.append([label, *(row.means.get(metric) for _, row in rows)])
        if any(metric in row.deviations for _, row in rows):
            columns.append([f"{label} SD", *(row.deviations.get(metric) for _, row in rows)])
    for key, label in COSTS.items() if costs else ():
        columns.append([label, *(row.costs.get(key) for _, row in rows)])
    columns.append(["Images", *(_format_coverage(row, metrics) for _, row in rows)])
    return [list(cells) for cells in zip(*columns, strict=True)]


def _format_title(row: SummaryRow) -> str:
    return row.name + (f" (mean of {row.run_count} runs)" if row.run_count > 1 else "")


def _format_coverage(row: SummaryRow, metrics: list[str]) -> str | None:
    coverage = ", ".join(
        f"{get_metric(m).label}: {row.coverage[m]}" for m in metrics if m in row.coverage
    )
    return f"{row.image_count}{f' ({coverage})' if coverage else ''}" if row.run_count else None
