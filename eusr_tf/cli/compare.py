"""eusr compare"""

import dataclasses
import os
from pathlib import Path

from eusr_tf.cli.shared_flags import define_plugin_flag
from eusr_tf.errors import EusrError
from eusr_tf.settings import define_setting
from eusr_tf.storage.files import check_writable, is_stream


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Makes tables, intervals and figures from score files, or from directories of them."""

    output: Path | None = define_setting(
        None, "A directory for the tables and figures. Without it, the tables are only printed."
    )
    overwrite: bool = define_setting(
        False, "Replace files in --output even if `eusr compare` did not write them."
    )
    metrics: tuple[str, ...] = define_setting(
        (),
        "The metrics to show, in this order. By default they are all that the files contain.",
        repeats=True,
    )
    costs: bool = define_setting(
        False,
        "Show each model's parameters, FLOPs per LR pixel and seconds per image, and plot PSNR "
        "against the first two.",
    )
    baseline: str | None = define_setting(
        None, "The method that differences are measured from. By default it is the first."
    )
    average_runs: bool = define_setting(
        False,
        "Treat files as seeds of one method if their method names are the same, apart from an "
        "ending such as -seed1. The tables then give means and standard deviations.",
    )
    published: bool = define_setting(
        False, "Add the paper's results on BSD100 to the table and to the plot."
    )
    crops: tuple[str, ...] = define_setting(
        (),
        "The images to show crops of, each as IMAGE or IMAGE:LEFT:TOP:SIZE. By default it is "
        "each set's first image.",
        repeats=True,
    )
    plugin: tuple[str, ...] = define_plugin_flag()


def run(options: Options, paths: list[Path]) -> None:
    """Print the report on the score files or directories in `paths`, and write it if requested."""
    if not paths:
        raise EusrError("Name the score files, as in `eusr compare a.json b.json --output=report`.")
    if options.output and is_stream(options.output):
        raise EusrError(f"`output={options.output}` is a stream. Give a directory, or omit it.")
    if options.output:
        check_writable(options.output, "`output`", directory=True)
    from eusr_tf.reports.grouping import group_score_files
    from eusr_tf.reports.report import Report

    score_paths = [score_path for path in paths for score_path in _list_score_files(path)]
    report = Report(
        group_score_files(score_paths, average_runs=options.average_runs),
        metrics=options.metrics,
        costs=options.costs,
        baseline=options.baseline,
        published=options.published,
        crops=options.crops,
    )
    if options.output:
        report.write_files(options.output, options.plugin, overwrite=options.overwrite)
    print(report.format_text())  # Last, so that a closed pipe loses no file.
    if options.output:
        print(f"The report is in {options.output}")


def _list_score_files(path: Path) -> list[Path]:
    """Return the JSON files in the directory `path`, or else `path` itself."""
    if not os.path.isdir(path):
        return [path]
    files = sorted(file for file in path.glob("*.json") if not file.name.startswith("."))
    if not files:
        raise EusrError(f"{path} has no score files. Make them with `eusr evaluate --output`.")
    return files
