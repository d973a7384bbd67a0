"""Pixel arrays and streams with metadata, and the conversions between their modes."""

import dataclasses
import io
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageCms

from eusr_tf.errors import EusrError
from eusr_tf.images.attribution import Attribution
from eusr_tf.images.geotiff import Georeference
from eusr_tf.storage.files import FilePermissions

LUMA = (0.299, 0.587, 0.114)  # BT.601's weights of red, green and blue.
_STRIP_PIXELS = 2**20


@dataclasses.dataclass(frozen=True)
class Metadata:
    """Everything in an image file besides its pixels that an output may keep."""

    cmyk: bool = False  # Four channels are RGBA otherwise.
    icc: bytes | None = None
    exif: bytes = b""
    dpi: tuple[float, float] | None = None
    png_chunks: tuple[tuple[bytes, bytes], ...] = ()  # PNG's chunks for gamma and color.
    lossy: bool = False
    attribution: Attribution = dataclasses.field(default_factory=Attribution)
    georeference: Georeference | None = None
    permissions: FilePermissions | None = None
    dropped_metadata: tuple[str, ...] = ()  # What no output can keep. Writing logs it.

    def to_upscaled(self, scale_y: float, scale_x: float) -> Metadata:
        """Return the metadata for `scale_y` and `scale_x`, with the same print size and bounds."""
        return dataclasses.replace(
            self,
            dpi=self.dpi and (self.dpi[0] * scale_x, self.dpi[1] * scale_y),
            georeference=self.georeference and self.georeference.to_upscaled(scale_y, scale_x),
        )


class ImageArray(np.ndarray):
    """An ordinary array with a `metadata` attribute, which slices, copies and pickles keep."""

    metadata: Metadata

    def __array_finalize__(self, source: Any) -> None:
        self.metadata = get_metadata(source)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else super().__array_wrap__(array, context, return_scalar)

    def __reduce__(self) -> Any:
        return attach_metadata, (np.asarray(self), self.metadata)


@dataclasses.dataclass(frozen=True)
class ImageStream:
    """An image as strips from top to bottom, read once, so it is never in memory in full."""

    shape: tuple[int, int, int]
    dtype: np.dtype
    metadata: Metadata
    parts: Generator[np.ndarray]  # Each is [any height, W, C].

    @classmethod
    def from_array(cls, image: np.ndarray) -> ImageStream:
        pixels = to_channels_last(image)
        parts = (pixels[rows] for rows in split_rows(*pixels.shape[:2]))
        return cls(pixels.shape, pixels.dtype, get_metadata(image), parts)

    def make_probe_pixel(self) -> np.ndarray:
        """Return one pixel with this image's mode and metadata."""
        return attach_metadata(np.zeros((1, 1, self.shape[2]), self.dtype), self.metadata)

    def map_strips(self, convert: Callable[[np.ndarray], np.ndarray]) -> ImageStream:
        """Return this image with `convert` applied to each strip."""
        probe = convert(self.make_probe_pixel())
        parts = (
            np.atleast_3d(np.asarray(convert(attach_metadata(strip[rows], self.metadata))))
            for strip in self.parts
            for rows in split_rows(*strip.shape[:2])
        )
        shape = *self.shape[:2], np.atleast_3d(probe).shape[2]
        return ImageStream(shape, probe.dtype, get_metadata(probe), parts)

    def iter_strips(self, height: int) -> Iterator[np.ndarray]:
        """Yield the image in strips of `height` rows. The last may be shorter."""
        buffered: list[np.ndarray] = []
        for strip in self.parts:
            while len(strip) >= (missing_rows := height - sum(map(len, buffered))):
                yield (
                    np.concatenate([*buffered, strip[:missing_rows]])
                    if buffered
                    else strip[:missing_rows]
                )
                buffered, strip = [], strip[missing_rows:]
            if len(strip):
                buffered.append(strip.copy())  # A view would keep its base in memory.
        if buffered:
            yield np.concatenate(buffered)


