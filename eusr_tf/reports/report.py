"""What `compare` prints and writes: the tables and the figures of a group of score files."""

import functools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from eusr_tf.errors import EusrError
from eusr_tf.evaluation.naming import make_file_names
from eusr_tf.evaluation.score_file import ROLES
from eusr_tf.formatting import format_list
from eusr_tf.reports import tables
from eusr_tf.reports.directory import ReportDirectory
from eusr_tf.reports.grouping import Sets, list_metrics
from eusr_tf.reports.intervals import make_difference_rows
from eusr_tf.reports.paper_table import format_paper_table
from eusr_tf.reports.published import PUBLISHED_METRICS
from eusr_tf.reports.summary import make_summary_rows, summarize_scores

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)


class _Crop(NamedTuple):
    set_name: str
    image_name: str
    box: tuple[int, ...] | None  # Left, top and size.


class _PlannedFigure(NamedTuple):
    title: str
    draw: Callable[[], Figure]
    image_paths: Sequence[Path] = ()  # The files whose pixels it shows.


class Report:
    """The report on `sets`. The keyword arguments are the flags of `eusr compare`."""

    def __init__(
        self,
        sets: Sets,
        *,
        metrics: Sequence[str],
        costs: bool,
        baseline: str | None,
        published: bool,
        crops: Sequence[str],
    ) -> None:
        self._sets, self._shows_costs = sets, costs
        self._methods = [method for methods in sets.values() for method in methods]
        self._summary = summarize_scores(sets, published=published)
        has_published = any(not row.run_count for rows in self._summary.values() for row in rows)
        if published and not has_published:
            log.warning(
                "`published` adds no rows. They apply to all 100 images of BSD100, with bicubic "
                "x4 inputs, under the paper's protocol."
            )
        available = list_metrics(sets, PUBLISHED_METRICS if has_published else ())
        self._metrics = _select_metrics(metrics, available)
        self._crops = _parse_crops(crops, sets)
        self._tables = {"table": make_summary_rows(self._summary, self._metrics, costs=costs)}
        if len(rows := make_difference_rows(sets, self._metrics, baseline)) > 1:
            self._tables["differences"] = rows

    def format_text(self) -> str:
        """Return the tables and the protocol, for a terminal."""
        protocol = f"Protocol: {tables.to_printable(self._methods[0].runs[0]['protocol'])}."
        return "\n".join([*map(tables.format_text_table, self._tables.values()), protocol])

    def write_files(self, path: Path, plugins: Sequence[str], *, overwrite: bool) -> None:
        """Write the tables and figures in the directory `path`. Crops may need `plugins`."""
        from eusr_tf.reports.figures import FIGURE_FORMATS, render_figure  # A slow import.

        texts = {
            f"{name}{suffix}": format_table(rows)
            for name, rows in self._tables.items()
            for suffix, format_table in tables.FORMATTERS.items()
        }
        texts["table.tex"] = format_paper_table(
            self._summary, self._metrics, costs=self._shows_costs
        )
        figures = [*self._plan_plots(), *self._plan_crops(plugins)]
        stems = make_file_names(figure.title for figure in figures)
        names = [*texts, *(f"{stem}.{suffix}" for stem in stems for suffix in FIGURE_FORMATS)]
        score_paths = [path for method in self._methods for path in method.paths]
        directory = ReportDirectory(path, names, score_paths, overwrite=overwrite)
        for name, text in texts.items():
            directory.write_file(name, text.encode(errors="backslashreplace"))
        for stem, planned in zip(stems, figures, strict=True):
            try:
                figure = planned.draw()
            except EusrError as error:
                log.warning("There is no %s: %s", stem, error)
                continue
            for suffix in FIGURE_FORMATS:
                content = render_figure(figure, suffix)
                directory.write_file(f"{stem}.{suffix}", content, planned.image_paths)
        directory.remove_stale_files()

    def _plan_plots(self) -> Iterator[_PlannedFigure]:
        from eusr_tf.reports import plots

        all_rows = [row for rows in self._summary.values() for row in rows]
        labels = list(plots.group_series(all_rows))
        for name, rows in self._summary.items():
            x_metrics, y_metrics = plots.select_axes(rows, self._metrics)
            if not (x_metrics and y_metrics):
                log.warning(
                    "There is no perception-distortion plot of %s. It needs RMSE or PSNR, and "
                    "NIQE, PI, LPIPS or DISTS, for every method.",
                    name,
                )
            for y_metric in y_metrics if x_metrics else ():
                title = f"plot_{name}" if y_metric in ("pi", "niqe") else f"plot_{name}_{y_metric}"
                arguments = name, rows, x_metrics, y_metric, labels
                yield _PlannedFigure(title, functools.partial(plots.plot_tradeoff, *arguments))
            if self._shows_costs and plots.select_costs(rows):
                draw = functools.partial(plots.plot_costs, name, rows, labels)
                yield _PlannedFigure(f"costs_{name}", draw)
            elif self._shows_costs:
                log.warning("There is no cost plot of %s. It needs the PSNR of a network.", name)

    def _plan_crops(self, plugins: Sequence[str]) -> Iterator[_PlannedFigure]:
        from eusr_tf.reports.crops import ScoredImageLoader, list_crop_names, plot_crops

        loader = ScoredImageLoader(plugins)
        for set_name, image_name, box in self._crops:
            methods = self._sets[set_name]
            names = zip(methods, list_crop_names(methods, image_name), strict=True)
            sources = [method.runs[0]["sources"][name] for method, name in names]
            yield _PlannedFigure(
                "_".join(map(str, ("crops", set_name, image_name, *(box or ())))),
                functools.partial(plot_crops, methods, image_name, box, loader),
                [Path(source[role]) for source in sources for role in ROLES if source[role]],
            )


def _select_metrics(requested: Sequence[str], available: list[str]) -> list[str]:
    """Return the `requested` metrics, or all that are `available` if none is requested."""
    if not available:
        raise EusrError("These files contain no scores. Run `eusr evaluate` with other metrics.")
    selected = [name if name in available else name.lower() for name in requested]
    if missing := [name for name in selected if name not in available]:
        raise EusrError(f"`metrics`: no file has {missing[0]}. Choose from {', '.join(available)}.")
    return list(dict.fromkeys(selected)) or available


def _parse_crops(requests: Sequence[str], sets: Sets) -> list[_Crop]:
    """Return the crops that `requests` specify, or else the first image of each of `sets`."""
    image_names = {
        set_name: list(dict.fromkeys(name for x in methods for name in x.runs[0]["images"]))
        for set_name, methods in sets.items()
    }
    if not requests:
        return [_Crop(set_name, names[0], None) for set_name, names in image_names.items()]
    crops = []
    for request in requests:
        image_name, box = request, None
        if match := re.fullmatch(r"(.*):(\d+):(\d+):([1-9]\d*)", request):
            image_name, box = match[1], tuple(map(int, match.groups()[1:]))
        matches = [_Crop(key, image_name, box) for key in sets if image_name in image_names[key]]
        if not matches:  # A unique prefix suffices, such as img_001 for img_001_SRF_4_HR.
            for set_name, names in image_names.items():
                candidates = [name for name in names if name.startswith(f"{image_name}_")]
                if len(candidates) == 1:
                    matches.append(_Crop(set_name, candidates[0], box))
        if not matches:
            raise EusrError(
                f"`crops`: no score file has an image '{image_name}'. Write IMAGE or "
                f"IMAGE:LEFT:TOP:SIZE, with one of {format_list(next(iter(image_names.values())))}."
            )
        crops += matches
    return crops
