"""The types and helpers that the decoders share."""

import dataclasses
from collections.abc import Callable

import numpy as np
from PIL import Image
from PIL.ExifTags import Base

from eusr_tf.images.array import split_rows
from eusr_tf.images.resize import quantize

GAIN_MAP = "its HDR gain map"
RAW_FILE_REASON = "is a camera's raw file. Develop it, and save it as TIFF or JPEG."
ADDITIONAL_IMAGES = "the additional images in the file"


class UnsupportedImageError(Exception):
    """A valid file of an unsupported kind. The message follows the file's name."""


@dataclasses.dataclass
class OpenedImage:
    """A file whose header has been read."""

    format: str
    size: tuple[int, int]  # Width and height, as stored.
    tags: Image.Exif
    decode: Callable[[], np.ndarray]  # Returns the stored pixels, with all metadata but EXIF.
    frame_count: int = 1
    is_oriented: bool = False  # The decoder applies the orientation itself.
    needs_png: bool = False  # It has HDR or alpha, which its default output format would lose.

    @property
    def orientation(self) -> int:
        value = 1 if self.is_oriented else self.tags.get(Base.Orientation, 1)
        return int(value) if value in range(1, 9) else 1


def validate_dpi(value: tuple[float, float] | None) -> tuple[float, float] | None:
    """Return `value` as DPI, or None. Files without a print size often store 0 or 1."""
    if value and all(1 < float(v) < 1e6 for v in value):
        return float(value[0]), float(value[1])
    return None


def to_16_bits(pixels: np.ndarray, max_value: int) -> np.ndarray:
    """Return the integer `pixels`, from 0 to `max_value`, scaled to the range of uint16."""
    if max_value == 65535:
        return pixels.astype(np.uint16, copy=False)
    if max_value > 65535:
        return quantize(pixels * np.float32(65535 / max_value), np.uint16)
    return quantize(np.arange(65536) * (65535 / max_value), np.uint16)[pixels]


def unpremultiply(pixels: np.ndarray) -> np.ndarray:
    """Divide the colors of `pixels` by their alpha, in place."""
    max_value = np.float32(np.iinfo(pixels.dtype).max)
    for rows in split_rows(*pixels.shape[:2]):
        colors, alpha = pixels[rows, :, :-1], pixels[rows, :, -1:]
        colors[:] = quantize(colors * max_value / alpha.clip(1), pixels.dtype)
    return pixels
