"""Content digests, which identify images, models and files whatever their names are.

Runs, score files and output images store these values, so none of them may change.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

_SHA256_LENGTH = 64  # Hexadecimal digits.
_SHORT_LENGTH = 16


def compute_digest(content: bytes | str, length: int = _SHA256_LENGTH) -> str:
    """Return the first `length` hexadecimal digits of the SHA-256 of `content` (text as UTF-8)."""
    encoded = content.encode() if isinstance(content, str) else content
    return hashlib.sha256(encoded).hexdigest()[:length]


def compute_file_digest(path: Path, length: int = _SHA256_LENGTH) -> str:
    """Return `compute_digest` of the contents of `path`, which are read in chunks."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:length]


def compute_array_digest(arrays: Iterable[np.ndarray], prefix: str = "") -> str:
    """Return the 16-digit digest of the text `prefix` followed by the bytes of `arrays`."""
    digest = hashlib.sha256(prefix.encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:_SHORT_LENGTH]


def compute_pixel_digest(image: np.ndarray) -> str:
    """Return the 16-digit digest of the shape and pixels of `image`, whatever its file format."""
    return compute_array_digest([image], repr(image.shape))


def compute_git_blob_id(path: Path) -> str:
    """Return the id that git gives to the contents of `path`, the only hash that GitHub lists."""
    header = b"blob %d\0" % path.stat().st_size
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha1(header)).hexdigest()
