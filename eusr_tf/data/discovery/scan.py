"""Lists the images in a directory, and records every file that is skipped."""

import collections
import os
from collections.abc import Iterable
from pathlib import Path

from eusr_tf.errors import EusrError
from eusr_tf.formatting import format_count, format_list
from eusr_tf.images import IMAGE_SUFFIXES
from eusr_tf.storage.listing import list_directory


class SkippedFiles:
    """The files and directories that were not used, by reason."""

    def __init__(self) -> None:
        self._paths: dict[tuple[str, str], list[Path]] = collections.defaultdict(list)

    def add(self, paths: Iterable[Path], reason: str, noun: str = "file") -> None:
        """Record `paths`. The text `reason` must be able to follow both "1 file" and "2 files"."""
        for path in paths:
            self._paths[noun, reason].append(path)

    def format_lines(self) -> list[str]:
        """Return one line for each reason."""
        return [
            f"Skipped {format_count(len(paths), noun)} {reason}: {_format_paths(paths)}."
            for (noun, reason), paths in self._paths.items()
        ]


def _format_paths(paths: list[Path]) -> str:
    """Return `paths` as a list that names their common directory once."""
    common = paths[0].parent
    for parent in {path.parent for path in paths}:
        while not parent.is_relative_to(common) and common != common.parent:
            common = common.parent
    if len(paths) == 1 or common == common.parent:
        return format_list(paths)
    return f"{format_list([path.relative_to(common) for path in paths])} in {common}"


def scan_images(directory: Path, label: str, skipped_files: SkippedFiles) -> list[Path]:
    """Return the sorted image files under `directory`, and add the rest to `skipped_files`.

    `label` names the argument in an error message.
    """
    if not os.path.isdir(directory):
        raise EusrError(
            f"{label}: {directory} is not a directory that can be opened. "
            "Give a directory of images."
        )
    listing = list_directory(directory)
    for error in listing.errors:
        reason = f"cannot be read ({error.strerror})"
        if Path(error.filename) == directory:
            raise EusrError(f"{label}: {directory} {reason}. Check its permissions.")
        skipped_files.add([Path(error.filename)], f"that {reason}", "directory")
    skipped_files.add(listing.repeated_directories, "already seen under another name", "directory")
    skipped_files.add(listing.hidden_directories, "with a hidden name", "directory")
    skipped_files.add(listing.hidden_files, "with a hidden name")
    images = []
    for path in listing.files:
        if (suffix := path.suffix.lower()) not in IMAGE_SUFFIXES:
            skipped_files.add([path], f"of an unsupported type ({suffix or 'no suffix'})")
        elif path.is_fifo():  # Opening it would block.
            skipped_files.add([path], "of an unsupported type (FIFO)")
        else:
            images.append(path)
    if not images:
        message = f"{label}: there are no images in {directory}. Give a directory that has some."
        raise EusrError("\n".join([message, *skipped_files.format_lines()]))
    return images


def describe_size_mismatch(
    hr_shape: tuple[int, ...], lr_shape: tuple[int, ...], scale: int
) -> str | None:
    """Return why `lr_shape` does not match `hr_shape` at `scale`, or None if it does."""
    height, width = hr_shape[:2]
    if (height // scale, width // scale) == tuple(lr_shape[:2]):
        return None
    return (
        f"it is {lr_shape[1]}x{lr_shape[0]}, but x{scale} of its {width}x{height} HR image "
        f"needs {width // scale}x{height // scale}"
    )
