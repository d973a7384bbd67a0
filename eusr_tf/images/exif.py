"""The EXIF allowlist: the capture date, the camera and its settings, captions and attribution.

Any other tag may contain the owner's name, a serial number or a location.
"""

import contextlib
import struct
from collections.abc import Iterable, Mapping
from typing import Any

from PIL import Image, TiffTags
from PIL.ExifTags import IFD, Base
from PIL.TiffImagePlugin import IFDRational, ImageFileDirectory_v2

SOFTWARE = "eusr_tf"  # Marks the files that this package wrote.
# Corrupt tags raise any of these. They are no reason to reject valid pixels.
EXIF_ERRORS = (OSError, ValueError, TypeError, AttributeError, SyntaxError, struct.error)

MAIN_TAGS = (
    *(Base.Make, Base.Model, Base.DateTime, Base.Rating),
    *(Base.ImageDescription, Base.Artist, Base.Copyright),
    *(Base.XPTitle, Base.XPComment, Base.XPAuthor, Base.XPKeywords, Base.XPSubject),  # Windows'.
)
# TIFF files keep these beside the main tags, since tifffile writes no EXIF directory.
FLAT_TAGS = (Base.DateTimeOriginal, Base.UserComment)
_CAPTURE_TAGS = (
    *(Base.DateTimeOriginal, Base.DateTimeDigitized, Base.LensMake, Base.LensModel),
    *(Base.OffsetTime, Base.OffsetTimeOriginal, Base.OffsetTimeDigitized),
    *(Base.SubsecTime, Base.SubsecTimeOriginal, Base.SubsecTimeDigitized),
    *(0xA436, 0xA437, 0xA438),  # EXIF 3.0's title, photographer and editor.
    *(Base.ExifVersion, Base.UserComment, Base.ColorSpace, Base.LensSpecification),
    *(Base.ExposureTime, Base.FNumber, Base.ISOSpeedRatings, Base.SensitivityType),
    *(Base.ShutterSpeedValue, Base.ApertureValue, Base.MaxApertureValue, Base.BrightnessValue),
    *(Base.ExposureProgram, Base.ExposureMode, Base.ExposureBiasValue, Base.MeteringMode),
    *(Base.FocalLength, Base.FocalLengthIn35mmFilm, Base.DigitalZoomRatio, Base.SubjectDistance),
    *(Base.Flash, Base.LightSource, Base.WhiteBalance, Base.SceneCaptureType),
)
_TAG_TYPES: dict[int, int] = {
    Base.ShutterSpeedValue: TiffTags.SIGNED_RATIONAL,
    Base.BrightnessValue: TiffTags.SIGNED_RATIONAL,
    Base.ExposureBiasValue: TiffTags.SIGNED_RATIONAL,
    Base.UserComment: TiffTags.UNDEFINED,
}
_BIG_ENDIAN_HEADER, _LITTLE_ENDIAN_HEADER = b"MM\0*\0\0\0\x08", b"II*\0\x08\0\0\0"
_ARRAY_DESCRIPTIONS = ('{"shape"', "ImageJ=", "<?xml")  # They describe the old pixels' layout.


def parse_exif(data: bytes | None) -> Image.Exif:
    exif = Image.Exif()
    try:
        exif.load(data or b"")
    except EXIF_ERRORS:
        return Image.Exif()
    return exif


def get_ifd(tags: Image.Exif, ifd: IFD) -> dict[int, Any]:
    with contextlib.suppress(KeyError, *EXIF_ERRORS):
        return tags.get_ifd(ifd)
    return {}


def get_dpi(tags: Image.Exif) -> tuple[float, float] | None:
    """Return the horizontal and vertical pixels per inch in `tags`, or None."""
    with contextlib.suppress(KeyError, *EXIF_ERRORS):
        unit = {2: 1, 3: 2.54}[tags.get(Base.ResolutionUnit, 2)]
        return float(tags[Base.XResolution]) * unit, float(tags[Base.YResolution]) * unit
    return None


def build_exif(
    source: Image.Exif,
    *,
    location: bool,
    dpi: tuple[float, float] | None = None,
    history: str | None = None,
) -> bytes:
    """Return the allowed tags of `source`, its GPS tags if `location`, `dpi` and `history`."""
    main = _select_tags(source, MAIN_TAGS)
    description = main.get(Base.ImageDescription)
    if isinstance(description, str) and description.startswith(_ARRAY_DESCRIPTIONS):
        del main[Base.ImageDescription]
    capture = _select_tags(source, _CAPTURE_TAGS) | _select_tags(
        get_ifd(source, IFD.Exif), _CAPTURE_TAGS
    )
    gps_tags = get_ifd(source, IFD.GPSInfo) if location else {}

    main = {tag: value for tag, value in main.items() if _is_writable(None, tag, value)}
    main[Base.Software] = SOFTWARE
    if history:
        main[Base.ImageHistory] = history
    if dpi:
        main[Base.XResolution], main[Base.YResolution] = (IFDRational(round(d, 3)) for d in dpi)
        main[Base.ResolutionUnit] = 2

    # A UTF-16 UserComment has the byte order of its file, so the output keeps that order.
    header = _LITTLE_ENDIAN_HEADER if source.endian == "<" else _BIG_ENDIAN_HEADER
    sub_ifds = {}
    for ifd, tags in ((IFD.Exif, capture), (IFD.GPSInfo, gps_tags)):
        if tags := {tag: value for tag, value in tags.items() if _is_writable(ifd, tag, value)}:
            sub_ifds[ifd] = _make_ifd(ifd, tags, header)
    main_ifd, appended = _make_ifd(None, main | dict.fromkeys(sub_ifds, 0), header), b""
    main_end = len(header + main_ifd.tobytes(len(header)))
    for ifd, sub_ifd in sub_ifds.items():
        main_ifd[ifd] = main_end + len(appended)
        appended += sub_ifd.tobytes(main_ifd[ifd])
    return b"Exif\0\0" + header + main_ifd.tobytes(len(header)) + appended


def _make_ifd(
    ifd: IFD | None, tags: Mapping[int, Any], header: bytes = _BIG_ENDIAN_HEADER
) -> ImageFileDirectory_v2:
    """Return `tags` as the directory `ifd`. `Image.Exif` would guess their types from values."""
    directory = ImageFileDirectory_v2(header, group=ifd)
    directory.tagtype.update({tag: _TAG_TYPES[tag] for tag in tags if tag in _TAG_TYPES})
    directory.update(tags)
    return directory


class _Latin1String(str):
    """Pillow reads text as Latin-1 and writes it as ASCII. This way, any script passes through.

    Plain bytes would not do: they would get another TIFF type, which readers do not take as text.
    """

    def encode(self, encoding: str = "", errors: str = "") -> bytes:
        return super().encode("latin-1", "replace")


def _select_tags(source: Mapping[int, Any], tags: Iterable[int]) -> dict[int, Any]:
    values = {}
    for tag in tags:
        with contextlib.suppress(KeyError, *EXIF_ERRORS):
            value = source[tag]
            values[tag] = _Latin1String(value) if isinstance(value, str) else value
    return values


def _is_writable(ifd: IFD | None, tag: int, value: Any) -> bool:
    """Return whether Pillow can serialize `value` as `tag`. A corrupt tag is dropped alone."""
    try:
        _make_ifd(ifd, {tag: value}).tobytes()
    except (ArithmeticError, *EXIF_ERRORS):
        return False
    return True
