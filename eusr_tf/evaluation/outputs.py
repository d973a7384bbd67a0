"""The paths of score files and SR images, checked before any work starts."""

import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from eusr_tf.errors import EusrError
from eusr_tf.evaluation.jobs import EvaluationJob, ImageOutput
from eusr_tf.evaluation.naming import make_file_names
from eusr_tf.evaluation.samples import SamplePaths, read_sample
from eusr_tf.evaluation.score_file import Scores, get_model_identity, read_scores
from eusr_tf.images.provenance import Provenance, read_unedited_provenance
from eusr_tf.parallel import map_in_threads
from eusr_tf.storage.digests import compute_file_digest
from eusr_tf.storage.files import check_writable, is_stream
from eusr_tf.storage.outputs import check_output


def plan_image_outputs(save_dir: Path, jobs: Sequence[EvaluationJob], *, overwrite: bool) -> None:
    """Set the `image_outputs` of `jobs`. Several jobs get the subdirectories METHOD/SET."""
    if is_stream(save_dir):
        raise EusrError(f"`save_dir={save_dir}` is a stream. Give a directory.")
    check_writable(save_dir, "`save_dir`", directory=True)
    method_directories = _map_to_file_names(job.method.label for job in jobs)
    set_directories = _map_to_file_names(job.set_name for job in jobs)
    inputs = {path for job in jobs for path in job.list_input_paths()}
    # An input may be a symbolic link, and then both of its directories count.
    input_directories = {
        x.resolve() for path in inputs for x in (path.parent, path.resolve().parent)
    }
    for job in jobs:
        directory = save_dir
        if len(jobs) > 1:
            directory /= Path(method_directories[job.method.label], set_directories[job.set_name])
        for sample in job.samples:
            path = directory / f"{sample.name}.png"
            if path.parent.resolve() in input_directories:
                raise EusrError(f"{path.parent} contains input images. Choose another `save_dir`.")
            job.image_outputs[sample.name] = _plan_image_output(path, sample, job, overwrite)


def plan_score_outputs(output: str, jobs: Sequence[EvaluationJob], *, overwrite: bool) -> None:
    """Set the `score_path` of `jobs`. `output` is one job's file or stream, or a directory."""
    output_path = Path(os.path.expanduser(output))
    if len(jobs) == 1 and not _is_score_directory(output):
        paths = [output_path]
    elif output_path.suffix.lower() == ".json" or is_stream(output_path):
        raise EusrError(
            f"`output={output}` names one file, but each method and set has one. Give a directory."
        )
    else:
        check_writable(output_path, "`output`", directory=True)
        stems = make_file_names(f"{job.method.label}_{job.set_name}" for job in jobs)
        paths = [output_path / f"{stem}.json" for stem in stems]
    for path, job in zip(paths, jobs, strict=True):
        job.score_path = path
        is_replaceable = functools.partial(_is_replaceable, job=job, overwrite=overwrite)
        job.replaces_scores = check_output(path, "output", is_same_job=is_replaceable)


def _map_to_file_names(titles: Iterable[str]) -> dict[str, str]:
    unique_titles = list(dict.fromkeys(titles))
    return dict(zip(unique_titles, make_file_names(unique_titles), strict=True))


def _plan_image_output(
    path: Path, sample: SamplePaths, job: EvaluationJob, overwrite: bool
) -> ImageOutput:
    """Return the output at `path` for `sample`. A function's output has no provenance."""
    provenance = None
    if job.method.identity and (input_path := sample.lr or sample.hr):
        input_role = "lr" if sample.lr else "hr"
        settings = job.method.identity | {"evaluate": input_role}
        provenance = Provenance(compute_file_digest(input_path, 16), settings)

    def is_same_job(path: Path) -> bool:
        return provenance is not None and read_unedited_provenance(path) == provenance

    replace = check_output(path, "save_dir", overwrite=overwrite, is_same_job=is_same_job)
    return ImageOutput(path, provenance, replace)


def _is_score_directory(output: str) -> bool:
    """Return whether `output` ends in a separator, or is a directory that is empty or has JSON."""
    path = Path(os.path.expanduser(output))
    if (
        path.is_dir()
        and not is_stream(path)
        and (any(path.glob("*.json")) or not any(path.glob("*")))
    ):
        return True
    return output.endswith(("/", os.sep))


def _is_replaceable(path: Path, job: EvaluationJob, overwrite: bool) -> bool:
    """Return True if `job` may replace the regular file `path`, or raise the reason why not."""
    if not path.stat().st_size:  # As `mktemp` leaves it.
        return True
    try:
        stored = read_scores(path)
    except EusrError:
        raise EusrError(
            f"{path} exists and is not a score file. Choose another `output`."
        ) from None
    if not overwrite and (loss := _describe_loss(stored, job)):
        raise EusrError(
            f"{path} contains {loss}. Choose another `output`, or pass `overwrite=True`."
        )
    return True


def _describe_loss(stored: Scores, job: EvaluationJob) -> str | None:
    """Return what replacing the `stored` scores would lose, or None if `job` reproduces them."""
    identity = get_model_identity(stored["recipe"])
    if job.method.sr_directory:
        is_same_method = stored["recipe"] is None
    else:
        is_same_method = identity is not None and identity == job.method.identity
    if (
        not is_same_method
        or stored["protocol"] != job.protocol
        or not _has_same_images(stored, job)
    ):
        return f"the scores of {stored['method']} on {stored['set']}, from other inputs or settings"
    rows = (stored["mean"], *stored["images"].values())
    stored_metrics = {metric for row in rows for metric in row if row[metric] is not None}
    dropped = sorted(stored_metrics - (set(job.scorer.names) - set(job.scorer.unavailable)))
    return f"scores that would not be computed again ({', '.join(dropped)})" if dropped else None


def _has_same_images(stored: Scores, job: EvaluationJob) -> bool:
    """Return whether the input images of `job` have the pixel digests in `stored`."""
    keys = ["hr_pixels", "sr_pixels" if job.method.sr_directory else "lr_pixels"]
    if stored["version"] == 1 and not job.method.sr_directory:  # It has no LR digests.
        if any(source["lr"] for source in stored["sources"].values()) or job.samples[0].lr:
            return False
        keys.remove("lr_pixels")
    sources = map_in_threads(
        lambda sample: read_sample(sample, job.method.scale).compute_digests(), job.samples
    )
    stored_digests, digests = (
        sorted([source[key] or "" for key in keys] for source in group)
        for group in (stored["sources"].values(), sources)
    )
    return stored_digests == digests
