"""Whether the fast path can run in this process."""

import functools
import logging

log = logging.getLogger(__name__)


@functools.cache
def is_fast_path_available() -> bool:
    """Return whether the kernels can be loaded, and log the cause once if they cannot."""
    try:
        from eusr_tf.winograd.native import load_engine

        load_engine()
    except Exception as error:  # Numba and LLVM raise many types.
        log.warning("The fast path is off, because its kernels cannot be loaded (%.200s).", error)
        return False
    return True
