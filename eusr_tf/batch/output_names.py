"""Assigns each input the name of its earlier output, or else an unused name."""

import collections
import dataclasses
import itertools
import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from eusr_tf.batch.inputs import OUTPUT_STEM, InputFile, list_source_stems
from eusr_tf.images.provenance import Provenance, read_unedited_provenance

_MAX_NAME_BYTES = 255 - 8  # The limit of file systems, less room for a collision tag.


@dataclasses.dataclass(frozen=True)
class NameRequest:
    """An input that needs an output name in `directory`."""

    input_file: InputFile
    provenance: Provenance
    directory: Path
    ending: str  # Such as "_x4.jpg".

    @property
    def changes_format(self) -> bool:
        return not self.ending.endswith(self.input_file.path.suffix)

    def format_name(self, tag: str = "") -> str:
        """Return the output's file name, with the collision `tag` after the stem."""
        max_bytes = _MAX_NAME_BYTES - len(self.ending.encode())
        stem = self.input_file.path.stem[:max_bytes]
        while len(os.fsencode(stem)) > max_bytes:
            stem = stem[:-1]
        return f"{stem}{tag}{self.ending}"


def _normalize_name(name: str) -> str:
    """Return `name` as compared by file systems that ignore case and Unicode normalization."""
    return unicodedata.normalize("NFC", name).casefold()


class _DirectoryIndex:
    """One listing of an output directory, so that assigning a name takes constant time."""

    def __init__(self, directory: Path, protected_paths: set[str]) -> None:
        try:
            names = sorted(os.listdir(directory), key=lambda name: (len(name), name))
        except OSError:  # It does not exist yet, or `check_writable` will report the cause.
            names = []
        self._used_names = set(map(_normalize_name, names))
        self._protected_paths = protected_paths
        # Possible outputs, under each name that they would have had without a collision.
        self._candidates: dict[str, list[Path]] = collections.defaultdict(list)
        for name in names:
            stem, suffix = os.path.splitext(name)
            if match := OUTPUT_STEM.fullmatch(stem):
                for source_stem in list_source_stems(match[1]):
                    default_name = _normalize_name(f"{source_stem}_{match[2]}{suffix}")
                    self._candidates[default_name].append(directory / name)
        self._outputs: dict[tuple[str, str], dict[Path, Provenance]] = collections.defaultdict(dict)
        self._counters: dict[str, Iterator[int]] = collections.defaultdict(
            lambda: itertools.count(2)
        )

    def take_earlier_name(self, request: NameRequest) -> str | None:
        """Reserve and return the name of an unedited output of the same source, if there is one."""
        default_name = _normalize_name(request.format_name())
        for path in self._candidates.pop(default_name, ()):
            if not path.is_symlink() and (provenance := read_unedited_provenance(path)):
                self._outputs[default_name, provenance.source][path] = provenance
        outputs = self._outputs[default_name, request.provenance.source]
        same_job = (path for path in outputs if outputs[path] == request.provenance)
        for path in itertools.chain(same_job, outputs):
            if str(path) not in self._protected_paths:
                self._protected_paths.add(str(path))
                return path.name
        return None

    def take_new_name(self, request: NameRequest) -> str:
        """Reserve and return an unused name: after a collision, a_bmp_x4.png or a_2_x4.png."""
        tags, suffix = [""], request.input_file.path.suffix[1:]
        if request.changes_format and suffix.isalnum() and len(suffix.encode()) <= 4:
            tags.append(f"_{suffix}")
        numbers = self._counters[_normalize_name(request.format_name())]
        names = map(request.format_name, itertools.chain(tags, (f"_{n}" for n in numbers)))
        name = next(name for name in names if _normalize_name(name) not in self._used_names)
        self._used_names.add(_normalize_name(name))
        return name


def assign_paths(requests: list[NameRequest], input_paths: Iterable[Path]) -> list[Path]:
    """Return a distinct output path for each of `requests`, none of which is in `input_paths`."""
    protected_paths = set(map(os.path.realpath, input_paths))
    indexes: dict[str, _DirectoryIndex] = {}
    paths = {}
    # An input that keeps its format has the first claim to the default name.
    for position, request in sorted(enumerate(requests), key=lambda item: item[1].changes_format):
        real_path = os.path.realpath(request.directory)
        if real_path not in indexes:
            indexes[real_path] = _DirectoryIndex(Path(real_path), protected_paths)
        index = indexes[real_path]
        name = index.take_earlier_name(request) or index.take_new_name(request)
        paths[position] = request.directory / name
    return [paths[position] for position in range(len(requests))]
