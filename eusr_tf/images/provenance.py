"""What an output file records about itself: the digest of its source, and its settings.

The Software tag is "eusr_tf", and the ImageHistory tag contains the provenance as JSON. In BMP, TGA
and DDS, the EXIF data follows the pixels. Files from `write_image` have no provenance.
"""

import contextlib
import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image
from PIL.ExifTags import Base

from eusr_tf.images import exif

_VERSION = 2  # Version 1 also had "origin", a digest of the source's path, which is ignored.
_LENGTH_DIGITS = 12
SEARCH_BYTES = 2**18  # The tags are within this distance of the start or the end of a file.


@dataclasses.dataclass(frozen=True, eq=False)
class Provenance:
    """The job that made an output. Two are equal if they describe the same job."""

    source: str  # A digest of the source's content.
    settings: dict[str, Any]  # JSON values. None is equivalent to a missing key.

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Provenance)
            and self.source == other.source
            and not self.list_changed_settings(other)
        )

    def list_changed_settings(self, other: Provenance) -> list[str]:
        """Return the names of the settings whose values differ in `other`."""
        names = self.settings | other.settings
        return [name for name in names if self.settings.get(name) != other.settings.get(name)]

    def to_json(self) -> str:
        """Return the stored text. `encoders.write_length_field` fills in the file's length."""
        fields = {"version": _VERSION, "source": self.source, "settings": self.settings}
        return json.dumps(fields | {"length": "0" * _LENGTH_DIGITS})


@dataclasses.dataclass(frozen=True)
class OutputMarker:
    """The mark of a file that this package wrote."""

    provenance: Provenance | None
    edited: bool = False  # An editor that keeps the tags changes the length of the file.


def format_length_field(length: int) -> bytes:
    """Return the JSON member that records a file of `length` bytes."""
    return b'"length": "%0*d"' % (_LENGTH_DIGITS, length)


def has_output_marker(path: Path) -> bool:
    return read_output_marker(path) is not None


def read_unedited_provenance(path: Path) -> Provenance | None:
    """Return the provenance of `path`. None means that the file belongs to the user."""
    marker = read_output_marker(path)
    return marker.provenance if marker and not marker.edited else None


def read_output_marker(path: Path) -> OutputMarker | None:
    """Return the marker of `path`, or None. No decoder runs, since it may reject a large file."""
    try:
        if not path.is_file():  # Opening a FIFO would block, or consume its data.
            return None
        with path.open("rb") as file:
            tags, length = _read_tags(file), os.fstat(file.fileno()).st_size
            if tags.get(Base.Software) != exif.SOFTWARE:
                return None
            text = tags.get(Base.ImageHistory)
    except exif.EXIF_ERRORS:
        return None
    with contextlib.suppress(TypeError, ValueError, KeyError):
        fields = json.loads(text or "")
        provenance = Provenance(str(fields["source"]), dict(fields["settings"]))
        return OutputMarker(provenance, edited=int(fields["length"]) != length)
    return OutputMarker(None)


def _read_tags(file: BinaryIO) -> Image.Exif:
    content = file.read(SEARCH_BYTES)
    if content[:2] in (b"II", b"MM"):
        tags, is_bigtiff = Image.Exif(), b"+" in content[2:4]
        tags.bigtiff, tags.endian = is_bigtiff, "<" if content[:2] == b"II" else ">"
        offset = content[8:16] if is_bigtiff else content[4:8]
        tags.load_from_fp(file, int.from_bytes(offset, "little" if tags.endian == "<" else "big"))
        return tags
    if content[4:12] == b"ftypavif":  # Its tags follow the ICC profile, which may be large.
        content += file.read(2**22)
    elif not content.startswith((b"\xff\xd8", b"\x89PNG")):  # In the others, the tags come last.
        file.seek(max(file.seek(0, os.SEEK_END) - SEARCH_BYTES, 0))
        content = file.read()
    if exif.SOFTWARE.encode() in content:
        for match in re.finditer(rb"MM\0\*\0\0\0\x08|II\*\0\x08\0\0\0", content):
            if Base.Software in (tags := exif.parse_exif(content[match.start() :])):
                return tags
    return Image.Exif()
