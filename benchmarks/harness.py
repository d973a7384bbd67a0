"""Times the jobs of jobs.py, each in a process of its own. It needs Linux."""

import contextlib
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

MAX_ROUNDS = 5

type Figures = dict[str, float]


class Job(NamedTuple):
    function_name: str
    arguments: dict[str, Any]


class Result(NamedTuple):
    seconds: float  # The median.
    peak_bytes: float
    flops: float


def prepare_job(job: Job) -> Callable[[], Figures]:
    """Return a function that calls `job` once in this process, and returns its figures."""
    import jobs

    call = getattr(jobs, job.function_name)(**job.arguments)

    def measure_call() -> Figures:
        start = time.perf_counter()
        output = call()
        seconds = time.perf_counter() - start
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        figures = {"seconds": seconds, "peak_bytes": peak_bytes, "flops": 0}
        return figures | output if isinstance(output, dict) else figures

    return measure_call


@contextlib.contextmanager
def start_worker(job: Job) -> Iterator[Callable[[], Figures]]:
    """Yield `prepare_job(job)` from a new process, once that process is ready."""
    command = [sys.executable, __file__, json.dumps(job)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:

        def read_reply() -> Figures:
            if not (line := process.stdout.readline()):
                raise RuntimeError(f"The worker of {job} failed.")
            return json.loads(line)

        def request_call() -> Figures:
            print(file=process.stdin, flush=True)
            return read_reply()

        read_reply()
        yield request_call


def compare_jobs(jobs: list[Job], seconds_per_job: float, in_process: bool) -> list[Result]:
    """Return the result of each of `jobs`, which run round-robin so that any drift affects all.

    Rounds continue until the jobs have taken `seconds_per_job` on average, up to MAX_ROUNDS.
    """
    with contextlib.ExitStack() as stack:
        calls = [
            prepare_job(job) if in_process else stack.enter_context(start_worker(job))
            for job in jobs
        ]
        deadline = time.perf_counter() + seconds_per_job * len(jobs)
        rounds = [[call() for call in calls]]
        while time.perf_counter() < deadline and len(rounds) < MAX_ROUNDS:
            rounds.append([call() for call in calls])
    return [
        Result(
            statistics.median(figures["seconds"] for figures in samples),
            max(figures["peak_bytes"] for figures in samples),
            samples[0]["flops"],
        )
        for samples in zip(*rounds, strict=True)
    ]


def serve_job(job: Job) -> None:
    """Reply once when `job` is prepared, and then with one call's figures per input line."""
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # Libraries print too.
        measure_call = prepare_job(job)
        print("{}", file=replies, flush=True)
        for _ in sys.stdin:
            print(json.dumps(measure_call()), file=replies, flush=True)


if __name__ == "__main__":
    serve_job(Job(*json.loads(sys.argv[1])))
    os._exit(0)  # TensorFlow and PyTorch take seconds to shut down.
