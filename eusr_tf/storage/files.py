"""The writer of every output: an interruption leaves the old file or the new one, never a part."""

import contextlib
import functools
import os
import shutil
import stat
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from eusr_tf.errors import EusrError

PARTIAL = ".eusr-partial-"  # The name prefix of temporary files.
STANDARD_STREAM = Path("-")  # Standard input or output.

_STAGING_SUFFIX = ".staging"
_DESCRIPTOR_PATHS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")


class FilePermissions(NamedTuple):
    """A source file's mode and group ID. An output is no more accessible than its source."""

    mode: int
    group: int

    def to_mode(self, group: int) -> int:
        """Return the widest mode for an output file whose group ID is `group`."""
        mode = self.mode & 0o066 | 0o600
        if group != self.group:  # For the source, the members of this group are "others".
            mode &= 0o606 | (mode & 0o006) << 3
        return mode


def read_permissions(*paths: Path | None) -> FilePermissions | None:
    """Return the permissions common to the regular files in `paths`, or None if there is none."""
    statuses = [os.stat(path) for path in paths if path and os.path.isfile(path)]
    if not statuses:
        return None
    mode, group = 0o666, statuses[0].st_gid
    for status in statuses:
        mode &= FilePermissions(status.st_mode, status.st_gid).to_mode(group)
    return FilePermissions(mode, group)


def is_stream(path: Path) -> bool:
    """Return whether `path` is `-`, a FIFO, a character device or an open descriptor."""
    return (
        path == STANDARD_STREAM
        or os.path.abspath(path).startswith(_DESCRIPTOR_PATHS)
        or path.is_fifo()
        or path.is_char_device()
    )


@contextlib.contextmanager
def open_atomically(
    path: Path, *, permissions: FilePermissions | None = None, replace: bool = True
) -> Iterator[BinaryIO]:
    """Yield an empty, seekable binary file whose content becomes `path` if the block succeeds.

    The caller must not close the file. Parent directories are created. A stream (see `is_stream`)
    is written through when the block ends.

    Args:
        path: The output path.
        permissions: Those of the source, which limit the output's.
        replace: If false, a file that exists at `path` when the block ends is an error.
    """
    with _report_write_errors(path):
        if is_stream(path):
            with tempfile.TemporaryFile() as file:
                yield file
                file.seek(0)
                _copy_to_stream(file, path)
            return
        with _create_temporary_file(path, permissions) as (file, temporary_path):
            yield file
            file.flush()
            os.fsync(file.fileno())
            if not replace:
                _check_absent(path)
            if sys.platform == "win32":  # Windows cannot rename an open file.
                file.close()
            temporary_path.replace(path)


@contextlib.contextmanager
def stage_atomically(
    path: Path, *, permissions: FilePermissions | None = None, replace: bool = True
) -> Iterator[Path]:
    """Yield a nonexistent path, for a library that writes a file or a directory by its name.

    The path is inside a private temporary directory, which the caller may also use for
    intermediate files. If the block succeeds, what is at that path becomes `path`. A directory
    never replaces anything. The parameters are those of `open_atomically`.
    """
    anchor = Path(tempfile.gettempdir(), path.name) if is_stream(path) else path
    # The temporary file stays empty. Its lock marks the staging directory as in use.
    with _report_write_errors(path), _create_temporary_file(anchor, None) as (_, lock_path):
        staging_directory = Path(f"{lock_path}{_STAGING_SUFFIX}")
        try:
            staging_directory.mkdir(0o700)
            staged_path = staging_directory / path.name
            yield staged_path
            if staged_path.is_dir():
                _check_absent(path)
                restrict_directory(staged_path, permissions)
                staged_path.rename(path)
            else:
                with (
                    staged_path.open("rb") as staged_file,
                    open_atomically(path, permissions=permissions, replace=replace) as file,
                ):
                    shutil.copyfileobj(staged_file, file)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def restrict_directory(directory: Path, permissions: FilePermissions | None) -> None:
    """Deny access to `directory` to the users who cannot read a source with `permissions`."""
    if permissions:
        status = directory.stat()
        mode = permissions.to_mode(status.st_gid)
        denied_bits = (0 if mode & 0o040 else 0o070) | (0 if mode & 0o004 else 0o007)
        with contextlib.suppress(OSError):  # Some file systems have no permissions.
            directory.chmod(stat.S_IMODE(status.st_mode) & ~denied_bits)