def split_rows(height: int, width: int) -> list[slice]:
    """Return row slices of a `height` x `width` image that keep temporary copies small."""
    strip_height = max(1, _STRIP_PIXELS // width)
    return [slice(top, min(top + strip_height, height)) for top in range(0, height, strip_height)]


def attach_metadata(pixels: np.ndarray, metadata: Metadata) -> ImageArray:
    result = pixels.view(ImageArray)
    result.metadata = metadata
    return result


def get_metadata(image: Any) -> Metadata:
    return image.metadata if isinstance(image, ImageArray) else Metadata()


def to_channels_last(image: np.ndarray) -> np.ndarray:
    """Validate `image`, and return it as a plain [H, W, C] view."""
    pixels = np.asarray(image)
    has_valid_shape = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] <= 4)
    if pixels.dtype not in (np.uint8, np.uint16) or not has_valid_shape or not pixels.size:
        raise EusrError(
            f"An image is uint8 or uint16, of shape [H, W] or [H, W, 1 to 4], not {pixels.dtype} "
            f"{pixels.shape}. `eusr_tf.read_image` returns one."
        )
    return np.atleast_3d(pixels)


def is_cmyk(image: np.ndarray) -> bool:
    return get_metadata(image).cmyk and image.shape[2:] == (4,)


def has_alpha(image: np.ndarray) -> bool:
    return image.shape[2:] in ((2,), (4,)) and not is_cmyk(image)


def count_used_bits(image: np.ndarray) -> int:
    """Return the bit depth of the values in `image`. Scientific cameras store 10 to 14 in 16."""
    if image.dtype == np.uint8:
        return 8
    colors = np.asarray(image[..., :-1] if has_alpha(image) else image)
    bits = max(int(colors.max()).bit_length(), 8)
    # A dark 8-bit image that was saved with 16 bits has only multiples of 257.
    return bits if bits <= 14 and (colors % 257).any() else 16


_TO_8_BITS = ((np.arange(65536) + 128) // 257).astype(np.uint8)


def to_8_bits(image: np.ndarray) -> np.ndarray:
    if image.dtype == np.uint8:
        return image
    return attach_metadata(_TO_8_BITS[np.asarray(image)], get_metadata(image))


def to_pillow(image: np.ndarray) -> Image.Image:
    pixels = np.ascontiguousarray(to_channels_last(to_8_bits(image)))
    mode = "CMYK" if is_cmyk(image) else ("L", "LA", "RGB", "RGBA")[pixels.shape[2] - 1]
    return Image.frombuffer(mode, pixels.shape[1::-1], pixels, "raw", mode, 0, 1)


def composite_on_white(image: np.ndarray) -> np.ndarray:
    """Return `image` composited on white, without its alpha channel and with the same dtype."""
    if image.dtype == np.uint16:
        pixels = np.asarray(image)
        inverted = (~pixels[..., :-1] * pixels[..., -1:].astype(np.uint32) + 32767) // 65535
        colors = ~inverted.astype(np.uint16)
        colors = colors[..., 0] if colors.shape[2] == 1 else colors
        return attach_metadata(colors, get_metadata(image))
    source = to_pillow(image)
    background = Image.new(source.mode[:-1], source.size, "white")
    background.paste(source, mask=source.getchannel("A"))
    return attach_metadata(np.asarray(background), get_metadata(image))


def to_srgb(image: np.ndarray) -> np.ndarray:
    """Return `image` as 8-bit sRGB, through its ICC profile if that is valid. Alpha is kept."""
    if has_alpha(image):
        colors = to_srgb(image[..., :-1])
        pixels = np.dstack([np.asarray(colors), np.asarray(to_8_bits(image[..., -1]))])
        return attach_metadata(pixels, get_metadata(colors))
    source, metadata = to_pillow(image), get_metadata(image)
    try:
        profile = io.BytesIO(metadata.icc or b"")
        converted = ImageCms.profileToProfile(
            source, profile, ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
    except ImageCms.PyCMSError:
        converted = source.convert("RGB")  # Viewers also ignore a profile that they cannot use.
    return attach_metadata(
        np.asarray(converted), dataclasses.replace(metadata, cmyk=False, icc=None, png_chunks=())
    )
