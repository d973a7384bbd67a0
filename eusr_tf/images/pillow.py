"""Converts Pillow images, and decodes PNG, JPEG, JPEG 2000, WebP, BMP, GIF, TGA and DDS."""

import contextlib
import dataclasses
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, PngImagePlugin, UnidentifiedImageError

from eusr_tf.images import attribution, exif, jpeg
from eusr_tf.images.array import Metadata, attach_metadata, get_metadata, split_rows, to_pillow
from eusr_tf.images.decoding import OpenedImage, UnsupportedImageError, to_16_bits, validate_dpi

# TGA has no signature, so it comes last.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "JPEG2000", "DDS", "TGA")
_MODES = {"1": "L", "L": "L", "LA": "LA", "La": "LA", "RGBa": "RGBA", "CMYK": "CMYK"}  # Or RGB.
_DISPLAY_CHUNKS = (b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI")
_DDS_CUBE_MAP, _DDS_VOLUME = 0x200, 0x200000

# Pillow rejects a PNG with a text or ICC chunk over 1 MB. Its limit on the total still applies.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


def open_file(file: BinaryIO, prefix: bytes) -> OpenedImage:
    """Read the header of `file`, whose first bytes are `prefix`."""

    def read_content() -> bytes:
        file.seek(0)
        return file.read()

    try:
        image = Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        if deep_jpeg := jpeg.open_12_bit_file(read_content, prefix):
            return deep_jpeg
        raise

    def decode_pixels() -> np.ndarray:
        with contextlib.closing(image):  # Frees Pillow's copy of the pixels at once.
            try:
                pixels = decode_image(image)
            except OSError:
                if opened.format != "JPEG":
                    raise
                pixels = jpeg.decode_without_end_marker(read_content(), decode_image)
            if image.format == "PNG":
                opened.tags = read_tags(image)  # They may follow the pixels.
                return _finalize_png(pixels, image, read_content())
            return _finalize_image(pixels, image, prefix, read_content)

    name, frame_count = image.format or "", getattr(image, "n_frames", 1)
    if name == "MPO":  # A phone's JPEG may contain a preview or a gain map as additional "frames".
        name, frame_count = "JPEG", 1
    elif name == "DDS":
        _check_dds_header(image, prefix)
    opened = OpenedImage(name, image.size, read_tags(image), decode_pixels, frame_count)
    return opened


def read_tags(image: Image.Image) -> Image.Exif:
    if image.format == "PNG" and "exif" in image.info:
        return exif.parse_exif(image.info["exif"])
    with contextlib.suppress(*exif.EXIF_ERRORS):
        return Image.Image.getexif(
            image
        )  # PNG's own would decode the pixels, to search after them.
    return Image.Exif()


def decode_image(image: Image.Image) -> np.ndarray:
    image.load()
    mode = _MODES.get(image.mode, "RGB")
    if image.has_transparency_data and mode in ("L", "RGB"):
        mode += "A"
    if image.mode.startswith(("I", "F")):
        pixels = np.asarray(image)
        if image.mode == "F" or not 0 <= pixels.min() <= pixels.max() <= 65535:
            raise UnsupportedImageError(f"has mode {image.mode}. Convert it to 8 or 16 bits.")
        pixels = pixels.astype(np.uint16)
    else:
        pixels = np.empty((image.height, image.width, len(mode)), np.uint8)
        for rows in split_rows(image.height, image.width):  # Avoids three full copies.
            strip = image.crop((0, rows.start, image.width, rows.stop))
            strip = strip if strip.mode == mode else strip.convert(mode)
            pixels[rows] = np.atleast_3d(np.asarray(strip))
        pixels = pixels[..., 0] if mode == "L" else pixels
    info = image.info
    metadata = Metadata(
        mode == "CMYK",
        info.get("icc_profile"),
        dpi=_read_dpi(image),
        attribution=attribution.read_attribution(info.get("xmp"), _read_iptc(image), info),
    )
    return attach_metadata(pixels, metadata)


def as_pillow_image(image: np.ndarray) -> Image.Image:
    """Return `image` as a Pillow image, with its profile, DPI and tags (except GPS) in `info`."""
    is_16_bit_gray = image.dtype == np.uint16 and image.ndim == 2
    result = Image.fromarray(np.asarray(image)) if is_16_bit_gray else to_pillow(image)
    metadata = get_metadata(image)
    info = {
        "icc_profile": metadata.icc,
        "dpi": metadata.dpi,
        "exif": exif.build_exif(exif.parse_exif(metadata.exif), location=False),
        "xmp": metadata.attribution.xmp,
    }
    result.info = {key: value for key, value in info.items() if value}
    return result


def _read_dpi(image: Image.Image) -> tuple[float, float] | None:
    # Without a JFIF density, Pillow reports 72 DPI if the EXIF data has no valid resolution.
    lacks_density = image.info.get("jfif_unit") not in (1, 2)
    if image.format == "WEBP" or (image.format in ("JPEG", "MPO") and lacks_density):
        return validate_dpi(exif.get_dpi(read_tags(image)))
    return validate_dpi(image.info.get("dpi"))


def _check_dds_header(image: Image.Image, header: bytes) -> None:
    """Reject the DDS files of which Pillow would decode only one layer, or clip the values."""
    (capabilities,) = struct.unpack_from("<I", header, 112)
    array_size = struct.unpack_from("<I", header, 140)[0] if header[84:88] == b"DX10" else 1
    if capabilities & (_DDS_CUBE_MAP | _DDS_VOLUME) or array_size > 1:
        raise UnsupportedImageError(
            "is a cube map, volume or texture array. Save each layer as its own file."
        )
    if getattr(image, "pixel_format", "").startswith("BC6"):
        raise UnsupportedImageError("is an HDR texture (BC6H). Tone-map it first.")


def _finalize_image(
    pixels: np.ndarray, image: Image.Image, prefix: bytes, read_content: Callable[[], bytes]
) -> np.ndarray:
    """Return `pixels` with the depth and metadata that Pillow did not read from `image`."""
    changes: dict[str, Any] = {}
    metadata = get_metadata(pixels)
    match image.format:
        case "JPEG" | "MPO":
            attachments = tuple(jpeg.iter_attachments(image, read_content))
            changes = {"lossy": True, "dropped_metadata": attachments}
        case "WEBP":
            changes = {"lossy": b"VP8L" not in prefix}
        case "JPEG2000":
            content = read_content()
            changes = {"icc": _read_jpeg_2000_profile(content)}
            if image.mode in ("RGB", "RGBA"):
                pixels = _decode_deep_jpeg_2000(content, pixels)
        case "BMP" if int.from_bytes(prefix[14:18], "little") >= 124:  # BITMAPV5HEADER.
            offset, length = struct.unpack_from("<II", prefix, 126)
            if prefix[70:74] == b"DEBM":  # PROFILE_EMBEDDED.
                changes = {"icc": read_content()[14 + offset : 14 + offset + length]}
            elif prefix[70:74] == b"KNIL":  # PROFILE_LINKED.
                changes = {"dropped_metadata": ("its link to an ICC profile",)}
        case "GIF" if b"\x0bICCRGBG1012" in prefix:
            changes = {"dropped_metadata": ("its ICC profile",)}
        case "DDS" if int.from_bytes(prefix[28:32], "little") > 1:
            changes = {"dropped_metadata": ("its mipmaps",)}
    return attach_metadata(pixels, dataclasses.replace(metadata, **changes))


def _read_jpeg_2000_profile(content: bytes) -> bytes | None:
    """Return the ICC profile in the first colr box of `content` that has one."""
    header = content[: content.index(b"\xff\x4f\xff\x51")]
    if box := re.search(rb"(....)colr[\x02\x03]..", header, re.DOTALL):
        return content[box.end() : box.start() + int.from_bytes(box[1])]
    return None


def _read_iptc(image: Image.Image) -> bytes | None:
    if text := image.info.get("Raw profile type iptc"):  # ImageMagick's way, in PNG.
        with contextlib.suppress(ValueError):
            data = bytes.fromhex("".join(text.split()[2:]))
            return data[data.index(b"\x1c\x02") :]  # It may be inside a Photoshop resource.
    return image.info.get("photoshop", {}).get(0x0404)


def _finalize_png(pixels: np.ndarray, image: Image.Image, content: bytes) -> np.ndarray:
    chunks, depth = dict(_iter_header_chunks(content)), content[24]
    retained = [
        (chunk_type, chunks[chunk_type]) for chunk_type in _DISPLAY_CHUNKS if chunk_type in chunks
    ]
    if chunks.get(b"pHYs", b"").endswith(b"\0"):  # The pixel aspect ratio, without a unit.
        retained.append((b"pHYs", chunks[b"pHYs"]))
    metadata = dataclasses.replace(get_metadata(pixels), png_chunks=tuple(retained))
    # Pillow truncates 16-bit color to 8 bits, and ignores the transparent value at 2 or 4 bits.
    if depth == 16 or (depth < 8 and image.mode != "P" and image.has_transparency_data):
        import imagecodecs

        pixels = imagecodecs.png_decode(content)
    # PNG asks that fewer significant bits be stretched to 16, but not every camera does so.
    max_value = 2 ** max(chunks.get(b"sBIT") or [16]) - 1
    if depth == 16 and max_value > 255 and pixels.max() <= max_value:
        pixels = to_16_bits(pixels, max_value)
    return attach_metadata(pixels, metadata)


def _iter_header_chunks(png: bytes) -> Iterator[tuple[bytes, bytes]]:
    offset = 8
    while (chunk_type := png[offset + 4 : offset + 8]) not in (b"IDAT", b""):
        end = offset + 8 + int.from_bytes(png[offset : offset + 4])
        yield chunk_type, png[offset + 8 : end]
        offset = end + 4


def _decode_deep_jpeg_2000(content: bytes, pixels: np.ndarray) -> np.ndarray:
    """Return `content` as uint16 if it has over 8 bits, which Pillow truncated in `pixels`."""
    # The depth of the first channel is in the SIZ marker.
    bits = content[content.index(b"\xff\x4f\xff\x51") + 42] + 1
    if not 8 < bits <= 16:
        return pixels
    import imagecodecs

    return to_16_bits(imagecodecs.jpeg2k_decode(content), 2**bits - 1)
