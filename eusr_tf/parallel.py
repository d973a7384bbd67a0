"""An ordered thread map with bounded memory."""

import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor

# The cores that this process may use: a cluster job often has a few of many.
CORES = int(os.environ.get("NUMBA_NUM_THREADS") or os.process_cpu_count() or 1)
# Each thread keeps an image and its temporaries, so more would cost memory for little gain.
THREADS = min(CORES, 8)


def map_in_threads[T, R](
    function: Callable[[T], R],
    items: Iterable[T],
    threads: int = THREADS,
    on_exit: Callable[[], None] = lambda: None,
    ahead: int = 0,
) -> Generator[R]:
    """Yield `function(item)` for each of `items`, in order, computed in `threads` threads.

    Args:
        on_exit: Called when iteration ends, so that it can cancel running calls after Ctrl-C.
        ahead: The number of extra items that keep the threads busy while the caller uses a result.
    """
    pool = ThreadPoolExecutor(threads)
    try:
        yield from pool.map(function, items, buffersize=threads + ahead)
    finally:
        on_exit()
        pool.shutdown(cancel_futures=True)
