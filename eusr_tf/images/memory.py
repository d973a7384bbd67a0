"""Rejects work that exceeds the free memory before it starts, so that it is not killed midway."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from eusr_tf.errors import EusrError

_MIN_CHECKED_BYTES = 2**28  # Querying the system takes longer than a small image does.
_CGROUP_MEMBERSHIPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def check_memory(required_bytes: int, task: str, hint: str) -> None:
    """Raise EusrError about `task`, with `hint`, if `required_bytes` are not free."""
    if required_bytes > _MIN_CHECKED_BYTES and required_bytes > (free_bytes := _get_free_bytes()):
        raise EusrError(
            f"{task} needs about {required_bytes / 1e9:.1f} GB of memory, and "
            f"{free_bytes / 1e9:.1f} GB is free. {hint}"
        )


def _get_free_bytes() -> int:
    import psutil

    free_bytes = psutil.virtual_memory().available
    with contextlib.suppress(OSError, RuntimeError):  # Windows' performance counters may be off.
        free_bytes += psutil.swap_memory().free
    used_bytes = psutil.Process().memory_info().rss
    return min([free_bytes, *(limit - used_bytes for limit in _iter_cgroup_limits())])


def _iter_cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and its ancestors, which psutil ignores."""
    try:
        memberships = _CGROUP_MEMBERSHIPS.read_text().splitlines()
    except OSError:  # Only Linux has cgroups.
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers:  # Version 2.
            root, file_name = _CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):
            root, file_name = _CGROUP_ROOT / "memory", "memory.limit_in_bytes"
        else:
            continue
        path = Path(group.lstrip("/"))
        for directory in (path, *path.parents):
            with contextlib.suppress(OSError, ValueError):  # It is not mounted, or it is "max".
                yield int((root / directory / file_name).read_text())
