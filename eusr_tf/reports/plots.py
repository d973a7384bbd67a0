"""The perception-distortion plot, and the plot of PSNR against model size and FLOPs."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from eusr_tf.evaluation.score_file import COSTS
from eusr_tf.metrics.registry import get_metric
from eusr_tf.reports.figures import escape_text
from eusr_tf.reports.summary import SummaryRow

type Series = dict[str, list[SummaryRow]]  # A legend label, and its point or curve.

_MARKERS = "osD^vP*X"
_PIRM_RMSE_LIMITS = (11.5, 12.5, 16.0)  # They apply to the PIRM images only.
_PUBLISHED_COLOR = "0.35"
_COST_KEYS = ("parameters", "flops_per_lr_pixel")


def group_series(rows: Sequence[SummaryRow]) -> Series:
    """Return the measured `rows` by legend label, with each curve sorted by perception."""
    series: Series = {}
    for row in sorted((row for row in rows if row.run_count), key=lambda row: row.perception):
        series.setdefault(row.curve or row.name, []).append(row)
    return series


def select_axes(rows: Sequence[SummaryRow], metrics: list[str]) -> tuple[list[str], list[str]]:
    """Return the distortion and the perception `metrics` that all the measured `rows` have."""
    shared = [m for m in metrics if all(m in row.means for row in rows if row.run_count)]
    no_reference: list[str] = [metric for metric in ("pi", "niqe") if metric in shared]
    learned: list[str] = [metric for metric in ("lpips_vgg", "dists") if metric in shared]
    return [metric for metric in ("rmse", "psnr") if metric in shared], no_reference[:1] + learned


def plot_tradeoff(
    set_name: str, rows: list[SummaryRow], x_metrics: list[str], y_metric: str, labels: list[str]
) -> Figure:
    """Return `y_metric` of `rows` against each of `x_metrics`, in one panel for each.

    The index of a series in `labels` selects its style, so that it is the same in every plot.
    """
    figure, panels = _make_panels(set_name, len(x_metrics))
    for axes, x_metric in zip(panels, x_metrics, strict=True):
        for label, points in group_series(rows).items():
            _draw_series(axes, points, x_metric, y_metric, _get_style(label, labels))
        for row in rows:
            if not row.run_count and y_metric in row.means:
                _draw_published_row(axes, row, x_metric, y_metric)
        if x_metric == "rmse" and "pirm" in set_name.lower():
            _draw_pirm_regions(axes)
        axes.set_xlabel(_format_axis_label(x_metric))
    return _finish_figure(figure, y_metric)


def select_costs(rows: Sequence[SummaryRow]) -> list[str]:
    """Return the keys of the costs that are positive for some of `rows` that have a PSNR."""
    scored = [row for row in rows if "psnr" in row.means]
    return [key for key in _COST_KEYS if any(row.costs.get(key) for row in scored)]


def plot_costs(set_name: str, rows: list[SummaryRow], labels: list[str]) -> Figure:
    """Return the PSNR of `rows` against parameters and FLOPs. Interpolation is drawn as a line."""
    keys = select_costs(rows)
    figure, panels = _make_panels(set_name, len(keys))
    for axes, key in zip(panels, keys, strict=True):
        for label, points in group_series([row for row in rows if "psnr" in row.means]).items():
            style = _get_style(label, labels)
            if points[0].costs["parameters"] == 0:
                del style["marker"]
                axes.axhline(points[0].means["psnr"], linestyle="--", **style)
            elif all(row.costs[key] for row in points):
                _draw_series(axes, points, key, "psnr", style)
        axes.set(xlabel=COSTS[key], xscale="log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.xaxis.set_minor_formatter(NullFormatter())
        low, high = axes.dataLim.intervalx
        axes.set_xlim(low / 2, high * 2)
    return _finish_figure(figure, "psnr")


def _make_panels(set_name: str, panel_count: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(2.6 + 4.8 * panel_count, 4.8), layout="constrained")
    panels = list(figure.subplots(1, panel_count, sharey=True, squeeze=False).flat)
    for axes in panels:
        axes.set_title(escape_text(set_name))
        axes.margins(x=0.16, y=0.08)
        axes.grid(alpha=0.3)
    return figure, panels


def _finish_figure(figure: Figure, y_metric: str) -> Figure:
    """Return `figure` with the axis label of `y_metric`, and one legend for all panels."""
    figure.axes[0].set_ylabel(_format_axis_label(y_metric))
    handles: dict[str, Any] = {}
    for axes in figure.axes:
        handles |= {label: x for x, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(list(handles.values()), list(handles), loc="outside right upper", frameon=False)
    return figure


def _format_axis_label(name: str) -> str:
    metric = get_metric(name)
    return f"{metric.label} ({metric.better} is better)"


def _get_style(label: str, labels: list[str]) -> dict[str, Any]:
    """Return the Matplotlib properties of the series `label`, from its index in `labels`."""
    index = labels.index(label)
    return {
        "marker": _MARKERS[index % len(_MARKERS)],
        "color": f"C{index % 10}",
        "label": f" {escape_text(label)}",  # Legends omit a label that starts with an underscore.
    }


def _draw_series(
    axes: Axes, rows: list[SummaryRow], x_key: str, y_metric: str, style: dict[str, Any]
) -> None:
    """Draw `rows` as one point or one curve. `x_key` is the name of a metric or of a cost."""
    points = [(row.costs.get(x_key) or row.means[x_key], row.means[y_metric]) for row in rows]
    is_curve = len(rows) > 1
    line = {"markersize": 5} if is_curve else {"markersize": 8, "linestyle": ""}
    axes.plot(*zip(*points, strict=True), **line, **style)
    for row, point in zip(rows, points, strict=True):
        if row.deviations:
            x_error, y_error = row.deviations.get(x_key), row.deviations.get(y_metric)
            axes.errorbar(*point, xerr=x_error, yerr=y_error, color=style["color"], capsize=3)
        if is_curve and row.perception:  # Curves from one starting model share the point 0.
            _draw_point_label(
                axes,
                f"{row.perception:g}",
                point,
                style["color"],
                (-5 if x_key == "psnr" else 5, 3),
            )


def _draw_published_row(axes: Axes, row: SummaryRow, x_metric: str, y_metric: str) -> None:
    """Draw `row` as a labeled hollow marker, or as a horizontal line if it lacks `x_metric`."""
    x, y = row.means.get(x_metric), row.means[y_metric]
    if x is None:
        axes.axhline(y, color=_PUBLISHED_COLOR, linestyle=":", label=f" {row.name}")
        return
    axes.plot(x, y, "o", color=_PUBLISHED_COLOR, fillstyle="none", label=" Published")
    offset = (6 if x_metric == "psnr" else -6, -2)  # Toward lower distortion, away from curves.
    _draw_point_label(axes, row.name.removesuffix(" (published)"), (x, y), _PUBLISHED_COLOR, offset)


def _draw_point_label(
    axes: Axes, text: str, point: Any, color: str, offset: tuple[int, int]
) -> None:
    """Write `text` at `offset` typographic points from `point`."""
    alignment = "right" if offset[0] < 0 else "left"
    axes.annotate(
        text, point, offset, textcoords="offset points", ha=alignment, color=color, fontsize=7
    )


def _draw_pirm_regions(axes: Axes) -> None:
    transform = axes.get_xaxis_transform()
    for number, limit in enumerate(_PIRM_RMSE_LIMITS, 1):
        axes.axvline(limit, color="gray", linestyle="--", linewidth=1)
        text = f"Region {number} "
        axes.text(limit, 0.98, text, ha="right", va="top", rotation=90, transform=transform)
