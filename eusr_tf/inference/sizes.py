"""The output size, from a scale factor or from a maximum width and height."""

import dataclasses
import math
import re

from eusr_tf.errors import EusrError
from eusr_tf.images.reading import MAX_PIXELS

MAX_SCALE = 16
MAX_OUTPUT_PIXELS = 16 * MAX_PIXELS


@dataclasses.dataclass(frozen=True)
class MaxSize:
    """The maximum width and height of an output image. None means unbounded."""

    width: int | None = None
    height: int | None = None

    def compute_scale(self, height: int, width: int) -> float:
        """Return the largest factor at which an image of `height` by `width` fits."""
        return min((self.width or math.inf) / width, (self.height or math.inf) / height)


def parse_max_size(
    scale: float | None, width: int | None, height: int | None, fit: str | tuple[int, int] | None
) -> MaxSize | None:
    """Return the bounds that `width` and `height`, or `fit`, specify, or None without them."""
    has_bound = width is not None or height is not None
    if [scale is not None, has_bound, fit is not None].count(True) > 1:
        raise EusrError("Specify the size in one way: `scale`, or `width` and `height`, or `fit`.")
    if fit is not None:
        text = fit if isinstance(fit, str) else "x".join(map(str, fit))
        if not (match := re.fullmatch(r"0*([1-9]\d*) *[xX\u00d7] *0*([1-9]\d*)", text.strip())):
            raise EusrError(f"`fit={text}` is not a width and a height. Write it as 3840x2160.")
        return MaxSize(int(match[1]), int(match[2]))
    for name, value in (("width", width), ("height", height)):
        if value is not None and not (value >= 1 and value % 1 == 0):
            raise EusrError(f"`{name}={value}` is out of range. Use a positive integer.")
    return MaxSize(width and int(width), height and int(height)) if has_bound else None


def compute_output_size(height: int, width: int, target: float | MaxSize) -> tuple[int, int]:
    """Return the output's height and width for `target`, a scale factor or a maximum size.

    An image that already reaches the maximum size keeps its own.
    """
    scale = max(target.compute_scale(height, width), 1) if isinstance(target, MaxSize) else target
    if scale > MAX_SCALE:
        raise EusrError(
            f"That size is {scale:.1f} times the image's {width}x{height}, and the limit is "
            f"{MAX_SCALE} times. Request a smaller size."
        )
    size = math.floor(height * scale + 0.5), math.floor(width * scale + 0.5)
    if math.prod(size) > MAX_OUTPUT_PIXELS:
        raise EusrError(
            f"An output of {size[1]}x{size[0]} is over the limit of {MAX_OUTPUT_PIXELS // 10**6} "
            "megapixels. Request a smaller size."
        )
    return size
