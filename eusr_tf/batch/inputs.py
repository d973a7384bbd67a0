"""Expands the paths on a command line to input files."""

import dataclasses
import functools
import io
import logging
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from eusr_tf.errors import EusrError
from eusr_tf.formatting import format_list
from eusr_tf.images import IMAGE_SUFFIXES, UNREAD_SUFFIXES
from eusr_tf.images.provenance import read_output_marker
from eusr_tf.images.reading import File
from eusr_tf.storage.digests import compute_digest, compute_file_digest
from eusr_tf.storage.files import STANDARD_STREAM
from eusr_tf.storage.listing import list_directory

log = logging.getLogger(__name__)

# The stem of an output's name: the stem of its source, and a size label.
OUTPUT_STEM = re.compile(r"(.*)_(x[\d.]+|\d+x\d+|preview)", re.DOTALL)
_DIGEST_LENGTH = 32


@dataclasses.dataclass(frozen=True)
class InputFile:
    """An image to upscale."""

    path: Path
    relative_directory: Path = Path()  # Its subdirectory under an output directory.
    content: bytes | None = dataclasses.field(default=None, repr=False)  # Only from a pipe.

    def __str__(self) -> str:
        return "standard input" if self.path == STANDARD_STREAM else str(self.path)

    def get_file(self) -> File:
        """Return the argument for `read_image`: the path, or the piped content as a file."""
        if self.content is None:
            return self.path
        file = io.BytesIO(self.content)
        file.name = str(self)  # For error messages.
        return file

    @functools.cached_property
    def digest(self) -> str:
        if self.content is None:
            return compute_file_digest(self.path, _DIGEST_LENGTH)
        return compute_digest(self.content, _DIGEST_LENGTH)


def find_input_files(
    paths: Sequence[Path], recursive: bool, failures: list[str]
) -> list[InputFile]:
    """Return each image in `paths` once, and append the unreadable paths to `failures`.

    Earlier outputs are skipped, unless one is named without its source.
    """
    if STANDARD_STREAM in paths and len(paths) > 1:
        raise EusrError("- is standard input, which is one image. Give no other input with it.")
    by_real_path: dict[str, InputFile] = {}
    for path in paths:
        try:
            for input_file in _expand_path(path, recursive, failures):
                by_real_path.setdefault(os.path.realpath(input_file.path), input_file)
        except FileNotFoundError:
            failures.append(f"{path} does not exist. Check the path.")
        except OSError as error:
            failures.append(f"{path} cannot be read ({error.strerror}). Check the path.")
    return _exclude_outputs(list(by_real_path.values()), set(paths))


def _expand_path(path: Path, recursive: bool, failures: list[str]) -> list[InputFile]:
    if path == STANDARD_STREAM:
        if sys.stdin.isatty():
            raise EusrError("- is standard input, but nothing is piped in. Name an image.")
        return [InputFile(path, content=sys.stdin.buffer.read())]
    if not path.is_dir():  # A FIFO can be read only once.
        return [InputFile(path, content=None if path.is_file() else path.read_bytes())]

    listing = list_directory(path, recursive=recursive)
    for error in listing.errors:
        failures.append(
            f"{error.filename} cannot be read ({error.strerror}). Check its permissions."
        )
    if listing.unvisited_directories:
        log.info("Skipped the subdirectories of %s. `recursive=True` includes them.", path)
    suffixes = IMAGE_SUFFIXES | UNREAD_SUFFIXES
    images = [
        file for file in listing.files if file.suffix.lower() in suffixes and not file.is_fifo()
    ]
    if other_files := sorted(set(listing.files) - set(images)):
        log.info("Skipped, as not images: %s.", format_list(other_files))
    if not images and not listing.errors:
        preposition = "in" if recursive else "directly in"
        failures.append(f"There are no images {preposition} {path}. Give a directory of images.")
    return [InputFile(image, image.parent.relative_to(path)) for image in images]


def _exclude_outputs(input_files: list[InputFile], named_paths: set[Path]) -> list[InputFile]:
    """Return `input_files` without earlier outputs, so that a repeated command is idempotent.

    An output in `named_paths` is excluded only if its source is an input too, as with *.jpg.
    """
    stems = {file.path.parent / file.path.stem for file in input_files}

    @functools.cache
    def compute_digests() -> set[str]:
        return {file.digest for file in input_files if os.access(file.path, os.R_OK)}

    def is_output(path: Path) -> bool:
        marker = read_output_marker(path)
        if not marker or not marker.provenance:
            return False
        if path not in named_paths:
            return True
        match = OUTPUT_STEM.fullmatch(path.stem)
        if match and any(path.parent / stem in stems for stem in list_source_stems(match[1])):
            return True
        return marker.provenance.source in compute_digests()

    outputs = dict.fromkeys(file.path for file in input_files if is_output(file.path))
    if outputs:
        log.info("Skipped, as earlier outputs: %s.", format_list(list(outputs)))
    return [file for file in input_files if file.path not in outputs]


def list_source_stems(stem: str) -> set[str]:
    """Return `stem`, and `stem` without the tag that a name collision may have appended."""
    return {stem, stem.rpartition("_")[0] or stem}
