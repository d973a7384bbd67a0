"""The parts of JPEG decoding that Pillow lacks: 12 bits, a missing end marker, and attachments."""

import io
import random
import re
import struct
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image

from eusr_tf.images import exif
from eusr_tf.images.array import Metadata, attach_metadata
from eusr_tf.images.decoding import ADDITIONAL_IMAGES, GAIN_MAP, OpenedImage, to_16_bits

_END_OF_IMAGE = b"\xff\xd9"
_GAIN_MAP_MARKERS = (b"hdr-gain-map", b"hdrgainmap", b"urn:iso:std:iso:ts:21496")
_MP_ENTRIES = 0xB002


def open_12_bit_file(read_content: Callable[[], bytes], prefix: bytes) -> OpenedImage | None:
    """Return the file that starts with `prefix` if it is a 12-bit JPEG, and otherwise None."""
    frame = re.search(rb"\xff[\xc1\xc2]\x00[\x0b\x11]\x0c(....)", prefix, re.DOTALL)
    if not (prefix.startswith(b"\xff\xd8") and frame):
        return None

    def decode_pixels() -> np.ndarray:
        import imagecodecs

        content = read_content()
        if _END_OF_IMAGE in content[-1024:]:
            pixels = imagecodecs.jpeg8_decode(content)
        else:
            pixels = _decode_if_complete(content, imagecodecs.jpeg8_decode)
        return attach_metadata(to_16_bits(pixels, 4095), Metadata(lossy=True))

    height, width = struct.unpack(">HH", frame[1])
    tags = exif.parse_exif(prefix.partition(b"Exif\0\0")[2])
    return OpenedImage("JPEG", (width, height), tags, decode_pixels)


def decode_without_end_marker(
    content: bytes, decode_image: Callable[[Image.Image], np.ndarray]
) -> np.ndarray:
    """Return the JPEG `content` through `decode_image`, if only its end marker is missing."""
    return _decode_if_complete(
        content, lambda data: decode_image(Image.open(io.BytesIO(data), formats=["JPEG"]))
    )


def _decode_if_complete(content: bytes, decode: Callable[[bytes], np.ndarray]) -> np.ndarray:
    """Return `content` through `decode`, or raise ValueError if it lacks more than an end marker.

    Given an end marker, libjpeg fills a truncated image with gray. But it ignores data after a
    complete scan, so the pixels depend on appended noise exactly if the scan is truncated.
    """
    noise = random.Random(0).randbytes(256).replace(b"\xff", b"\x55")
    restart_markers = (bytes([0xFF, 0xD0 + index]) for index in range(8))
    suffix = noise + noise.join(restart_markers) + noise
    content = content.removesuffix(b"\xff")
    pixels = decode(content + _END_OF_IMAGE)
    if not np.array_equal(pixels, decode(content + suffix + _END_OF_IMAGE)):
        raise ValueError("it is truncated")
    return pixels


def iter_attachments(image: Image.Image, read_content: Callable[[], bytes]) -> Iterator[str]:
    """Yield a description of each item that a phone or stereo camera appended to `image`."""
    xmp = image.info.get("xmp", b"")
    if b"MotionPhoto" in xmp or b"MicroVideo" in xmp:
        yield "its video clip"
    if "mp" in image.info:
        content, entries = read_content(), getattr(image, "mpinfo", {}).get(_MP_ENTRIES, [])
        if any(marker in content for marker in _GAIN_MAP_MARKERS):
            yield GAIN_MAP
        elif any("Thumbnail" not in entry["Attribute"]["MPType"] for entry in entries[1:]):
            yield ADDITIONAL_IMAGES
