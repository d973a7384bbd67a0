"""Downloads that are verified by hash, and the cache and assets directories."""

import contextlib
import functools
import os
import urllib.parse
from pathlib import Path

import platformdirs
from tqdm import tqdm

from eusr_tf.errors import EusrError
from eusr_tf.storage.digests import compute_file_digest, compute_git_blob_id

HOST = "https://raw.githubusercontent.com"

_RANGE_NOT_SATISFIABLE = 416


def is_offline() -> bool:
    """Return whether EUSR_OFFLINE forbids downloads."""
    return os.environ.get("EUSR_OFFLINE", "").lower() not in ("", "0", "false", "no")


def get_cache_directory() -> Path:
    """Return EUSR_CACHE, which is by default in the user's cache directory."""
    directory = os.environ.get("EUSR_CACHE") or platformdirs.user_cache_path("eusr_tf")
    return Path(directory).expanduser()


def get_assets_directory() -> Path:
    """Return EUSR_ASSETS, which contains the benchmark sets and the metrics' weights."""
    return Path(os.environ.get("EUSR_ASSETS") or get_cache_directory() / "assets").expanduser()


def get_github_url(*parts: str) -> str:
    """Return the URL of the file whose repository, commit and path are `parts`."""
    return f"{HOST}/{urllib.parse.quote('/'.join(parts))}"


def has_hash(path: Path, expected_hash: str) -> bool:
    """Return whether the file at `path` has `expected_hash`: "sha256:HEX" or "git:BLOB_ID"."""
    algorithm, _, value = expected_hash.partition(":")
    return value == (compute_git_blob_id(path) if algorithm == "git" else compute_file_digest(path))


def fetch_file(path: Path, url: str, expected_hash: str, *, progress: bool = True) -> Path:
    """Return `path`, after downloading `url` to it unless it exists.

    The file must have `expected_hash` (see `has_hash`). An interrupted download continues on the
    next call. `progress` enables a progress bar.
    """
    hint = f"Download {url} and save it as {path}."
    if path.exists():
        if not has_hash(path, expected_hash):
            raise EusrError(f"{path} is not the published file: its hash differs. {hint}")
        return path
    if is_offline():
        raise EusrError(f"{path.name} is missing, and EUSR_OFFLINE is set. {hint}")
    import filelock
    import httpx2

    partial_path = path.with_name(f".{path.name}.part")
    lock_path = partial_path.with_suffix(".lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(lock_path):
            if path.exists():  # Another process downloaded it while this one waited.
                return path
            _append_download(url, partial_path, progress)
            if not has_hash(partial_path, expected_hash):
                partial_path.unlink()
                raise EusrError(
                    f"The download of {path.name} has the wrong hash. Try again, or: {hint}"
                )
            partial_path.replace(path)
    except (OSError, httpx2.HTTPError) as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise EusrError(
            f"{path.name} could not be downloaded ({reason}). Try again, or: {hint}"
        ) from error
    with contextlib.suppress(OSError):
        lock_path.unlink()
    return path


def _append_download(url: str, path: Path, progress: bool) -> None:
    """Append to the file at `path` the bytes of `url` that it lacks."""
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.file_download import http_get

    progress_bar = functools.partial(tqdm, leave=False, disable=None if progress else True)
    # `http_get` takes any URL and sends no token. It waits after status 429, and resumes with a
    # range request after a timeout or a dropped connection.
    with path.open("ab") as file:
        try:
            http_get(
                url,
                file,
                resume_size=file.tell(),
                headers={"Accept-Encoding": "identity"},  # So that ranges count the file's bytes.
                displayed_filename=url.rpartition("/")[2],
                tqdm_class=progress_bar,  # type: ignore[arg-type]
            )
        except HfHubHTTPError as error:
            if error.response.status_code != _RANGE_NOT_SATISFIABLE:  # Nothing is left to append.
                raise
