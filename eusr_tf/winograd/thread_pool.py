"""Runs the parts of a job in parallel."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from eusr_tf.parallel import CORES


class ForkJoinPool:
    """A part that forks again must use another pool, or the threads could deadlock."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(CORES)

    def __call__[T](self, run_part: Callable[[int], T], part_count: int) -> list[T]:
        """Return `run_part(index)` for each index. The calling thread runs the first part."""
        futures = [self._executor.submit(run_part, index) for index in range(1, part_count)]
        return [run_part(0), *(future.result() for future in futures)]