def write_text(path: Path, text: str, *, permissions: FilePermissions | None = None) -> None:
    """Write `text` to `path` as UTF-8, through `open_atomically`."""
    with open_atomically(path, permissions=permissions) as file:
        file.write(text.encode(errors="backslashreplace"))


def remove_partial_files(directory: Path) -> None:
    """Remove the temporary files that killed writers left in `directory`."""
    for path in directory.glob(f"{PARTIAL}*"):
        with contextlib.suppress(OSError):
            with path.open("rb+") as file:
                if not _try_lock(file):
                    continue
                if sys.platform == "win32":  # There, removal fails while a writer has it open.
                    file.close()
                path.unlink()
            shutil.rmtree(f"{path}{_STAGING_SUFFIX}", ignore_errors=True)


# Listing the directory for every output would take quadratic time in a large batch.
_remove_partial_files_once = functools.cache(remove_partial_files)


def check_writable(path: Path, label: str, *, directory: bool) -> None:
    """Raise EusrError unless a file, or a `directory`, can be written at `path`.

    `label` names the argument in the message, as in "`output`".
    """
    if not directory and is_stream(path):
        return
    try:
        if path.exists() and path.is_dir() != directory:
            actual, expected = ("file", "directory") if directory else ("directory", "file")
            raise EusrError(f"{label}: {path} is a {actual}. Give the name of a {expected}.")
        start = path.absolute() if directory else path.absolute().parent
        parent = next(ancestor for ancestor in (start, *start.parents) if ancestor.exists())
    except OSError as error:
        raise EusrError(
            f"{label}: cannot write {path} ({error.strerror}). Choose another path."
        ) from error
    # new/../a does not exist now, so it would pass every check, but it is a once new/ is created.
    if ".." in start.relative_to(parent).parts:
        raise EusrError(f"{label}: {path} has .. after a nonexistent directory. Remove both.")
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise EusrError(f"{label}: cannot write in {parent}. Choose another path.")


@contextlib.contextmanager
def _report_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError in the block to an EusrError that names `path`."""
    try:
        yield
    except BrokenPipeError:
        raise  # The reader has exited, which the command line does not report.
    except OSError as error:
        raise EusrError(
            f"Cannot write {path}: {error.strerror or error}. Check the path and the free space."
        ) from error


def _check_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise EusrError(f"{path} was created by another program meanwhile. Run this again.")


def _copy_to_stream(file: BinaryIO, path: Path) -> None:
    if path == STANDARD_STREAM:
        sys.stdout.flush()
        shutil.copyfileobj(file, sys.stdout.buffer)
        sys.stdout.buffer.flush()
    else:
        with path.open("ab") as stream:
            shutil.copyfileobj(file, stream)


@contextlib.contextmanager
def _create_temporary_file(
    path: Path, permissions: FilePermissions | None
) -> Iterator[tuple[BinaryIO, Path]]:
    """Yield a new, locked file in the directory of `path`, and its path. Remove it afterwards."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_partial_files_once(path.parent.absolute())
    # Replacing a private file must not expose its successor.
    limits = [limit for limit in (permissions, read_permissions(path)) if limit]

    def compute_mode(group: int | None = None) -> int:
        modes = (limit.to_mode(limit.group if group is None else group) for limit in limits)
        return functools.reduce(int.__and__, modes, 0o666)

    def open_descriptor(name: str, flags: int) -> int:
        return os.open(name, flags, compute_mode())

    while True:
        temporary_path = path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:12]}")
        try:
            with open(temporary_path, "xb+", opener=open_descriptor) as file:
                _try_lock(file, blocking=True)
                if not temporary_path.exists():  # Another process removed it before the lock.
                    continue
                status = os.fstat(file.fileno())
                mode = status.st_mode & compute_mode(status.st_gid)
                if mode != stat.S_IMODE(status.st_mode):
                    with contextlib.suppress(OSError):  # Some file systems have no permissions.
                        temporary_path.chmod(mode)
                yield file, temporary_path
                return
        finally:
            with contextlib.suppress(OSError):
                temporary_path.unlink()


def _try_lock(file: BinaryIO, *, blocking: bool = False) -> bool:
    """Lock `file` until it is closed. Return False if it is in use, or cannot be locked."""
    if sys.platform == "win32":  # An open file cannot be removed there.
        return True
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX if blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
