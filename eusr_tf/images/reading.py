"""Reads image files as a viewer shows them, for upscaling, training and scoring."""

import contextlib
import dataclasses
import io
import math
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, UnidentifiedImageError

from eusr_tf.errors import EusrError
from eusr_tf.images import RAW_SUFFIXES, array, color, exif, heif, pillow
from eusr_tf.images.decoding import RAW_FILE_REASON, OpenedImage, UnsupportedImageError
from eusr_tf.storage.files import FilePermissions

MAX_PIXELS = 104_000_000  # Just above a medium-format camera's.
TOO_LARGE = f"is over the limit of {MAX_PIXELS // 10**6} megapixels. Split it into parts."
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

type File = str | os.PathLike[str] | BinaryIO


@dataclasses.dataclass(frozen=True)
class ImageHeader:
    """What is known before the pixels are decoded."""

    height: int
    width: int
    format: str
    needs_png: bool  # It is HEIC or AVIF with what JPEG or 8-bit AVIF would lose.


def read_header(source: File) -> ImageHeader:
    """Return the header of `source`. Its size is that after the EXIF orientation."""
    with _open_image(source) as (opened, _):
        width, height = opened.size[:: -1 if opened.orientation > 4 else 1]
        return ImageHeader(height, width, opened.format, opened.needs_png)


def read_image(source: File) -> np.ndarray:
    """Return the pixels of `source` as uint8 or uint16, with the EXIF orientation applied.

    `source` is a path, or a file that is open for reading bytes. The shape is [H, W] for gray, or
    [H, W, C] for gray and alpha, RGB, RGBA or CMYK. The array carries the file's ICC profile, DPI,
    tags and attribution through an upscaler to `write_image`.
    """
    with _open_image(source) as (opened, permissions):
        return _decode_image(opened, permissions)


def from_pillow(image: Image.Image) -> np.ndarray:
    """Return the Pillow `image` as an array such as `read_image` returns."""
    with _report_read_errors("The image"):
        if math.prod(image.size) > MAX_PIXELS:
            raise UnsupportedImageError(TOO_LARGE)
        image.load()
        tags = pillow.read_tags(image)
        return _decode_image(
            OpenedImage("", image.size, tags, lambda: pillow.decode_image(image)), None
        )


def read_rgb(path: Path, *, keep_depth: bool = False) -> np.ndarray:
    """Return the image at `path` as [H, W, 3], composited on white, for training and scoring.

    The dtype is uint8. With `keep_depth`, a file of more than 8 bits gives uint16, 0 to 65535.
    """
    image = read_image(path)
    if (bits := array.count_used_bits(image)) < 8 * image.itemsize:
        raise EusrError(
            f"{path} uses only {bits} of its 16 bits, and does not specify that depth, so it would "
            "be nearly black. Stretch its values to 16 bits, or save it with 8."
        )
    if array.is_cmyk(image):
        image = array.to_srgb(image)
    if not keep_depth:
        image = array.to_8_bits(image)
    if array.has_alpha(image):
        image = array.composite_on_white(image)
    return np.dstack([np.asarray(image)] * 3) if image.ndim == 2 else np.asarray(image)


def _decode_image(opened: OpenedImage, permissions: FilePermissions | None) -> np.ndarray:
    image = opened.decode()
    pixels, metadata, orientation = np.asarray(image), array.get_metadata(image), opened.orientation
    color_count = np.atleast_3d(pixels).shape[2] - array.has_alpha(image)
    corrupt_xmp = ("its corrupt XMP data",) if metadata.attribution.is_corrupt else ()
    metadata = dataclasses.replace(
        metadata,
        icc=color.select_matching_profile(
            metadata.icc or color.infer_camera_profile(opened.tags), color_count
        ),
        exif=exif.build_exif(opened.tags, location=True),
        dpi=metadata.dpi[::-1] if metadata.dpi and orientation > 4 else metadata.dpi,
        permissions=permissions,
        dropped_metadata=metadata.dropped_metadata + corrupt_xmp,
    )
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return array.attach_metadata(np.require(pixels, requirements=["C", "W"]), metadata)


@contextlib.contextmanager
def _open_image(source: File) -> Iterator[tuple[OpenedImage, FilePermissions | None]]:
    is_path = isinstance(source, str | os.PathLike)
    name = str(source if is_path else getattr(source, "name", "The image"))
    with _report_read_errors(name), contextlib.ExitStack() as stack:
        if Path(name).suffix.lower() in RAW_SUFFIXES:
            raise UnsupportedImageError(RAW_FILE_REASON)
        file = stack.enter_context(open(name, "rb")) if is_path else source
        assert not isinstance(file, str | os.PathLike)
        permissions = _read_permissions(file)
        if not is_path or not file.seekable():  # Decoders seek, and count from the file's start.
            file = io.BytesIO(file.read())
        prefix = file.read(2**16)
        file.seek(0)
        if prefix.startswith(_TIFF_SIGNATURES):
            from eusr_tf.images import tiff  # Importing tifffile is slow.

            opened = tiff.open_file(file, prefix)
        else:
            opened = (heif if prefix[4:8] == b"ftyp" else pillow).open_file(file, prefix)
        if not math.prod(opened.size):
            raise ValueError("it has no pixels")
        if math.prod(opened.size) > MAX_PIXELS:
            raise UnsupportedImageError(TOO_LARGE)
        if opened.frame_count > 1:
            raise UnsupportedImageError(
                f"has {opened.frame_count} frames or pages. Save each one as its own file."
            )
        yield opened, permissions


def _read_permissions(file: BinaryIO) -> FilePermissions | None:
    with contextlib.suppress(OSError, AttributeError):
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode):
            return FilePermissions(status.st_mode, status.st_gid)
    return None


@contextlib.contextmanager
def _report_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:  # It does not mean that the file is corrupt.
        raise MemoryError(f"There is not enough free memory to read {name}.") from error
    except UnsupportedImageError as error:
        raise EusrError(f"{name} {error}") from error
    except Image.DecompressionBombError as error:
        raise EusrError(f"{name} {TOO_LARGE}") from error
    except UnidentifiedImageError as error:
        raise EusrError(
            f"{name} is not a JPEG, PNG, HEIC, AVIF, WebP, TIFF, JPEG 2000, BMP, GIF, TGA or DDS "
            "image, or its header is corrupt. Save it again in one of these formats."
        ) from error
    except Exception as error:  # Each decoder has its own exceptions for a corrupt file.
        reason = str(getattr(error, "strerror", None) or error).strip()
        raise EusrError(
            f"{name} cannot be read ({reason}). Check the path, or save the image again."
        ) from error
