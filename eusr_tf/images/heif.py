"""Decodes HEIC and AVIF, which share a container, at their full depth."""

import re
from typing import BinaryIO

import numpy as np
from PIL import Image

from eusr_tf.images import attribution, color, exif
from eusr_tf.images.array import Metadata, attach_metadata
from eusr_tf.images.decoding import (
    ADDITIONAL_IMAGES,
    GAIN_MAP,
    OpenedImage,
    to_16_bits,
    unpremultiply,
    validate_dpi,
)


def open_file(file: BinaryIO, prefix: bytes) -> OpenedImage:
    """Read the header of `file`, whose first bytes are `prefix`."""
    brands = prefix[8 : int.from_bytes(prefix[:4])]
    dropped_metadata = (GAIN_MAP,) if b"tmap" in brands or b"aux:hdrgainmap" in prefix else ()
    if b"avif" in brands or b"avis" in brands:
        return _open_avif(file, prefix, dropped_metadata)
    import pillow_heif

    container = pillow_heif.open_heif(file, convert_hdr_to_8bit=False)
    image = container[container.primary_index]
    tags = exif.parse_exif(image.info["exif"])
    if nclx := image.info.get("nclx_profile"):
        chunks = color.make_cicp_chunks(nclx["color_primaries"], nclx["transfer_characteristics"])
    else:  # pillow_heif hides the codes of a file that has an ICC profile too.
        chunks = _find_cicp_chunks(prefix, has_gain_map=bool(dropped_metadata))
    if len(container) > 1 and not dropped_metadata:
        dropped_metadata = (ADDITIONAL_IMAGES,)

    def decode_pixels() -> np.ndarray:
        pixels = np.array(image)[:, : image.size[0]]
        if image.premultiplied_alpha:
            pixels = unpremultiply(pixels)
        return _attach_metadata(pixels, image.info, tags, chunks, dropped_metadata)

    needs_png = image.has_alpha or color.is_hdr(dict(chunks).get(b"cICP"))
    return OpenedImage(
        "HEIC", image.size, tags, decode_pixels, is_oriented=True, needs_png=needs_png
    )


def _open_avif(file: BinaryIO, prefix: bytes, dropped_metadata: tuple[str, ...]) -> OpenedImage:
    """Open the AVIF `file`. Pillow reads its tags, but neither its CICP codes nor over 8 bits."""
    image = Image.open(file, formats=["AVIF"])
    tags = exif.parse_exif(image.info.get("exif"))
    chunks = _find_cicp_chunks(prefix, has_gain_map=bool(dropped_metadata))

    def decode_pixels() -> np.ndarray:
        import imagecodecs

        file.seek(0)
        pixels = imagecodecs.avif_decode(file.read())
        if pixels.dtype == np.uint16:
            has_12_bits = prefix[prefix.index(b"av1C") + 6] & 0x20
            pixels = to_16_bits(pixels, 4095 if has_12_bits else 1023)
        return _attach_metadata(pixels, image.info, tags, chunks, dropped_metadata)

    is_hdr = color.is_hdr(dict(chunks).get(b"cICP"))
    return OpenedImage(
        "AVIF", image.size, tags, decode_pixels, getattr(image, "n_frames", 1), needs_png=is_hdr
    )


def _find_cicp_chunks(prefix: bytes, *, has_gain_map: bool) -> tuple[tuple[bytes, bytes], ...]:
    """Return the CICP codes in the first bytes of a file, `prefix`, as PNG chunks."""
    # With a gain map, only the first colr box is certain to be the primary image's.
    end = prefix.find(b"colr") + 12 if has_gain_map else len(prefix)
    nclx = re.search(rb"colrnclx\0(.)\0(.)", prefix[:end], re.DOTALL)
    return color.make_cicp_chunks(ord(nclx[1]), ord(nclx[2])) if nclx else ()


def _attach_metadata(
    pixels: np.ndarray,
    info: dict,
    tags: Image.Exif,
    chunks: tuple[tuple[bytes, bytes], ...],
    dropped_metadata: tuple[str, ...],
) -> np.ndarray:
    icc = info.get("icc_profile")
    if chunks and not icc and not color.is_hdr(chunks[0][1]):  # More viewers read a profile.
        icc = color.infer_png_profile(dict(chunks), gray=np.atleast_3d(pixels).shape[2] < 3)
    metadata = Metadata(
        icc=icc,
        dpi=validate_dpi(exif.get_dpi(tags)),
        png_chunks=chunks,
        lossy=True,
        attribution=attribution.read_attribution(info.get("xmp"), None, {}),
        dropped_metadata=dropped_metadata,
    )
    return attach_metadata(pixels, metadata)
