"""Decoded images in one memory-mapped file, so that the system can reclaim their memory."""

import contextlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from eusr_tf.errors import EusrError
from eusr_tf.storage import files
from eusr_tf.storage.digests import compute_digest
from eusr_tf.storage.downloads import get_cache_directory

_VERSION = 3  # Increase it when decoding, resizing or the index changes.
_OWNER_ONLY = files.FilePermissions(mode=0o600, group=0)

CacheItem = np.ndarray | str | None  # An image, its decoding error, or no image at this index.


def compute_key(*parts: object) -> str:
    """Return a short digest of `parts`. Checkpoints store such keys, so they must not change."""
    return compute_digest(repr(parts), 24)


def load_cached(
    slot: str, contents: object, make_items: Callable[[], Iterable[CacheItem]]
) -> list[CacheItem]:
    """Return the items of `make_items()`, memory-mapped, and call it only on a cache miss.

    Each `slot` stores one list of items, and `contents` identifies the inputs of that list.
    """
    root = get_cache_directory()
    directory = root / "decoded" / compute_key(slot)
    files.check_writable(directory, "EUSR_CACHE", directory=True)
    pixel_path = directory / f"{compute_key(_VERSION, contents)}.bin"
    try:
        for level in (root, directory.parent, directory):
            level.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.suppress(OSError):  # Some file systems have no permissions.
            directory.parent.chmod(0o700)  # It may exist already, with a wider mode.
        with filelock.FileLock(directory / "lock"):
            entries = _read_index(pixel_path)
            if entries is None:
                for stale_path in (*directory.glob("*.json"), *directory.glob("*.bin")):
                    stale_path.unlink()
                entries = _write_items(make_items(), pixel_path)
            memory = np.memmap(pixel_path, np.uint8, "r")
    except OSError as error:
        raise EusrError(
            f"The cache in {directory} cannot be used ({error.strerror or error}). "
            "Delete it, or set EUSR_CACHE to another directory."
        ) from error
    return [
        np.ndarray(buffer=memory, **entry) if isinstance(entry, dict) else entry
        for entry in entries
    ]


def _read_index(pixel_path: Path) -> list[Any] | None:
    """Return the index entries of `pixel_path`, or None if a file is missing or truncated."""
    try:
        index = json.loads(pixel_path.with_suffix(".json").read_bytes())
        return index["entries"] if index["bytes"] == pixel_path.stat().st_size else None
    except OSError, ValueError, KeyError, TypeError:
        return None


def _write_items(items: Iterable[CacheItem], pixel_path: Path) -> list[Any]:
    """Write the images among `items` to `pixel_path`, and return an index entry for each item."""
    entries: list[Any] = []
    with files.open_atomically(pixel_path, permissions=_OWNER_ONLY) as file:
        for item in items:
            if isinstance(item, np.ndarray):
                file.write(bytes(file.tell() % item.itemsize))  # Aligns uint16.
                entries.append(
                    {"offset": file.tell(), "shape": item.shape, "dtype": item.dtype.str}
                )
                file.write(np.ascontiguousarray(item).data)
            else:
                entries.append(item)
        file.write(b"\0")  # An empty file cannot be mapped.
    # An error may be transient, as with a permission, so no index is written and a rerun retries.
    if not any(isinstance(entry, str) for entry in entries):
        index = json.dumps({"bytes": pixel_path.stat().st_size, "entries": entries})
        files.write_text(pixel_path.with_suffix(".json"), index, permissions=_OWNER_ONLY)
    return entries
