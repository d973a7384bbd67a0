"""eusr preview"""

import dataclasses
import logging
from pathlib import Path

from eusr_tf.batch.console import print_output_path, raise_failures
from eusr_tf.batch.inputs import find_input_files
from eusr_tf.batch.planning import BatchOptions, UpscaleJob, plan_batch
from eusr_tf.cli.shared_flags import define_fast_path_flag, define_plugin_flag
from eusr_tf.errors import EusrError
from eusr_tf.images import array
from eusr_tf.images.provenance import read_unedited_provenance
from eusr_tf.images.reading import ImageHeader, read_image
from eusr_tf.images.writing import write_stream
from eusr_tf.inference import preview
from eusr_tf.inference.model_spec import resolve_model
from eusr_tf.inference.upscaler import Upscaler, resolve_denoise, validate_scale
from eusr_tf.settings import define_setting, to_text
from eusr_tf.storage.files import is_stream

log = logging.getLogger(__name__)

_PANEL_SIZE = 512  # Output pixels, unless --crop is given.
_MAX_PANEL_SIZE = 2048


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Upscales one region of a photo with each model, and writes a labeled comparison grid."""

    model: tuple[str, ...] = define_setting(
        (),
        "The models to compare, with commas between them: photo (the default), sharp, pcl, psnr, "
        "training runs or model files. Each gets a row.",
        repeats=True,
    )
    denoise: tuple[str, ...] = define_setting(
        (),
        "The values of upscale's --denoise to compare, such as auto,0,1. Each gets a column. By "
        "default each model's own default.",
    )
    crop: tuple[int, ...] = define_setting(
        (),
        "The region to show, as X,Y,WIDTH,HEIGHT in pixels from the top left. By default the most "
        "detailed one.",
    )
    scale: float = define_setting(4.0, "The factor to upscale by, from 1 to 16.")
    output: str | None = define_setting(
        None,
        "A file or a directory for the grid, or - for standard output. By default photo.jpg gives "
        "photo_preview.png beside it.",
    )
    overwrite: bool = define_setting(
        False, "Replace the file that --output names. A photo's earlier preview is always replaced."
    )
    plugin: tuple[str, ...] = define_plugin_flag()
    fast_path: bool = define_fast_path_flag()


def run(options: Options, inputs: list[Path]) -> None:
    if len(inputs) != 1 or inputs[0].is_dir():
        raise EusrError("Name one image, as in `eusr preview photo.jpg`.")

    scale = validate_scale(None, options.scale)
    variants = [_list_variants(name, options) for name in options.model or ("photo",)]
    job = _plan_job(options, inputs)
    image = read_image(job.input_file.get_file())
    region = (
        preview.Region(*options.crop)
        if options.crop
        else preview.find_detailed_region(image, round(_PANEL_SIZE / scale))
    )
    log.info("The region is --crop=%s.", to_text(tuple(region)))

    bicubic = "bicubic", preview.render_panel(image, region, Upscaler(None, scale))
    rows = [
        [bicubic, *((label, preview.render_panel(image, region, model)) for label, model in row)]
        for row in variants
    ]
    metadata = array.Metadata(permissions=array.get_metadata(image).permissions)
    grid = array.ImageStream.from_array(array.attach_metadata(preview.make_grid(rows), metadata))
    write_stream(job.output_path, grid, job.format, provenance=job.provenance, replace=job.replace)
    if not is_stream(job.output_path):
        print_output_path(job.output_path)


def _list_variants(name: str, options: Options) -> list[tuple[str, Upscaler]]:
    """Return a label and an unopened upscaler for model `name` at each of `options.denoise`."""
    model_spec = resolve_model(name, plugins=options.plugin, fast_path=options.fast_path)
    denoise = resolve_denoise(None, name)
    default = Upscaler(model_spec, options.scale, denoise=denoise, preserve_tone=True)
    return [
        (f"{name} --denoise={text}", dataclasses.replace(default, denoise=resolve_denoise(text)))
        for text in options.denoise
    ] or [(name, default)]


def _plan_job(options: Options, inputs: list[Path]) -> UpscaleJob:
    """Return the job that writes the grid. It may replace the photo's earlier preview."""

    def plan_output(header: ImageHeader) -> tuple[tuple[int, int], str]:
        if options.crop:
            _check_crop(options.crop, header, options.scale)
        return (_PANEL_SIZE, _PANEL_SIZE), "preview"

    failures: list[str] = []
    sources = find_input_files(inputs, False, failures)
    batch_plan = plan_batch(
        sources,
        BatchOptions(options.output, True, {"preview": True}, plan_output, default_format="png"),
    )
    raise_failures(failures + batch_plan.failures)
    (job,) = batch_plan.jobs
    if job.replace and not options.overwrite:
        earlier = read_unedited_provenance(job.output_path)
        is_same_source = earlier and earlier.source == job.provenance.source
        if not (earlier and is_same_source and earlier.settings.get("preview")):
            raise EusrError(
                f"{job.output_path} already exists. Pass --overwrite, or choose another --output."
            )
    return job


def _check_crop(crop: tuple[int, ...], header: ImageHeader, scale: float) -> None:
    flag, max_length = f"--crop={to_text(crop)}", int(_MAX_PANEL_SIZE / scale)
    if len(crop) != 4 or min(crop[:2]) < 0 or min(crop[2:]) < 1:
        raise EusrError(f"{flag} is not a region. Write X,Y,WIDTH,HEIGHT, as in 200,100,128,128.")
    if crop[0] + crop[2] > header.width or crop[1] + crop[3] > header.height:
        raise EusrError(
            f"{flag} extends beyond its {header.width}x{header.height} pixels. Move it."
        )
    if max(crop[2:]) > max_length:
        raise EusrError(f"{flag} is too large for a preview. Use sides of at most {max_length}.")
