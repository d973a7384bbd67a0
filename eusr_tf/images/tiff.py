"""Decodes TIFF, with tifffile where Pillow would lose depth or misread a channel."""

import dataclasses
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import tifffile
from PIL import Image
from PIL.ExifTags import Base
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, SAMPLEFORMAT

from eusr_tf.images import attribution, exif, pillow
from eusr_tf.images.array import (
    Metadata,
    attach_metadata,
    get_metadata,
    has_alpha,
    split_rows,
    to_srgb,
)
from eusr_tf.images.decoding import (
    RAW_FILE_REASON,
    OpenedImage,
    UnsupportedImageError,
    to_16_bits,
    unpremultiply,
    validate_dpi,
)
from eusr_tf.images.geotiff import Georeference
from eusr_tf.images.resize import quantize

_COLOR_COUNTS: dict[int, int] = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
_PILLOW_COMPRESSIONS = {
    *(COMPRESSION.NONE, COMPRESSION.CCITTRLE, COMPRESSION.CCITTFAX3, COMPRESSION.CCITTFAX4),
    *(COMPRESSION.LZW, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE, COMPRESSION.PACKBITS),
    *(COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.LZMA, COMPRESSION.ZSTD),
}
_ALPHA = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_NO_DATA, _SENSOR_MODEL = 42113, 50844


def open_file(file: BinaryIO, prefix: bytes) -> OpenedImage:
    """Read the header of `file`, whose first bytes are `prefix`."""
    tiff = tifffile.TiffFile(file)
    pages = [page.aspage() for page in tiff.pages]
    # Neither a thumbnail nor a transparency mask is a page.
    full_pages = [page for page in pages if not page.is_reduced and not page.is_mask]
    if prefix[8:10] == b"CR" or pages[0].is_dng or (not full_pages and pages[0].subifds):
        raise UnsupportedImageError(
            RAW_FILE_REASON
        )  # All that could be decoded is its small preview.
    page = (full_pages or pages)[0]
    masks = [other for other in pages if other.is_mask and other.shape == page.shape[:2]]
    frame_count = max(len(full_pages), page.imagedepth)
    if frame_count == 1 and (tiff.is_imagej or tiff.is_stk or tiff.is_shaped):
        frame_count = tiff.series[0].size // page.size  # These store a stack under one directory.
    file.seek(0)
    color_count = _COLOR_COUNTS.get(page.photometric)
    if _can_pillow_decode(page, color_count):
        image = Image.open(file, formats=["TIFF"])
        image.seek(pages.index(page))
        tags = image.getexif()  # Pillow rotates the image as it decodes it, and drops that tag.

        def decode_pixels() -> np.ndarray:
            return pillow.decode_image(image)
    else:
        tags = _read_tags(file, page)

        def decode_pixels() -> np.ndarray:
            return _decode_page(page, color_count, tags)

    size = page.imagewidth, page.imagelength
    return OpenedImage(
        "TIFF", size, tags, lambda: _finalize_image(decode_pixels(), page, masks), frame_count
    )


def _can_pillow_decode(page: tifffile.TiffPage, color_count: int | None) -> bool:
    """Return whether Pillow decodes `page` correctly. It also converts palettes, YCbCr and Lab."""
    bits = np.max(page.bitspersample)
    if bits > 8 or page.samplesperpixel > 4 or page.sampleformat == SAMPLEFORMAT.INT:
        return False
    if color_count is None:
        return page.compression in _PILLOW_COMPRESSIONS
    has_supported_codec = page.compression in _PILLOW_COMPRESSIONS or bits < 8
    return has_supported_codec and not _count_extra_bands(page, color_count)


def _read_tags(file: BinaryIO, page: tifffile.TiffPage) -> Image.Exif:
    tags = Image.Exif()
    tags.bigtiff, tags.endian = page.parent.is_bigtiff, page.parent.byteorder
    tags.load_from_fp(file, page.offset)
    return tags


def _has_alpha(page: tifffile.TiffPage, color_count: int) -> bool:
    """Return whether `page` has alpha. An undeclared channel after the colors counts as alpha."""
    if page.extrasamples:
        return page.extrasamples[0] in _ALPHA
    return page.samplesperpixel == color_count + 1


def _count_extra_bands(page: tifffile.TiffPage, color_count: int) -> int:
    return page.samplesperpixel - color_count - _has_alpha(page, color_count)


