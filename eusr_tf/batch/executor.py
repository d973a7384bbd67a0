"""Runs the jobs of a batch, with a progress bar. A job that fails does not stop the others."""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Generator
from pathlib import Path

from tqdm import tqdm

from eusr_tf.batch.console import print_output_path
from eusr_tf.batch.planning import UpscaleJob, describe_failure
from eusr_tf.images.reading import read_image
from eusr_tf.images.writing import write_stream
from eusr_tf.inference.upscaler import Upscaler
from eusr_tf.parallel import THREADS, map_in_threads
from eusr_tf.storage.files import is_stream

_MAX_PARALLEL_PIXELS = 2**23  # Jobs with larger outputs run one at a time.


def run_jobs(
    jobs: list[UpscaleJob],
    upscaler: Upscaler,
    quality: int | None,
    keep_location: bool,
    *,
    on_progress: Callable[[float], object] = lambda fraction: None,
    on_output: Callable[[Path], object] = print_output_path,
) -> list[str]:
    """Run `jobs` through `upscaler`, and return a message for each one that failed.

    `on_progress` receives the completed fraction of the batch, from any thread, and cancels the
    batch by raising KeyboardInterrupt. `on_output` receives the path of each output file.
    """
    total_pixels = sum(math.prod(job.size) for job in jobs)
    completed_pixels = 0.0
    progress_lock = threading.Lock()
    progress_bar = tqdm(
        desc=f"0/{len(jobs)} files",
        total=total_pixels,
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
        disable=None,
        leave=False,
    )

    def run_job(cancelled: threading.Event, job: UpscaleJob) -> str | None:
        def report_progress(fraction: float) -> None:
            nonlocal completed_pixels
            if cancelled.is_set():
                raise KeyboardInterrupt
            with progress_lock:
                completed_pixels += fraction * math.prod(job.size)
                progress_bar.update(int(fraction * math.prod(job.size)))
                on_progress(min(completed_pixels / total_pixels, 1))

        try:
            write_stream(
                job.output_path,
                upscaler.upscale_to_stream(read_image(job.input_file.get_file()), report_progress),
                job.format,
                quality=quality if job.format.quality else None,
                keep_location=keep_location,
                provenance=job.provenance,
                replace=job.replace,
            )
        except BrokenPipeError:
            raise
        except Exception as error:  # Each codec and runtime has its own exception types.
            return describe_failure(job.input_file, error)
        return None

    def iter_outcomes() -> Generator[str | None]:
        groups = itertools.groupby(jobs, lambda job: math.prod(job.size) <= _MAX_PARALLEL_PIXELS)
        for is_parallel, group in groups:
            cancelled = threading.Event()
            run, thread_count = functools.partial(run_job, cancelled), THREADS if is_parallel else 1
            yield from map_in_threads(run, group, thread_count, on_exit=cancelled.set)

    failures = []
    with progress_bar, contextlib.closing(iter_outcomes()) as outcomes:
        for count, (job, failure) in enumerate(zip(jobs, outcomes, strict=True), 1):
            progress_bar.set_description_str(f"{count}/{len(jobs)} files", refresh=False)
            if failure:
                failures.append(failure)
            elif not is_stream(job.output_path):
                on_output(job.output_path)
    return failures
