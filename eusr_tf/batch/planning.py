"""Decides each output's path and format, and whether it is already done. Writes nothing."""

import dataclasses
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from eusr_tf.batch.inputs import InputFile
from eusr_tf.batch.output_names import NameRequest, assign_paths
from eusr_tf.errors import EusrError
from eusr_tf.formatting import format_list
from eusr_tf.images import IMAGE_SUFFIXES, UNREAD_SUFFIXES, formats
from eusr_tf.images.formats import ImageFormat
from eusr_tf.images.provenance import Provenance, read_unedited_provenance
from eusr_tf.images.reading import ImageHeader, read_header
from eusr_tf.storage.files import STANDARD_STREAM, check_writable, is_stream
from eusr_tf.storage.outputs import check_output

log = logging.getLogger(__name__)

# An `output` with one of these suffixes means a file, even if that format cannot be written.
_FILE_SUFFIXES = IMAGE_SUFFIXES | UNREAD_SUFFIXES | {".pdf", ".svg", ".eps", ".ico", ".zip"}


@dataclasses.dataclass(frozen=True)
class BatchOptions:
    """What a command requests for all of its inputs."""

    output: str | None
    overwrite: bool
    settings: dict[str, Any]  # Everything that changes an output, by flag name.
    # Returns an output's (height, width) and the label in its name, or None to skip the image.
    describe_output: Callable[[ImageHeader], tuple[tuple[int, int], str] | None]
    format: str | None = None
    quality: int | None = None
    default_format: str | None = None  # Instead of the input's, if nothing names a format.


@dataclasses.dataclass(frozen=True)
class UpscaleJob:
    """One output to write."""

    input_file: InputFile
    output_path: Path
    format: ImageFormat
    provenance: Provenance
    size: tuple[int, int]  # The output's height and width.
    replace: bool = False


@dataclasses.dataclass
class BatchPlan:
    """The inputs of a batch, by outcome."""

    jobs: list[UpscaleJob] = dataclasses.field(default_factory=list)
    done: list[Path] = dataclasses.field(default_factory=list)  # Outputs that already exist.
    large_enough: list[InputFile] = dataclasses.field(default_factory=list)
    failures: list[str] = dataclasses.field(default_factory=list)


def plan_batch(input_files: list[InputFile], options: BatchOptions) -> BatchPlan:
    """Return the plan for `input_files`, from their headers and digests."""
    batch_plan = BatchPlan()
    output_file, output_directory = _resolve_output(input_files, options)
    jobs, requests = [], []
    for input_file in input_files:
        try:
            if draft := _create_job(input_file, options, output_file, output_directory):
                jobs.append(draft[0])
                requests.append(draft[1])
            elif output_file and is_stream(output_file):  # No data would look like success.
                raise EusrError(f"{input_file} is already large enough, so nothing was written.")
            else:
                batch_plan.large_enough.append(input_file)
        except (EusrError, OSError, MemoryError) as error:
            batch_plan.failures.append(describe_failure(input_file, error))

    if output_file:
        paths = [output_file for _ in jobs]
    else:
        paths = assign_paths(requests, (input_file.path for input_file in input_files))
    renamed_paths = []
    for job, path in zip(jobs, paths, strict=True):
        try:
            exists = _check_job_output(job, path, options.overwrite)
        except EusrError as error:
            batch_plan.failures.append(str(error))
            continue
        if exists and not options.overwrite:
            batch_plan.done.append(path)
            continue
        batch_plan.jobs.append(dataclasses.replace(job, output_path=path, replace=exists))
        if not exists and path != job.output_path:
            renamed_paths.append(path)
    if renamed_paths:
        log.info(
            "Other files have the default names, so these are longer: %s.",
            format_list(renamed_paths),
        )
    return batch_plan


def describe_failure(input_file: InputFile, error: Exception) -> str:
    """Return a message for `error` that names `input_file`."""
    if isinstance(error, MemoryError):
        return f"{input_file}: there is not enough free memory. Set a smaller size or `tile`."
    if not isinstance(error, EusrError):
        return f"{input_file} cannot be upscaled ({type(error).__name__}: {error})."
    return str(error) if str(input_file) in str(error) else f"{input_file}: {error}"


