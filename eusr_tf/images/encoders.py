"""The encoder of each output format. JPEG, PNG and TIFF never buffer the full image."""

import io
import math
import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from PIL.ExifTags import IFD, Base

from eusr_tf.errors import EusrError
from eusr_tf.images import array, exif, formats, provenance
from eusr_tf.images.array import ImageStream
from eusr_tf.images.formats import ImageFormat
from eusr_tf.parallel import map_in_threads

_STRIP_BYTES = 2**20
_PNG_EXIF_OFFSET = 33  # After the signature and the IHDR chunk.
_TGA_FOOTER_BYTES = 26
_START_OF_FRAME, _START_OF_SCAN = 0xC0, 0xDA  # JPEG markers.


def encode_image(
    file: BinaryIO, image: ImageStream, image_format: ImageFormat, tags: bytes, quality: int | None
) -> None:
    """Write `image`, in a mode that `image_format` supports, and the EXIF `tags` to `file`."""
    options = _make_pillow_options(image, tags, quality or image_format.quality)
    if image_format == formats.PNG:
        _encode_png(file, image, tags)
    elif image_format == formats.TIFF:
        _encode_tiff(file, image, tags)
    elif image_format == formats.JPEG:
        _encode_jpeg(file, image, options)
    else:
        if image_format == formats.WEBP and not quality and not image.metadata.lossy:
            options |= {"lossless": True, "quality": 20, "method": 1}  # Here both mean effort.
        _encode_buffered(file, image, image_format, options)
        if image_format == formats.TGA:  # Its footer must stay last.
            file.seek(-_TGA_FOOTER_BYTES, io.SEEK_END)
            footer = file.read()
            file.seek(-_TGA_FOOTER_BYTES, io.SEEK_END)
            file.write(tags + footer)
        elif not image_format.supports_metadata:
            file.write(tags)


def write_length_field(file: BinaryIO, image_format: ImageFormat) -> None:
    """Write the length of the finished `file` into its provenance."""
    length, placeholder = file.seek(0, io.SEEK_END), provenance.format_length_field(0)
    tags_are_last = image_format == formats.WEBP or not image_format.supports_metadata
    offset = file.seek(max(length - provenance.SEARCH_BYTES, 0) if tags_are_last else 0)
    content = b""  # The tags may follow a large ICC profile.
    while placeholder not in content and (block := file.read(provenance.SEARCH_BYTES)):
        content += block
    file.seek(offset + content.index(placeholder))
    file.write(provenance.format_length_field(length))
    if image_format == formats.PNG:  # Update the chunk's CRC.
        file.seek(_PNG_EXIF_OFFSET)
        chunk = file.read(4 + int.from_bytes(file.read(4)))
        file.seek(_PNG_EXIF_OFFSET)
        file.write(_pack_chunk(chunk[:4], chunk[4:]))


def _make_pillow_options(image: ImageStream, tags: bytes, quality: int | None) -> dict[str, Any]:
    metadata = image.metadata
    options = {"exif": tags, "icc_profile": metadata.icc, "xmp": metadata.attribution.xmp}
    dpi = {"dpi": [min(dpi, 65_535) for dpi in metadata.dpi]} if metadata.dpi else {}
    return options | dpi | {"quality": quality}


def _encode_buffered(
    file: BinaryIO, image: ImageStream, image_format: ImageFormat, options: dict[str, Any]
) -> None:
    """Assemble the full image, and encode it with Pillow."""
    mode = array.to_pillow(image.make_probe_pixel()).mode
    full_image, top = Image.new(mode, image.shape[1::-1], None), 0
    for strip in image.iter_strips(64):
        full_image.paste(array.to_pillow(strip), (0, top))
        top += len(strip)
    # The default efforts take several times as long, for a few percent of the size. Below method
    # 2, lossy WebP overflows its first partition on large images. `exact` keeps the colors of
    # transparent pixels.
    defaults = {"method": 2, "speed": 9, "exact": True}
    try:
        full_image.save(file, image_format.name, **defaults | options)
    except (ValueError, RuntimeError) as error:
        raise EusrError(
            f"The {image_format.name} encoder failed on {full_image.width}x{full_image.height} "
            f"pixels ({error}). Use `format=jpeg` or `format=png`, or a smaller size."
        ) from error


def _encode_jpeg(file: BinaryIO, image: ImageStream, options: dict[str, Any]) -> None:
    """Encode strips with Pillow, and join them into the file that the full image would give.

    A restart marker after each row of 8x8 blocks makes the rows independent. The markers cycle
    from 0 to 7, so a strip of 64 rows is always followed by marker 7.
    """
    attribution = image.metadata.attribution
    strip_options = {"quality": options["quality"], "subsampling": 0, "restart_marker_rows": 1}
    first_options = options | strip_options
    first_options["comment"] = dict(attribution.texts).get("Comment")
    first_options["extra"] = _pack_iptc_segment(attribution.iptc)
    for index, strip in enumerate(image.iter_strips(64)):
        buffer = io.BytesIO()
        strip_image = array.to_pillow(array.attach_metadata(strip, image.metadata))
        strip_image.save(buffer, "JPEG", **(strip_options if index else first_options))
        content = buffer.getbuffer()
        segments = dict(_iter_jpeg_segments(content))
        if index:
            file.write(b"\xff\xd7")
            file.write(content[segments[_START_OF_SCAN].stop : -2])
        else:
            struct.pack_into(">H", content, segments[_START_OF_FRAME].start + 5, image.shape[0])
            file.write(content[:-2])
    file.write(b"\xff\xd9")


