"""The directory walk of every command that takes a directory of images."""

import dataclasses
import os
from pathlib import Path

_HIDDEN_DIRECTORY_PREFIXES = (".", "@eaDir")  # Synology keeps its thumbnails in @eaDir.


@dataclasses.dataclass
class DirectoryListing:
    """The visible `files` under a directory, sorted, and everything that the walk skipped."""

    files: list[Path] = dataclasses.field(default_factory=list)
    hidden_files: list[Path] = dataclasses.field(default_factory=list)
    hidden_directories: list[Path] = dataclasses.field(default_factory=list)
    repeated_directories: list[Path] = dataclasses.field(default_factory=list)  # Through links.
    unvisited_directories: list[Path] = dataclasses.field(default_factory=list)  # Not recursive.
    errors: list[OSError] = dataclasses.field(default_factory=list)  # Unreadable directories.


def list_directory(directory: Path, *, recursive: bool = True) -> DirectoryListing:
    """List `directory`, and its subdirectories if `recursive`, following each link once."""
    listing, visited = DirectoryListing(), set()
    walk = directory.walk(on_error=listing.errors.append, follow_symlinks=True)
    for parent, children, file_names in walk:
        if (real_path := os.path.realpath(parent)) in visited:
            listing.repeated_directories.append(parent)
            children.clear()
            continue
        visited.add(real_path)
        hidden = {child for child in children if child.startswith(_HIDDEN_DIRECTORY_PREFIXES)}
        listing.hidden_directories += [parent / child for child in sorted(hidden)]
        children[:] = sorted(set(children) - hidden)
        if not recursive:
            listing.unvisited_directories += [parent / child for child in children]
            children.clear()
        for name in sorted(file_names):
            (listing.hidden_files if name.startswith(".") else listing.files).append(parent / name)
    listing.files.sort()
    return listing
