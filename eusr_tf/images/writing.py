"""Writes image files, with as much of the mode, depth and metadata as the format supports."""

import contextlib
import dataclasses
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from PIL.ExifTags import IFD

from eusr_tf.errors import EusrError
from eusr_tf.images import array, color, encoders, exif, formats
from eusr_tf.images.array import ImageStream
from eusr_tf.images.attribution import Attribution
from eusr_tf.images.formats import AVIF, JPEG, PNG, TIFF, WEBP, ImageFormat
from eusr_tf.images.provenance import Provenance
from eusr_tf.images.reading import File, from_pillow
from eusr_tf.storage.files import FilePermissions, open_atomically

log = logging.getLogger(__name__)

# JPEG's limit on each kind of metadata. It also bounds the search for the provenance.
_MAX_SEGMENT_BYTES = 65_000


def write_image(
    path: File,
    image: np.ndarray | Image.Image,
    *,
    format: str | None = None,
    quality: int | None = None,
    keep_location: bool = False,
) -> None:
    """Write `image` atomically, and log a warning for anything that the format cannot store.

    Args:
        path: A path, whose suffix selects the format, or a file that is open for writing bytes.
        image: An array such as `read_image` returns, or a Pillow image.
        format: "jpeg", "png", "webp", "avif", "tiff", "bmp", "tga" or "dds", for an open file.
        quality: From 1 to 100, for JPEG, WebP and AVIF.
        keep_location: Copy the GPS tags.
    """
    output = Path(path) if isinstance(path, str | os.PathLike) else path
    if isinstance(output, Path):
        image_format = formats.resolve_format(output, format)
    elif format:
        image_format = formats.get_format_by_name(format)
    else:
        raise EusrError('An open file has no suffix. Give a format, as in `format="png"`.')
    formats.check_quality(quality, image_format)
    stream = ImageStream.from_array(from_pillow(image) if isinstance(image, Image.Image) else image)
    write_stream(output, stream, image_format, quality=quality, keep_location=keep_location)


def write_stream(
    output: Path | BinaryIO,
    image: ImageStream,
    image_format: ImageFormat,
    *,
    quality: int | None = None,
    keep_location: bool = False,
    provenance: Provenance | None = None,
    replace: bool = True,
) -> None:
    """Encode `image` to `output`, and record `provenance` in it. See also `open_atomically`."""
    name = output if isinstance(output, Path) else "The output"
    formats.check_size(name, image_format, *image.shape[:2])
    warnings: list[str] = []
    with (
        contextlib.closing(image.parts),
        _open_output(output, image.metadata.permissions, replace) as file,
    ):
        image = _convert_pixels(image, image_format, warnings)
        image = _drop_unsupported_metadata(image, image_format, warnings)
        tags = _build_tags(image.metadata, image_format, keep_location, provenance, warnings)
        encoders.encode_image(file, image, image_format, tags, quality and int(quality))
        if provenance:
            encoders.write_length_field(file, image_format)
    for warning in warnings:
        log.warning("%s: %s", name, warning)


@contextlib.contextmanager
def _open_output(
    output: Path | BinaryIO, permissions: FilePermissions | None, replace: bool
) -> Iterator[BinaryIO]:
    if isinstance(output, Path):
        with open_atomically(output, permissions=permissions, replace=replace) as file:
            yield file
    else:  # The encoders seek, and a failure must write nothing to the caller's file.
        with tempfile.TemporaryFile() as file:
            yield file
            file.seek(0)
            shutil.copyfileobj(file, output)


def _replace_metadata(image: ImageStream, **changes: Any) -> ImageStream:
    return dataclasses.replace(image, metadata=dataclasses.replace(image.metadata, **changes))


def _convert_pixels(
    image: ImageStream, image_format: ImageFormat, warnings: list[str]
) -> ImageStream:
    """Return `image` in a mode that `image_format` supports. Append each loss to `warnings`."""
    name = image_format.name
    if image.dtype == np.uint16 and not image_format.supports_16_bits:
        warnings.append(f"{name} is written with 8 bits. PNG and TIFF keep the full depth.")
        image = image.map_strips(array.to_8_bits)
    if array.has_alpha(image.make_probe_pixel()) and not image_format.supports_alpha:
        warnings.append(f"{name} has no alpha, so it is composited on white. PNG keeps alpha.")
        image = image.map_strips(array.composite_on_white)

    chunks, is_gray = dict(image.metadata.png_chunks), image.shape[2] < 3
    if image_format != PNG and not image.metadata.icc and chunks:
        image = _replace_metadata(image, icc=color.infer_png_profile(chunks, gray=is_gray))
    if image_format != PNG and color.is_hdr(chunks.get(b"cICP")):
        warnings.append(f"its HDR brightness is lost in {name}. PNG keeps it.")
    # WebP, and AVIF with alpha, store gray as RGB, which invalidates it.
    becomes_rgb = is_gray and (image_format == WEBP or (image_format, image.shape[2]) == (AVIF, 2))
    loses_profile = image.metadata.icc and (becomes_rgb or not image_format.supports_metadata)
    loses_cmyk = array.is_cmyk(image.make_probe_pixel()) and not image_format.supports_cmyk
    if loses_profile or loses_cmyk:
        warnings.append(f"{name} cannot store these colors, so they became sRGB. TIFF keeps them.")
        image = image.map_strips(array.to_srgb)
    return image


def _drop_unsupported_metadata(
    image: ImageStream, image_format: ImageFormat, warnings: list[str]
) -> ImageStream:
    dropped_metadata = list(image.metadata.dropped_metadata)
    georeference, xmp = image.metadata.georeference, image.metadata.attribution.xmp
    if georeference and (image_format != TIFF or georeference.size != image.shape[:2]):
        dropped_metadata.append("its georeference, which only an uncropped TIFF keeps")
        image = _replace_metadata(image, georeference=None)
    is_too_long = image_format in (JPEG, WEBP) and len(xmp) > _MAX_SEGMENT_BYTES
    if is_too_long or (xmp and not image_format.supports_metadata):
        dropped_metadata.append("its attribution and captions, which PNG keeps")
        image = _replace_metadata(image, attribution=Attribution())
    if dropped_metadata:
        warnings.append(f"lost from the input: {'; '.join(dropped_metadata)}.")
    return image


def _build_tags(
    metadata: array.Metadata,
    image_format: ImageFormat,
    keep_location: bool,
    provenance: Provenance | None,
    warnings: list[str],
) -> bytes:
    """Return the EXIF data of the output."""
    source_tags = exif.parse_exif(metadata.exif)
    history = provenance.to_json() if provenance else None
    if keep_location and image_format == TIFF and IFD.GPSInfo in source_tags:
        warnings.append("the location is not written to TIFF files. JPEG and PNG keep it.")
    tags = exif.build_exif(source_tags, location=keep_location, dpi=metadata.dpi, history=history)
    if len(tags) > _MAX_SEGMENT_BYTES or (
        len(source_tags) > 1 and not image_format.supports_metadata
    ):
        warnings.append(
            f"its EXIF tags, with any date and attribution, do not fit in {image_format.name}."
        )
        tags = exif.build_exif(Image.Exif(), location=False, dpi=metadata.dpi, history=history)
    return tags
