"""The output formats, and the modes and sizes that each supports."""

import math
from pathlib import Path
from typing import NamedTuple

from eusr_tf.errors import EusrError
from eusr_tf.images.memory import check_memory
from eusr_tf.storage.files import is_stream


class ImageFormat(NamedTuple):
    name: str
    suffixes: tuple[str, ...]  # The first is the default.
    max_side: int
    max_pixels: float = math.inf
    supports_alpha: bool = True
    supports_16_bits: bool = False
    supports_cmyk: bool = False
    supports_metadata: bool = True  # An ICC profile, EXIF and XMP.
    quality: int | None = None  # The default, for a lossy format.
    buffered_bytes: int = 0  # Per pixel, in an encoder that needs the full image.


_JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
JPEG = ImageFormat(
    "JPEG", _JPEG_SUFFIXES, 65_500, supports_alpha=False, supports_cmyk=True, quality=95
)
PNG = ImageFormat("PNG", (".png",), 1_000_000, supports_16_bits=True)
TIFF = ImageFormat("TIFF", (".tif", ".tiff"), 2**31, supports_16_bits=True, supports_cmyk=True)
WEBP = ImageFormat("WebP", (".webp",), 16_383, quality=95, buffered_bytes=28)
# The format allows more, but these are the limits of libavif, which browsers use.
AVIF = ImageFormat("AVIF", (".avif",), 32_768, 16_384**2, quality=90, buffered_bytes=28)
TGA = ImageFormat("TGA", (".tga",), 65_535, 10**9, supports_metadata=False, buffered_bytes=4)
DDS = TGA._replace(name="DDS", suffixes=(".dds",))
BMP = TGA._replace(name="BMP", suffixes=(".bmp",), max_side=2**31, supports_alpha=False)
BY_SUFFIX = {
    suffix: image_format
    for image_format in (JPEG, PNG, TIFF, WEBP, AVIF, BMP, TGA, DDS)
    for suffix in image_format.suffixes
}


def get_format_by_name(name: str) -> ImageFormat:
    if image_format := BY_SUFFIX.get(f".{name.lower().removeprefix('.')}"):
        return image_format
    raise EusrError(
        f"`format={name}` is unknown. Choose from: jpeg, png, webp, avif, tiff, bmp, tga, dds."
    )


def resolve_format(path: Path, name: str | None = None) -> ImageFormat:
    """Return the format of the suffix of `path`, which must agree with `name` if that is given."""
    image_format = BY_SUFFIX.get(path.suffix.lower())
    if image_format is None and name and is_stream(path):
        return get_format_by_name(name)
    if image_format is None:
        raise EusrError(
            f"{path}: the name must end in .jpg, .png, .webp, .avif, .tif, .bmp, .tga or .dds."
        )
    if name and get_format_by_name(name) != image_format:
        raise EusrError(
            f"{path} names a {image_format.name} file, but `format={name}`. Change one."
        )
    return image_format


def check_quality(quality: int | None, image_format: ImageFormat | None) -> None:
    """Raise EusrError if `quality` is out of range, or `image_format` is lossless."""
    if quality is not None and quality not in range(1, 101):
        raise EusrError(f"`quality={quality}` is out of range. Use an integer from 1 to 100.")
    if quality and image_format and not image_format.quality:
        raise EusrError(
            f"`quality` is for JPEG, WebP and AVIF, and {image_format.name} is lossless. Omit it."
        )


def check_size(name: object, image_format: ImageFormat, height: int, width: int) -> None:
    """Raise EusrError about the file `name` if this size exceeds the format or the free memory."""
    if max(height, width) > image_format.max_side or height * width > image_format.max_pixels:
        raise EusrError(
            f"{name}: {image_format.name} does not support {width}x{height} pixels. Use "
            "`format=tiff`, or a smaller size."
        )
    check_memory(
        image_format.buffered_bytes * height * width,
        f"{name}: encoding {width}x{height} pixels as {image_format.name}",
        "Use JPEG, PNG or TIFF, which are written in strips.",
    )
