"""A GeoTIFF's georeference, which is rescaled with its pixels."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import tifffile

_PIXEL_SCALE, _TIE_POINTS, _MATRIX, _KEYS = 33550, 33922, 34264, 34735
# The TIFF type of each tag. The last three name the coordinate system.
_TYPES = {_PIXEL_SCALE: "d", _TIE_POINTS: "d", _MATRIX: "d", _KEYS: "H", 34736: "d", 34737: "s"}
_PIXEL_IS_POINT = (1025, 0, 1, 2)  # The key by which (0, 0) is a pixel's center, not its corner.


@dataclasses.dataclass(frozen=True)
class Georeference:
    size: tuple[int, int]  # The height and width for which it is valid.
    tags: dict[int, Any]

    @classmethod
    def from_page(cls, page: tifffile.TiffPage) -> Georeference | None:
        tags = {code: page.tags[code].value for code in _TYPES if code in page.tags}
        has_position = _TIE_POINTS in tags or _MATRIX in tags
        return cls((page.imagelength, page.imagewidth), tags) if has_position else None

    def to_upscaled(self, scale_y: float, scale_x: float) -> Georeference:
        tags, factors = dict(self.tags), np.array([scale_x, scale_y, 1])
        keys = np.reshape(tags.get(_KEYS, ()), (-1, 4)).tolist()
        shift = (factors - 1) / 2 * (list(_PIXEL_IS_POINT) in keys)
        if _PIXEL_SCALE in tags:
            tags[_PIXEL_SCALE] = tags[_PIXEL_SCALE] / factors[: len(tags[_PIXEL_SCALE])]
        if _TIE_POINTS in tags:
            points = np.array(tags[_TIE_POINTS], float).reshape(-1, 6)
            points[:, :3] = points[:, :3] * factors + shift
            tags[_TIE_POINTS] = points
        if _MATRIX in tags:
            matrix = np.array(tags[_MATRIX], float).reshape(4, 4)
            matrix[:, :3] /= factors
            matrix[:, 3] -= matrix[:, :3] @ shift
            tags[_MATRIX] = matrix
        return Georeference((round(self.size[0] * scale_y), round(self.size[1] * scale_x)), tags)

    def to_extratags(self) -> list[tuple[Any, ...]]:
        """Return the tags as `tifffile.imwrite` takes them."""
        return [
            (code, "s", 0, value.encode(), True)
            if isinstance(value, str)
            else (code, _TYPES[code], np.size(value), np.ravel(value).tolist(), True)
            for code, value in self.tags.items()
        ]
