"""Limits BLAS to one thread, since more make small matrix products slow on a busy machine."""

import contextlib
import functools
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

_get_controller = functools.cache(ThreadpoolController)
_lock = threading.Lock()
_limit = contextlib.ExitStack()
_caller_count = 0


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. The limit is process-wide, so the last caller to exit ends it."""
    global _caller_count
    with _lock:
        if not _caller_count:
            _limit.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        _caller_count += 1
    try:
        yield
    finally:
        with _lock:
            _caller_count -= 1
            if not _caller_count:
                _limit.close()