def _resolve_output(
    input_files: list[InputFile], options: BatchOptions
) -> tuple[Path | None, Path | None]:
    """Return (file, None) or (None, directory). (None, None) means beside each input."""
    is_piped = any(input_file.content is not None for input_file in input_files)
    output = options.output or ("-" if is_piped else None)
    if output is None:
        return None, None
    path = Path(os.path.expanduser(output))
    if path == STANDARD_STREAM and output != "-":
        path = path.absolute()
    if ".." in path.parts and not os.path.exists(path):
        path = Path(os.path.realpath(path))  # new/../a.png is a.png, once new/ has been created.
    has_file_name = path.suffix.lower() in _FILE_SUFFIXES and not output.endswith(("/", os.sep))
    if not is_stream(path) and (os.path.isdir(path) or not has_file_name):
        if is_piped:
            raise EusrError(
                f"`output={output}` is a directory, but a pipe has no name. Give a file."
            )
        check_writable(path, "`output`", directory=True)
        return None, path
    if len(input_files) > 1:
        raise EusrError(
            f"`output={output}` names one file, but there are {len(input_files)} images. "
            "Give a directory."
        )
    if path == STANDARD_STREAM and sys.stdout.isatty():
        raise EusrError("Standard output is a terminal. Redirect it to a file, or give `output`.")
    if not is_stream(path) or path.suffix.lower() in _FILE_SUFFIXES:
        formats.check_quality(options.quality, formats.resolve_format(path, options.format))
    return path, None


def _create_job(
    input_file: InputFile,
    options: BatchOptions,
    output_file: Path | None,
    output_directory: Path | None,
) -> tuple[UpscaleJob, NameRequest] | None:
    """Return the job of `input_file` with its default path, or None if it needs no output."""
    header = read_header(input_file.get_file())
    if not (description := options.describe_output(header)):
        return None
    (height, width), label = description
    image_format = _select_format(header, options, output_file)
    formats.check_size(input_file, image_format, height, width)
    quality = options.quality if image_format.quality else None
    provenance = Provenance(
        input_file.digest, options.settings | {"size": f"{width}x{height}", "quality": quality}
    )
    directory, suffix = input_file.path.parent, input_file.path.suffix
    if output_directory:
        directory = output_directory / input_file.relative_directory
    if suffix.lower() not in image_format.suffixes:
        suffix = image_format.suffixes[0]
    request = NameRequest(input_file, provenance, directory, f"_{label}{suffix}")
    path = output_file or directory / request.format_name()
    return UpscaleJob(input_file, path, image_format, provenance, (height, width)), request


def _select_format(header: ImageHeader, options: BatchOptions, path: Path | None) -> ImageFormat:
    if path and path.suffix.lower() in formats.BY_SUFFIX:
        return formats.resolve_format(path)
    if name := options.format or options.default_format:
        return formats.get_format_by_name(name)
    if header.needs_png:
        return formats.PNG
    if header.format == "HEIC":
        return formats.JPEG
    # By content, since a PNG that is named .jpg would lose its alpha. BMP would lose the tags.
    image_format = formats.BY_SUFFIX.get(f".{header.format.lower()}", formats.PNG)
    return formats.PNG if image_format == formats.BMP else image_format


def _check_job_output(job: UpscaleJob, path: Path, overwrite: bool) -> bool:
    """Return whether `path` exists. Without `overwrite`, it must be the output of `job`."""

    def is_same_job(path: Path) -> bool:
        if not (earlier := read_unedited_provenance(path)):
            return False
        hint = "Pass `overwrite=True` to replace it, or choose another `output` to keep both."
        if earlier.source != job.provenance.source:
            raise EusrError(f"{path} was made from another image than {job.input_file}. {hint}")
        if names := earlier.list_changed_settings(job.provenance):
            changes = ", ".join(_describe_setting(n, earlier.settings.get(n)) for n in names)
            raise EusrError(f"{path} was made with other settings: {changes}. {hint}")
        return True

    # Piped content has no path, so the file that it came from is recognized by its digest.
    may_be_piped = job.input_file.content is not None and not is_stream(path) and path.is_file()
    is_piped_input = may_be_piped and InputFile(path).digest == job.input_file.digest
    inputs = [path if is_piped_input else job.input_file.path]
    return check_output(path, "output", overwrite=overwrite, is_same_job=is_same_job, inputs=inputs)


def _describe_setting(name: str, value: object) -> str:
    if name == "model":  # Only its digest is recorded, since a path may identify its owner.
        return "another `model` or `perception`"
    if name == "size":
        return f"a size of {value}"
    return f"no `{name}`" if value is None else f"`{name}={value}`"
