"""Table 1 in LaTeX, as papers print it: a row for each method, and columns for each set."""

from eusr_tf.metrics.registry import get_metric
from eusr_tf.reports.summary import Summary, SummaryRow
from eusr_tf.reports.tables import escape_latex, format_latex_row, format_latex_tabular

_ARROWS = {"lower": r"\,$\downarrow$", "higher": r"\,$\uparrow$", None: ""}
_MISSING = "--"
_PARTIAL = r"$^\dagger$"


def format_paper_table(summary: Summary, metrics: list[str], *, costs: bool) -> str:
    """Return `metrics`, and optionally `costs`, of `summary` as a LaTeX tabular."""
    first_rows: dict[str, SummaryRow] = {}
    for row in (row for rows in summary.values() for row in rows):
        first_rows.setdefault(row.name, row)
    names = sorted(first_rows, key=lambda name: not first_rows[name].run_count)  # Published last.

    columns = [["Method", *(_format_title(first_rows[name]) for name in names)]]
    if costs:
        for key, label in (("parameters", "Params"), ("flops_per_lr_pixel", "FLOPs/px")):
            columns.append(
                [label, *(_format_count(first_rows[name].costs.get(key)) for name in names)]
            )
    columns = _drop_empty_columns(columns)
    spans, rules = [""] * len(columns), []
    for set_name, rows in summary.items():
        by_name, first_column = {row.name: row for row in rows}, len(columns) + 1
        set_rows = [by_name.get(name, SummaryRow(name, {})) for name in names]
        columns += [_format_metric_column(metric, set_rows) for metric in metrics]
        if costs:
            seconds = (row.costs.get("seconds_per_image") for row in set_rows)
            cells = [
                _MISSING if value is None else _format_number(value, None, 2) for value in seconds
            ]
            columns.append(["Time (s)", *cells])
        columns = _drop_empty_columns(columns)
        if len(columns) < first_column:
            continue
        width = len(columns) - first_column + 1
        spans.append(rf"\multicolumn{{{width}}}{{c}}{{{escape_latex(set_name)}}}")
        rules.append(rf"\cmidrule(lr){{{first_column}-{len(columns)}}}")

    heading, *body = (format_latex_row(cells) for cells in zip(*columns, strict=True))
    has_partial_means = any(_PARTIAL in text for text in body)
    measured_count = sum(bool(row.run_count) for row in first_rows.values())
    if measured_count < len(names):
        body.insert(measured_count, r"\midrule")
    if has_partial_means:
        note = rf"\footnotesize {_PARTIAL}Some images or runs lack this score."
        body += [r"\midrule", format_latex_row([rf"\multicolumn{{{len(columns)}}}{{l}}{{{note}}}"])]
    headings = [format_latex_row(spans), " ".join(rules), heading]
    return format_latex_tabular("l" + "c" * (len(columns) - 1), headings, body)


def _drop_empty_columns(columns: list[list[str]]) -> list[list[str]]:
    return [cells for cells in columns if set(cells[1:]) != {_MISSING}]


def _format_title(row: SummaryRow) -> str:
    return escape_latex(row.name) + (f" ({row.run_count} runs)" if row.run_count > 1 else "")


def _format_metric_column(metric: str, rows: list[SummaryRow]) -> list[str]:
    """Return the heading and cells of `metric`. Those that print as the best score are bold."""
    label, built_in_direction, digits, *_ = get_metric(metric)
    better = next((row.better[metric] for row in rows if metric in row.better), built_in_direction)
    means = [mean for row in rows if row.run_count and (mean := row.means.get(metric)) is not None]
    best = None
    if better and len(means) > 1:
        best = _format_number(min(means) if better == "lower" else max(means), digits)

    def format_cell(row: SummaryRow) -> str:
        mean, deviation = row.means.get(metric), row.deviations.get(metric)
        if mean is None:
            return _MISSING
        text = _format_number(mean, digits)
        if row.run_count and text == best:
            text = rf"\textbf{{{text}}}"
        if deviation is not None:
            text += rf"{{\scriptsize\,$\pm$\,{_format_number(deviation, digits, 2)}}}"
        return text + (_PARTIAL if metric in row.coverage else "")

    return [escape_latex(label) + _ARROWS[better], *map(format_cell, rows)]


def _format_number(value: float, decimals: int | None, significant: int = 4) -> str:
    if decimals is None:
        exponent = int(f"{value:.{significant - 1}e}".partition("e")[2])
        decimals = max(significant - 1 - exponent, 0)
    return f"{value:.{decimals}f}".replace("-", "$-$")


def _format_count(value: float | None) -> str:
    if value is None:
        return _MISSING
    for unit, size in (("G", 1e9), ("M", 1e6), ("K", 1e3)):
        if value >= size:
            return rf"{_format_number(value / size, None, 3)}\,{unit}"
    return f"{value:.0f}"
