"""The check of an output path that every command makes before it starts any work."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from eusr_tf.errors import EusrError
from eusr_tf.storage.files import check_writable, is_stream


def check_output(
    path: Path,
    argument: str,
    *,
    overwrite: bool | None = None,
    is_same_job: Callable[[Path], bool] = lambda path: False,
    inputs: Iterable[Path | None] = (),
) -> bool:
    """Raise EusrError unless the file `path` may be written. Return whether that replaces a file.

    Pass the result to `open_atomically` as `replace`. A stream is always accepted.

    Args:
        path: The output path.
        argument: The name of the argument that chose `path`, such as "output".
        overwrite: Whether any file but an input may be replaced. None if there is no such option.
        is_same_job: Returns whether the existing regular file is an unmodified output of the same
            job from the same source. It may raise an EusrError that says what differs.
        inputs: The job's input files, which are never replaced. Iterated only if `path` exists.
    """
    check_writable(path, f"`{argument}`", directory=False)
    if is_stream(path) or not os.path.lexists(path):
        return False
    hint = f"Choose another `{argument}`"
    if path.exists() and not path.is_file():
        raise EusrError(f"{path} is not a regular file. {hint}.")
    if path.exists() and any(other and other.exists() and path.samefile(other) for other in inputs):
        raise EusrError(f"{path} is an input, which is never replaced. {hint}.")
    if overwrite or (not path.is_symlink() and is_same_job(path)):
        return True
    if overwrite is not None:
        hint += ", or pass `overwrite=True` to replace it"
    raise EusrError(f"{path} already exists, and is not an output of this same job. {hint}.")
