"""The output directory of `eusr compare`, with a manifest of the files that it wrote."""

import contextlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path

from eusr_tf.formatting import format_list
from eusr_tf.storage.digests import compute_digest, compute_file_digest
from eusr_tf.storage.files import open_atomically, read_permissions, write_text
from eusr_tf.storage.outputs import check_output

log = logging.getLogger(__name__)

_MANIFEST_NAME = ".eusr-report.json"
_DIGEST_LENGTH = 16


class ReportDirectory:
    """Writes the files `names` in the directory `path`, with the permissions of `score_paths`.

    It replaces only the unmodified files of an earlier report, unless `overwrite` is set.
    """

    def __init__(
        self, path: Path, names: Sequence[str], score_paths: Sequence[Path], *, overwrite: bool
    ) -> None:
        self._path, self._score_paths = path, score_paths
        self._digests: dict[str, list[str]] = {}  # The manifest, by file name.
        self._written: set[str] = set()
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            manifest = json.loads((path / _MANIFEST_NAME).read_bytes())
            self._digests = {x: list(y) for x, y in manifest.items() if Path(x).name == x}
        self._replaces = {
            name: check_output(
                path / name,
                "output",
                overwrite=overwrite,
                is_same_job=self._is_listed,
                inputs=score_paths,
            )
            for name in names
        }

    def write_file(self, name: str, content: bytes, image_paths: Sequence[Path] = ()) -> None:
        """Write `content` to the file `name`, whose permissions `image_paths` limit too."""
        path = self._path / name
        # The manifest is written first, with both digests, so that it survives an interruption.
        old_digests = [compute_file_digest(path, _DIGEST_LENGTH)] if self._is_listed(path) else []
        self._digests[name] = [*old_digests, compute_digest(content, _DIGEST_LENGTH)]
        self._write_manifest()
        permissions = read_permissions(*self._score_paths, *image_paths)
        with open_atomically(path, permissions=permissions, replace=self._replaces[name]) as file:
            file.write(content)
        self._written.add(name)

    def remove_stale_files(self) -> None:
        """Remove the files of an earlier report that this one lacks, unless they were edited."""
        removed, edited = [], []
        for name in sorted(self._digests.keys() - self._written):
            path = self._path / name
            if self._is_listed(path):
                path.unlink()
                removed.append(name)
            elif path.exists():
                edited.append(name)
            del self._digests[name]
        self._write_manifest()
        if removed:
            log.info("Removed these files of an earlier report: %s.", format_list(removed))
        if edited:
            log.warning("Kept these edited files of an earlier report: %s.", format_list(edited))

    def _is_listed(self, path: Path) -> bool:
        """Return whether `path` is a regular file whose current content the manifest lists."""
        if path.name not in self._digests or path.is_symlink() or not path.is_file():
            return False
        return compute_file_digest(path, _DIGEST_LENGTH) in self._digests[path.name]

    def _write_manifest(self) -> None:
        text = json.dumps(self._digests, indent=1) + "\n"
        write_text(
            self._path / _MANIFEST_NAME, text, permissions=read_permissions(*self._score_paths)
        )
