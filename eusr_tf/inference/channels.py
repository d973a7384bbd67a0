"""Conversion between images of any mode and depth, and the 8-bit RGB range that networks take."""

import dataclasses

import numpy as np

from eusr_tf.images import array
from eusr_tf.images.resize import quantize_into

_MAX_GRAY_CHROMA = 2  # The difference between a gray image's channels after lossy compression.


@dataclasses.dataclass(frozen=True)
class PixelFormat:
    """The channel layout and depth of an image. It is determined once, so that tiles agree."""

    channel_count: int
    has_alpha: bool
    is_cmyk: bool
    is_neutral: bool  # Gray, stored as color. A network would invent colors for it.
    unit: float  # The stored value that corresponds to an 8-bit value of 1.

    @classmethod
    def from_array(cls, image: np.ndarray) -> PixelFormat:
        pixels = array.to_channels_last(image)
        unit = (2 ** array.count_used_bits(image) - 1) / 255
        strips = (pixels[rows] for rows in array.split_rows(*pixels.shape[:2]))
        is_neutral = pixels.shape[2] >= 3 and all(
            _compute_max_chroma(strip) <= _MAX_GRAY_CHROMA * unit for strip in strips
        )
        return cls(pixels.shape[2], array.has_alpha(image), array.is_cmyk(image), is_neutral, unit)

    @property
    def groups(self) -> list[slice]:
        """The channels that go through the network together: colors, then black ink or alpha."""
        if self.is_cmyk or self.has_alpha:
            return [slice(0, -1), slice(-1, None)]
        return [slice(None)]

    def is_alpha(self, group: slice) -> bool:
        return self.has_alpha and group.start == -1

    def _get_unit(self, group: slice, dtype: np.dtype) -> np.float32:
        return np.float32(np.iinfo(dtype).max / 255 if self.is_alpha(group) else self.unit)

    def extract_group(self, pixels: np.ndarray, group: slice) -> np.ndarray:
        """Return the channels `group` of `pixels` as float32 RGB or gray, from 0 to 255."""
        values = pixels[..., group]
        if self.is_neutral:
            values = values[..., values.shape[2] // 2, None]  # Green has most of the luma.
        values = values.astype(np.float32)
        values /= self._get_unit(group, pixels.dtype)
        return 255 - values if self.is_cmyk else values  # Ink is the negative of light.

    def write_group(self, out: np.ndarray, group: slice, values: np.ndarray) -> None:
        """Store `values` in the channels `group` of `out`: the inverse of `extract_group`."""
        if self.is_cmyk:
            values = 255 - values
        if out.dtype != np.uint8:
            values = values.clip(0, 255) * self._get_unit(group, out.dtype)
        quantize_into(out[..., group], values)


def _compute_max_chroma(pixels: np.ndarray) -> int:
    """Return the largest difference between the first three channels of any of `pixels`."""
    a, b, c = (pixels[..., channel] for channel in range(3))
    return int((np.maximum(np.maximum(a, b), c) - np.minimum(np.minimum(a, b), c)).max())


def inpaint_transparent(pixels: np.ndarray) -> np.ndarray:
    """Return `pixels` with the nearest visible color wherever alpha is 0, to prevent a fringe."""
    transparent = pixels[..., -1] == 0
    if transparent.all() or not transparent.any():
        return pixels
    from scipy.ndimage import distance_transform_edt

    nearest = distance_transform_edt(transparent, return_distances=False, return_indices=True)
    inpainted = pixels[tuple(nearest)]
    inpainted[..., -1] = pixels[..., -1]
    return inpainted
