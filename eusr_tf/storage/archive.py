"""Named arrays with a JSON header, in one .npz file. Reading one runs no code."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from eusr_tf.errors import EusrError
from eusr_tf.storage.files import FilePermissions, open_atomically

Arrays = dict[str, np.ndarray]

_HEADER = "__header__"
_MAX_BYTES = 16 * 2**30
_READ_ERRORS = (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error)


def write_archive(
    path: Path,
    kind: str,
    version: int,
    header: dict[str, Any],
    arrays: Arrays,
    permissions: FilePermissions | None = None,
) -> None:
    """Write `header` and `arrays` to `path` atomically, in `version` of the format `kind`."""
    text = json.dumps({"format": f"eusr_tf {kind}", "version": version, **header})
    with open_atomically(path, permissions=permissions) as file:
        np.savez(file, allow_pickle=False, **{_HEADER: np.array(text)}, **arrays)


def read_archive(
    path: Path, kind: str, version: int | None, *, header_only: bool = False
) -> tuple[dict[str, Any], Arrays]:
    """Return the header and arrays of `path`, of format `kind` up to `version` (None: any)."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_BYTES:
                raise ValueError("it unpacks to more than 16 GiB")
        with np.load(path, allow_pickle=False) as file:
            header = json.loads(str(file[_HEADER]))
            if header["format"] != f"eusr_tf {kind}":
                raise ValueError(f"its format is '{header['format']}'")
            if version and header["version"] > version:
                raise EusrError(f"{path} was written by a newer eusr_tf. Upgrade to open it.")
            names = [] if header_only else file.files
            return header, {name: file[name] for name in names if name != _HEADER}
    except _READ_ERRORS as error:
        raise EusrError(
            f"{path} is corrupt, or is not a {kind} file that `eusr train` wrote ({error}). "
            "Use another copy."
        ) from error
