"""ICC profiles for color spaces that a file specifies without a profile."""

import struct

import numpy as np
from PIL import Image
from PIL.ExifTags import IFD, Base

from eusr_tf.images import exif

_D65 = (0.3127, 0.3290)
_SRGB = (0.64, 0.33, 0.30, 0.60, 0.15, 0.06)
# By their codes in ITU-T H.273 (CICP), which HEIC, AVIF and PNG use.
_PRIMARIES = {
    9: (0.708, 0.292, 0.170, 0.797, 0.131, 0.046),  # BT.2020
    11: (0.680, 0.320, 0.265, 0.690, 0.150, 0.060),  # DCI-P3
    12: (0.680, 0.320, 0.265, 0.690, 0.150, 0.060),  # Display P3
}
_LINEAR, _PQ, _HLG = 8, 16, 18


def is_hdr(cicp: bytes | None) -> bool:
    return bool(cicp and cicp[1:2] in (bytes([_PQ]), bytes([_HLG])))


def make_cicp_chunks(primaries: int, transfer: int) -> tuple[tuple[bytes, bytes], ...]:
    """Return the PNG chunks for the CICP codes `primaries` and `transfer`. sRGB needs none."""
    differs_from_srgb = primaries in _PRIMARIES or transfer in (_LINEAR, _PQ, _HLG)
    return ((b"cICP", bytes([primaries, transfer, 0, 1])),) if differs_from_srgb else ()


def select_matching_profile(icc: bytes | None, color_count: int) -> bytes | None:
    """Return `icc` if it is for `color_count` channels. A Lab profile, for example, is not."""
    color_space = {1: b"GRAY", 3: b"RGB ", 4: b"CMYK"}[color_count]
    return icc if isinstance(icc, bytes) and icc[16:20] == color_space else None


def infer_camera_profile(tags: Image.Exif) -> bytes | None:
    """Return an Adobe RGB profile if `tags` specify it, by the index R03 or by its primaries."""
    if exif.get_ifd(tags, IFD.Exif).get(Base.ColorSpace) not in (2, 0xFFFF):
        return None
    primaries = tags.get(Base.PrimaryChromaticities)
    is_adobe_rgb = (
        exif.get_ifd(tags, IFD.Exif)[Base.ColorSpace] == 2
        or exif.get_ifd(tags, IFD.Interop).get(1) == "R03"
        or (isinstance(primaries, tuple) and primaries[2:4] == (0.21, 0.71))
    )
    if not is_adobe_rgb:
        return None
    import imagecodecs

    return imagecodecs.cms_profile("adobergb")


def infer_png_profile(chunks: dict[bytes, bytes], *, gray: bool) -> bytes | None:
    """Return the profile equivalent to the PNG `chunks`, or None for sRGB. HDR is tone-mapped."""
    white, primaries, signal = _D65, _SRGB, np.linspace(0, 1, 1024)
    light = _to_linear_light(signal, transfer=13)
    if len(cicp := chunks.get(b"cICP", b"")) == 4:
        if not make_cicp_chunks(cicp[0], cicp[1]):
            return None
        primaries, light = _PRIMARIES.get(cicp[0], _SRGB), _to_linear_light(signal, cicp[1])
    else:
        gamma = int.from_bytes(chunks.get(b"gAMA", b"")) / 1e5 or 1 / 2.2
        if len(chunks.get(b"cHRM", b"")) == 32:
            points = tuple(value / 1e5 for value in struct.unpack(">8I", chunks[b"cHRM"]))
            white, primaries = points[:2], points[2:]
        is_srgb_gamma = abs(gamma - 1 / 2.2) < 0.01
        if b"sRGB" in chunks or (is_srgb_gamma and np.allclose(primaries, _SRGB, atol=0.005)):
            return None
        light = light if is_srgb_gamma else signal ** (1 / gamma)
    import imagecodecs

    try:
        return imagecodecs.cms_profile(
            "gray" if gray else "rgb",
            whitepoint=(*white, 1),
            primaries=None if gray else primaries,
            transferfunction=np.round(light * 65535).astype(np.uint16),
        )
    except imagecodecs.CmsError:  # The values are invalid, so viewers ignore them too.
        return None


def _to_linear_light(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Return `signal` as linear light from 0 to 1, by BT.2100's curves and BT.2408's white."""
    if transfer == _LINEAR:
        return signal
    if transfer == _PQ:
        power = signal ** (32 / 2523)
        ratio = (power - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * power)
        light = 10_000 / 203 * ratio ** (8192 / 1305)
    elif transfer == _HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = 1000 / 203 * np.where(signal <= 0.5, signal**2 / 3, bright) ** 1.2
    else:
        return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return np.where(light < 0.5, light, 0.5 + np.tanh(2 * light - 1) / 2)  # Highlights roll off.