def _iter_jpeg_segments(content: memoryview) -> Iterator[tuple[int, slice]]:
    """Yield each marker in `content` and the extent of its segment, up to the start of the scan."""
    offset, marker = 2, 0
    while marker != _START_OF_SCAN:
        marker, length = struct.unpack_from(">xBH", content, offset)
        yield marker, slice(offset, offset + 2 + length)
        offset += 2 + length


def _pack_iptc_segment(iptc: bytes) -> bytes:
    if not iptc:
        return b""
    resource = b"8BIM\x04\x04\0\0" + len(iptc).to_bytes(4) + iptc + b"\0" * (len(iptc) % 2)
    data = b"Photoshop 3.0\0" + resource
    return b"\xff\xed" + (len(data) + 2).to_bytes(2) + data


def _pack_chunk(chunk_type: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + chunk_type + data + zlib.crc32(chunk_type + data).to_bytes(4)


def _encode_png(file: BinaryIO, image: ImageStream, tags: bytes) -> None:
    """Encode PNG by strips. Pillow writes no 16-bit color, and imagecodecs needs a full image."""
    (height, width, channels), metadata = image.shape, image.metadata
    chunks = {b"eXIf": tags.removeprefix(b"Exif\0\0"), **dict(metadata.png_chunks)}
    if metadata.icc:
        chunks.pop(b"sRGB", None)
        chunks[b"iCCP"] = b"ICC profile\0\0" + zlib.compress(metadata.icc)
    if metadata.dpi:
        chunks[b"pHYs"] = struct.pack(">IIB", *(round(dpi / 0.0254) for dpi in metadata.dpi), 1)
    color_type = (0, 4, 2, 6)[channels - 1]
    header = struct.pack(">IIBB3x", width, height, 8 * image.dtype.itemsize, color_type)
    file.write(b"\x89PNG\r\n\x1a\n" + _pack_chunk(b"IHDR", header))
    file.writelines(_pack_chunk(chunk_type, data) for chunk_type, data in chunks.items())
    xmp = ("XML:com.adobe.xmp", metadata.attribution.xmp.decode())
    for keyword, text in (*metadata.attribution.texts, xmp):
        if text:
            file.write(_pack_chunk(b"iTXt", keyword.encode() + b"\0" * 5 + text.encode()))

    # The Up filter with run-length coding is several times faster than the defaults, and
    # compresses photos as well.
    compressor = zlib.compressobj(1, strategy=zlib.Z_RLE)
    previous_row = np.zeros(width * channels * image.dtype.itemsize, np.uint8)
    for strip in image.iter_strips(_compute_strip_height(image)):
        big_endian = np.ascontiguousarray(strip, image.dtype.newbyteorder(">"))
        rows = big_endian.reshape(len(strip), -1).view(np.uint8)
        filtered = np.full((len(rows), 1 + len(previous_row)), 2, np.uint8)
        np.subtract(rows[0], previous_row, out=filtered[0, 1:])
        np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
        previous_row = rows[-1].copy()
        if data := compressor.compress(filtered.data):
            file.write(_pack_chunk(b"IDAT", data))
    file.write(_pack_chunk(b"IDAT", compressor.flush()) + _pack_chunk(b"IEND", b""))


def _compute_strip_height(image: ImageStream) -> int:
    return max(1, _STRIP_BYTES // (image.shape[1] * image.shape[2] * image.dtype.itemsize))


def _encode_tiff(file: BinaryIO, image: ImageStream, tags: bytes) -> None:
    import imagecodecs
    import tifffile

    def compress_strip(strip: np.ndarray) -> bytes:
        differences = imagecodecs.delta_encode(np.ascontiguousarray(strip), axis=1)
        return bytes(imagecodecs.deflate_encode(differences.tobytes(), 1))

    metadata, channels, probe = image.metadata, image.shape[2], image.make_probe_pixel()
    photometric = "separated" if array.is_cmyk(probe) else "rgb" if channels > 2 else "minisblack"
    strip_height = min(_compute_strip_height(image), image.shape[0])
    tifffile.imwrite(
        tifffile.FileHandle(file, "wb", name="image.tif"),  # An unnamed file has an integer name.
        map_in_threads(compress_strip, image.iter_strips(strip_height)),
        shape=image.shape if channels > 1 else image.shape[:2],
        dtype=image.dtype,
        rowsperstrip=strip_height,
        bigtiff=math.prod(image.shape) * image.dtype.itemsize > 3 * 2**30,
        photometric=photometric,
        planarconfig="contig" if channels > 1 else None,
        extrasamples=["unassalpha"] if array.has_alpha(probe) else None,
        compression="zlib",
        predictor=True,
        iccprofile=metadata.icc,
        resolution=metadata.dpi,
        software=exif.SOFTWARE,
        metadata=None,
        extratags=list(_iter_tiff_tags(metadata, exif.parse_exif(tags))),
    )


def _iter_tiff_tags(metadata: array.Metadata, tags: Image.Exif) -> Iterator[tuple[Any, ...]]:
    """Yield the `extratags` of `tifffile.imwrite`."""
    values = {tag: tags.get(tag) for tag in (*exif.MAIN_TAGS, Base.ImageHistory)}
    values |= {tag: exif.get_ifd(tags, IFD.Exif).get(tag) for tag in exif.FLAT_TAGS}
    values |= {Base.XMLPacket: metadata.attribution.xmp, Base.IPTCNAA: metadata.attribution.iptc}
    for tag, value in values.items():
        if isinstance(value, str):
            yield tag, "s", 0, value.encode("latin-1"), True
        elif isinstance(value, bytes) and value:
            yield tag, 7 if tag in (Base.IPTCNAA, Base.UserComment) else 1, len(value), value, True
        elif isinstance(value, int) and 0 <= value < 2**16:
            yield tag, "H", 1, value, True
    if metadata.georeference:
        yield from metadata.georeference.to_extratags()
