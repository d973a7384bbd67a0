"""Scores one method on one set."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from eusr_tf.errors import EusrError
from eusr_tf.evaluation.methods import ImageFunction, Method
from eusr_tf.evaluation.samples import SampleImages, SamplePaths, read_sample
from eusr_tf.evaluation.score_file import FORMAT, VERSION, Scores
from eusr_tf.images.array import ImageStream, Metadata, attach_metadata
from eusr_tf.images.formats import PNG
from eusr_tf.images.provenance import Provenance
from eusr_tf.images.writing import write_stream
from eusr_tf.inference.upscaler import Upscaler
from eusr_tf.metrics.blas import limit_blas_threads
from eusr_tf.metrics.scorer import Scorer, Values, compute_mean_score
from eusr_tf.parallel import THREADS, map_in_threads
from eusr_tf.storage.files import read_permissions

_BATCH_SIZE = 2 * THREADS  # The number of images in memory at once.
_WARM_UP_SIZE = 720  # A smaller input would leave buffers to allocate, and tiles to measure.


class ImageOutput(NamedTuple):
    """The file in `save_dir` for one SR image."""

    path: Path
    provenance: Provenance | None
    replace: bool


@dataclasses.dataclass
class EvaluationJob:
    """One method on one set, with its output paths."""

    method: Method
    set_name: str
    samples: list[SamplePaths]
    scorer: Scorer
    score_path: Path | None = None
    replaces_scores: bool = False
    image_outputs: dict[str, ImageOutput] = dataclasses.field(default_factory=dict)  # By name.

    @property
    def protocol(self) -> str:
        return f"x{self.method.scale}, {self.scorer.protocol}"

    def list_input_paths(self) -> list[Path]:
        """Return the paths of all the images that the job reads."""
        return [path for x in self.samples for path in (x.hr, x.lr, x.sr) if path]

    def get_source_paths(self, sample: SamplePaths) -> dict[str, str | None]:
        """Return the absolute paths of `sample`, as the score file's `sources` lists them."""
        output = self.image_outputs.get(sample.name)
        paths = {"hr": sample.hr, "lr": sample.lr, "sr": output.path if output else sample.sr}
        return {role: str(path.resolve()) if path else None for role, path in paths.items()}


class _SampleResult(NamedTuple):
    values: Values
    notes: list[str]
    source: dict[str, str | None]
    bit_depth: int


def compute_set_scores(job: EvaluationJob, model: ImageFunction | None) -> Scores:
    """Return the scores of `job`. `model` is None if the job's samples have SR files."""
    scale = job.method.scale
    durations: list[float] = []

    def compute_sample_result(images: SampleImages) -> tuple[str, _SampleResult]:
        name = images.paths.name
        if name in job.image_outputs:
            _save_sr_image(images, job.image_outputs[name])
        bit_depth = 8 * max(x.itemsize for x in (images.hr, images.sr) if x is not None)
        source = job.get_source_paths(images.paths) | images.compute_digests()
        return name, _SampleResult(*job.scorer(images.hr, images.sr), source, bit_depth)

    def iter_results() -> Iterator[tuple[str, _SampleResult]]:
        """Read, upscale and score each batch in separate stages, so that the model runs alone."""
        for samples in itertools.batched(job.samples, _BATCH_SIZE, strict=False):
            batch = list(map_in_threads(lambda sample: read_sample(sample, scale), samples))
            if isinstance(model, Upscaler) and not durations:
                model(batch[0].lr[:_WARM_UP_SIZE, :_WARM_UP_SIZE])
            if model is not None:
                durations.extend(upscale_sample(images, model, scale) for images in batch)
            with limit_blas_threads():  # The images are processed in parallel instead.
                yield from map_in_threads(compute_sample_result, batch)

    title = f"Scoring {job.method.label} on {job.set_name}"
    try:
        results = dict(iter(tqdm(iter_results(), title, len(job.samples), False, disable=None)))
    except MemoryError:
        raise EusrError(
            f"There is not enough memory to score {job.set_name}. Close other programs and try "
            "again, or split its largest images."
        ) from None
    if not isinstance(model, Upscaler) and len(durations) > 1:
        del durations[0]  # A function is called once per image, so its first call is the warm-up.
    images = {name: result.values for name, result in results.items()}
    metrics = job.scorer.names
    directions = {name: job.scorer.metrics[name].better for name in metrics}
    return {
        "format": FORMAT,
        "version": VERSION,
        "method": job.method.name,
        "set": job.set_name,
        "protocol": job.protocol,
        "mean": {metric: compute_mean_score(metric, images.values()) for metric in metrics},
        "count": {m: sum(values[m] is not None for values in images.values()) for m in metrics},
        "better": {name: better for name, better in directions.items() if better},
        **_get_costs(model),
        "seconds_per_image": statistics.fmean(durations) if durations else None,
        "unavailable": dict(job.scorer.unavailable),
        "notes": {name: result.notes for name, result in results.items() if result.notes},
        "images": images,
        "scale": scale,
        "bit_depth": max(result.bit_depth for result in results.values()),
        "recipe": job.method.recipe,
        "sources": {name: result.source for name, result in results.items()},
    }


def upscale_sample(images: SampleImages, model: ImageFunction, scale: int) -> float:
    """Set `images.sr` to the output of `model`, and return its run time in seconds."""
    # The arrays are copied, since a caller's function may modify its input or reuse its output.
    lr, start = images.lr.copy(), time.perf_counter()
    sr = np.asarray(model(lr))
    seconds = time.perf_counter() - start
    expected_shape = (lr.shape[0] * scale, lr.shape[1] * scale, 3)
    if sr.dtype not in (np.uint8, np.uint16) or sr.shape != expected_shape:
        raise EusrError(
            f"{images.paths.name}: the model returned {sr.dtype} {sr.shape}, not uint8 or "
            f"uint16 {expected_shape}. Check `scale`."
        )
    images.sr = sr.copy()
    images.crop_to_scale(scale)
    return seconds


def _save_sr_image(images: SampleImages, output: ImageOutput) -> None:
    """Write `images.sr` to `output`, with the permissions of its input files."""
    metadata = Metadata(permissions=read_permissions(images.paths.hr, images.paths.lr))
    stream = ImageStream.from_array(attach_metadata(images.sr, metadata))
    write_stream(output.path, stream, PNG, provenance=output.provenance, replace=output.replace)


def _get_costs(model: ImageFunction | None) -> dict[str, int | None]:
    """Return the parameter count and FLOPs of `model`, or None for each that is unknown."""
    parameters = flops = None
    if isinstance(model, Upscaler):
        parameters, flops = 0, None
        if model.network:
            parameters, flops = model.network.parameters, model.network.flops
        if flops and model.self_ensemble:
            flops *= 8
    return {"parameters": parameters, "flops_per_lr_pixel": flops}
