"""eusr upscale"""

import dataclasses
import logging
from pathlib import Path

from eusr_tf.batch.console import log_summary, print_output_path, raise_failures
from eusr_tf.batch.executor import run_jobs
from eusr_tf.batch.inputs import find_input_files
from eusr_tf.batch.planning import BatchPlan, plan_batch
from eusr_tf.batch.upscale_options import make_batch_options
from eusr_tf.cli.shared_flags import (
    define_denoise_flag,
    define_fast_path_flag,
    define_perception_flag,
    define_plugin_flag,
    define_preserve_tone_flag,
)
from eusr_tf.errors import EusrError
from eusr_tf.formatting import format_list
from eusr_tf.images import formats
from eusr_tf.inference.model_spec import resolve_model
from eusr_tf.inference.sizes import parse_max_size
from eusr_tf.inference.upscaler import AlphaMode, Upscaler, resolve_denoise, validate_scale
from eusr_tf.settings import define_setting
from eusr_tf.storage.files import remove_partial_files

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Upscales images, and keeps their colors, depth, date and attribution. - is standard input."""

    output: str | None = define_setting(
        None,
        "A directory for the outputs, a file name for one output, or - for standard output. By "
        "default photo.jpg gives photo_x4.jpg beside it.",
    )
    model: str | None = define_setting(
        None,
        "The model: photo (the default) for everyday photos, sharp for clean ones, pcl for the "
        "paper's method, or psnr for the least distortion. It may also be bicubic, nearest for "
        "pixel art, the directory of a training run, or a model file.",
    )
    scale: float | None = define_setting(
        None, "The factor to upscale by, from 1 to 16. By default 4, or the model's own."
    )
    width: int | None = define_setting(
        None, "The width of each output in pixels, instead of --scale."
    )
    height: int | None = define_setting(
        None, "The height of each output in pixels, instead of --scale."
    )
    fit: str | None = define_setting(
        None,
        "A width and height such as 3840x2160. Each output is the largest that fits within it.",
    )
    dpi: float | None = define_setting(
        None, "The print resolution in the metadata. By default the print size stays the same."
    )
    denoise: str | None = define_denoise_flag()
    preserve_tone: bool = define_preserve_tone_flag()
    alpha: AlphaMode = define_setting(
        "transparency",
        "What an alpha channel means. separate keeps the colors under transparent pixels, for "
        "textures that store data in alpha.",
    )
    wrap: bool = define_setting(
        False,
        "Continue each image at its opposite border, so that a tiling texture stays seamless.",
    )
    format: str | None = define_setting(
        None,
        "The output format: jpeg, png, webp, avif, tiff, bmp, tga or dds. By default each input's "
        "own, and JPEG for HEIC.",
    )
    quality: int | None = define_setting(
        None, "The quality of JPEG, WebP and AVIF, from 1 to 100. By default 95, and 90 for AVIF."
    )
    recursive: bool = define_setting(False, "Upscale the images in subdirectories too.")
    overwrite: bool = define_setting(
        False,
        "Replace each image's earlier output, or the file that --output names. No input or other "
        "file is ever replaced.",
    )
    dry_run: bool = define_setting(
        False, "List the files that would be written, and write nothing."
    )
    keep_location: bool = define_setting(False, "Copy the GPS tags, which are otherwise dropped.")
    perception: float | None = define_perception_flag()
    self_ensemble: bool = define_setting(
        False, "Average the outputs of eight flips and rotations. This takes eight times as long."
    )
    tile: int | None = define_setting(
        None, "The side length of the tiles of a large image. Smaller ones need less memory."
    )
    plugin: tuple[str, ...] = define_plugin_flag()
    fast_path: bool = define_fast_path_flag()


def run(options: Options, inputs: list[Path]) -> None:
    if not inputs:
        raise EusrError("Name an image or a directory, as in `eusr upscale photo.jpg`.")

    max_size = parse_max_size(options.scale, options.width, options.height, options.fit)
    image_format = formats.get_format_by_name(options.format) if options.format else None
    formats.check_quality(options.quality, image_format)
    model_spec = resolve_model(
        options.model,
        perception=options.perception,
        plugins=options.plugin,
        fast_path=options.fast_path,
    )
    upscaler = Upscaler(
        model_spec,
        max_size or validate_scale(model_spec, options.scale),
        self_ensemble=options.self_ensemble,
        tile=options.tile,
        denoise=resolve_denoise(options.denoise, options.model, options.perception),
        dpi=options.dpi,
        preserve_tone=options.preserve_tone,
        alpha=options.alpha,
        wrap=options.wrap,
    )

    failures: list[str] = []
    sources = find_input_files(inputs, options.recursive, failures)
    if not sources and not failures:
        raise EusrError(
            "The directory contains only earlier outputs. Name one to upscale it again."
        )
    batch_options = make_batch_options(
        upscaler,
        options.output,
        overwrite=options.overwrite,
        format=options.format,
        quality=options.quality,
        keep_location=options.keep_location,
    )
    batch_plan = plan_batch(sources, batch_options)
    failures += batch_plan.failures
    _log_plan(batch_plan, options)
    if options.dry_run:
        for job in batch_plan.jobs:
            print_output_path(job.output_path)
        return raise_failures(failures)
    for directory in {
        path.parent for path in (*batch_plan.done, *(job.output_path for job in batch_plan.jobs))
    }:
        remove_partial_files(directory)
    job_failures = []
    if batch_plan.jobs:
        upscaler.open_network()
        job_failures = run_jobs(batch_plan.jobs, upscaler, options.quality, options.keep_location)
    failures += job_failures
    log_summary(batch_plan, len(batch_plan.jobs) - len(job_failures), len(failures))
    raise_failures(failures)


def _log_plan(batch_plan: BatchPlan, options: Options) -> None:
    """Log the inputs that `batch_plan` skips, and the outputs that ignore `options.quality`."""
    for source in batch_plan.large_enough:
        log.info("%s is already large enough, and was skipped.", source)
    if batch_plan.done:
        log.info("Already done: %s. --overwrite makes them again.", format_list(batch_plan.done))
    if options.quality and (
        lossless := [j.output_path for j in batch_plan.jobs if not j.format.quality]
    ):
        log.info("--quality does not apply to lossless files: %s.", format_list(lossless))