def _decode_page(page: tifffile.TiffPage, color_count: int | None, tags: Image.Exif) -> np.ndarray:
    if color_count is None or page.dtype is None or page.dtype.kind not in "uf":
        raise UnsupportedImageError("is not unsigned gray, RGB or CMYK. Save it as one of those.")
    if color_count == 1 and _count_extra_bands(page, color_count) > 1:
        raise UnsupportedImageError(
            f"has {page.samplesperpixel} bands, with no declared colors. Save it as RGB."
        )
    pixels = np.moveaxis(page.asarray(), 0, -1) if page.axes[0] == "S" else page.asarray()
    pixels = _rescale_to_full_range(
        np.atleast_3d(pixels)[..., : color_count + _has_alpha(page, color_count)], page
    )
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        pixels[..., 0] = ~pixels[..., 0]
    if page.extrasamples[:1] == (EXTRASAMPLE.ASSOCALPHA,):
        pixels = unpremultiply(pixels)
    dpi = validate_dpi(exif.get_dpi(tags))
    metadata = Metadata(color_count == 4, page.iccprofile, dpi=dpi)
    if pixels.shape[2] == 5:  # Few programs show CMYK with alpha, so it becomes RGBA.
        rgb = to_srgb(attach_metadata(pixels[..., :4], metadata))
        alpha = quantize(pixels[..., 4] * np.float32(255 / np.iinfo(pixels.dtype).max))
        return attach_metadata(np.dstack([np.asarray(rgb), alpha]), get_metadata(rgb))
    return attach_metadata(pixels[..., 0] if pixels.shape[2] == 1 else pixels, metadata)


def _rescale_to_full_range(pixels: np.ndarray, page: tifffile.TiffPage) -> np.ndarray:
    if pixels.dtype.kind == "f":
        if not -0.5 <= pixels.min() <= pixels.max() <= 1.5:  # An overshoot is clipped.
            raise UnsupportedImageError("has values far beyond 0 to 1. Tone-map it first.")
        result = np.empty(pixels.shape, np.uint16)
        for rows in split_rows(*pixels.shape[:2]):
            result[rows] = quantize(pixels[rows].astype(np.float32) * 65535, np.uint16)
        return result
    if page.bitspersample == 8:
        return pixels
    # A camera's 12 bits in 16 are specified as the maximum value. Some programs put the brightest
    # pixel there, so it counts only if it is that of a depth.
    max_sample_value = int(
        np.max(page.tags.valueof(Base.MaxSampleValue) or page.tags.valueof(341) or 0)
    )
    is_depth = (
        max_sample_value in (2**10 - 1, 2**12 - 1, 2**14 - 1) and pixels.max() <= max_sample_value
    )
    return to_16_bits(pixels, max_sample_value if is_depth else 2**page.bitspersample - 1)


def _finalize_image(
    image: np.ndarray, page: tifffile.TiffPage, masks: list[tifffile.TiffPage]
) -> np.ndarray:
    metadata, dropped_metadata = get_metadata(image), list(_iter_dropped_metadata(page))
    georeference = Georeference.from_page(page)
    is_unrotated = page.tags.valueof(Base.Orientation, 1) == 1
    if georeference and not is_unrotated:
        georeference, dropped_metadata = None, [*dropped_metadata, "its georeference"]
    if masks and not (visible := masks[0].asarray()).all():
        if is_unrotated and not has_alpha(image) and not metadata.cmyk:
            alpha = (visible > 0).astype(image.dtype) * np.iinfo(image.dtype).max
            image = np.dstack([np.asarray(image), alpha])
        else:
            dropped_metadata.append("its transparency mask")
    page_attribution = attribution.read_attribution(
        _read_tag_bytes(page, Base.XMLPacket), _read_tag_bytes(page, Base.IPTCNAA), {}
    )
    return attach_metadata(
        image,
        dataclasses.replace(
            metadata,
            attribution=page_attribution,
            georeference=georeference,
            dropped_metadata=tuple(dropped_metadata),
        ),
    )


def _iter_dropped_metadata(page: tifffile.TiffPage) -> Iterator[str]:
    if (color_count := _COLOR_COUNTS.get(page.photometric)) and _count_extra_bands(
        page, color_count
    ):
        yield "each extra band that is neither a color nor alpha"
    if _NO_DATA in page.tags:
        yield "the value that marks missing data"
    if _SENSOR_MODEL in page.tags:
        yield "its sensor model (RPC)"


def _read_tag_bytes(page: tifffile.TiffPage, code: int) -> bytes | None:
    """Return the bytes of tag `code`, whatever its type. Photoshop stores IPTC as integers."""
    if (tag := page.tags.get(code)) is None:
        return None
    page.parent.filehandle.seek(tag.valueoffset)
    return page.parent.filehandle.read(tag.valuebytecount)
