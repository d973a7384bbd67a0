"""eusr evaluate"""

import dataclasses
import sys
from pathlib import Path
from typing import Literal

from eusr_tf.cli.shared_flags import (
    define_denoise_flag,
    define_fast_path_flag,
    define_plugin_flag,
    define_preserve_tone_flag,
)
from eusr_tf.evaluation.score_file import COSTS, Scores
from eusr_tf.metrics.registry import DEFAULT_METRICS, METRICS, get_metric
from eusr_tf.reports.tables import Rows, format_text_table, to_printable
from eusr_tf.settings import check_fields, define_setting
from eusr_tf.storage.files import is_stream


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Scores models, or directories of SR images, on sets of images."""

    hr: tuple[str, ...] = define_setting(
        (),
        "The sets to score on, each a directory, Set5, Set14, BSD100 or Urban100. Separate several "
        "with commas, or repeat the flag. Without it, only niqe, ma and pi can be scored.",
        repeats=True,
    )
    lr: tuple[str, ...] = define_setting(
        (),
        "The directory of the model's inputs, one for each set. The default is the set's LR "
        "images, or else bicubic downsampling.",
        repeats=True,
    )
    model: tuple[str, ...] = define_setting(
        (),
        "The models to score, each a bundled name, bicubic, nearest, a run directory or a model "
        "file (.npz, .keras, .param, .onnx, .pth or .safetensors).",
        repeats=True,
    )
    sr: tuple[str, ...] = define_setting(
        (),
        "Directories of SR images to score instead of models. With several sets, each of them has "
        "a subdirectory for every set. A benchmark's name stands for its HR images.",
        repeats=True,
    )
    output: str | None = define_setting(
        None,
        "The score file to write for `eusr compare`, or - for standard output. With several "
        "methods or sets it is a directory, with a file for each pair.",
    )
    overwrite: bool = define_setting(
        False,
        "Replace score files and files in --save_dir that came from other inputs or settings.",
    )
    metrics: tuple[str, ...] | None = define_setting(
        None,
        f"The metrics to compute: {', '.join(METRICS)}, or a plugin function as MODULE.FUNCTION or "
        f"MODULE.FUNCTION(KEY=VALUE). By default they are {', '.join(DEFAULT_METRICS)}. "
        "lpips_vgg and dists download VGG-16, which is 553 MB.",
        repeats=True,
    )
    protocol: Literal["paper", "basicsr", "rgb"] = define_setting(
        "paper",
        "paper scores luma as the EUSR-PCL paper does, and basicsr as most papers since 2018 do. "
        "rgb scores all channels, with no border at --scale=1, as for denoising.",
    )
    scale: int | None = define_setting(
        None, "The factor between LR and HR. By default it is 4, or the model's own if it lacks 4."
    )
    name: tuple[str, ...] = define_setting(
        (),
        "The name of each method in reports, or one name for all if they are seeds. By default it "
        "is the name of the model or directory.",
        repeats=True,
        commas=False,
    )
    save_dir: Path | None = define_setting(
        None,
        "A directory for the model's SR images, as PNG files. With several methods or "
        "sets, they go into its subdirectories METHOD/SET.",
    )
    self_ensemble: bool = define_setting(
        False, "Average the outputs of the eight flips and rotations."
    )
    perception: tuple[float, ...] = define_setting(
        (),
        "Blend weights from 0 to 1, as in `eusr upscale`. Each value is scored as its own method, "
        "and `eusr compare` joins them into a curve.",
    )
    denoise: str | None = define_denoise_flag()
    preserve_tone: bool = define_preserve_tone_flag()
    plugin: tuple[str, ...] = define_plugin_flag()
    fast_path: bool = define_fast_path_flag()
    vgg_weights: Path | None = define_setting(
        None, "A VGG-16 safetensors file for lpips_vgg and dists, instead of the download."
    )


def run(options: Options) -> None:
    """Score the methods in `options`, and print their table."""
    check_fields(options)
    from eusr_tf.evaluation.evaluate import evaluate

    arguments = dataclasses.asdict(options)
    if len(options.name) == 1 and len(options.model + options.sr) > 1:
        # For a single method, commas are part of its name.
        arguments["name"] = [name.strip() for name in options.name[0].split(",")]
    results = evaluate(plugins=arguments.pop("plugin"), **arguments)
    rows = _make_image_rows(results[0]) if len(results) == 1 else _make_mean_rows(results)
    # A score file that is written to a stream may be on standard output.
    file = sys.stderr if options.output and is_stream(Path(options.output)) else sys.stdout
    remarks = map(to_printable, _format_remarks(results))
    print(format_text_table(rows), *remarks, sep="\n", file=file)
    if options.output and len(results) > 1:
        print(f"Compare the score files with `eusr compare {options.output}`.")


def _make_image_rows(scores: Scores) -> Rows:
    """Return a table of `scores` with a row for each image."""
    return [
        ["Image", *(get_metric(name).label for name in scores["mean"])],
        *([name, *values.values()] for name, values in scores["images"].items()),
        ["Mean", *scores["mean"].values()],
        ["Images in the mean", *scores["count"].values()],
    ]


def _make_mean_rows(results: list[Scores]) -> Rows:
    """Return a table with a row for each of `results`, grouped by set."""
    labels = [get_metric(name).label for name in results[0]["mean"]]
    rows = [["Set", "Method", *labels, COSTS["seconds_per_image"]]]
    set_names = [scores["set"] for scores in results]
    for scores in sorted(results, key=lambda scores: set_names.index(scores["set"])):
        means = scores["mean"].values()
        rows.append([scores["set"], scores["method"], *means, scores["seconds_per_image"]])
    return rows


def _format_remarks(results: list[Scores]) -> list[str]:
    """Return the lines on the protocol, the costs and the missing scores of `results`."""
    first, is_single = results[0], len(results) == 1
    lines = [f"Protocol: {first['protocol']}."]
    if is_single:
        lines[0] = f"{first['method']} on {first['set']}. {lines[0]}"
        for key, label in COSTS.items():
            if value := first[key]:
                lines.append(f"{label}: {value:{',' if isinstance(value, int) else '.3g'}}.")
    if any(scores["bit_depth"] > 8 for scores in results):
        lines.append("16-bit images were scored at 16 bits, on an intensity scale of 0 to 255.")
    methods_by_note: dict[tuple[str, str], list[str]] = {}
    for scores in results:
        for image, reasons in scores["notes"].items():
            note = f"{image}: {'; '.join(reasons)}"
            methods_by_note.setdefault((scores["set"], note), []).append(scores["method"])
    for (set_name, note), methods in methods_by_note.items():
        lines.append(f"{note}." if is_single else f"{set_name}, {note} ({', '.join(methods)}).")
    for name, reason in first["unavailable"].items():
        lines.append(f"{get_metric(name).label} is unavailable: {reason}")
    return lines
