"""Rendered training images of text, screens and drawings, which sets of photos lack."""

import string
from pathlib import Path

import matplotlib
import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont
from scipy.interpolate import CubicSpline

from eusr_tf.data.pairs import ImagePair
from eusr_tf.images.resize import downsample_bicubic
from eusr_tf.parallel import map_in_threads

_SIDE_LENGTH = 480
_OVERSAMPLING = 3  # Pillow draws shapes without antialiasing.
_FONTS = (  # Matplotlib ships them.
    *("DejaVuSans", "DejaVuSans-Bold", "DejaVuSans-Oblique", "DejaVuSansMono", "DejaVuSerif"),
    *("DejaVuSerif-Bold", "STIXGeneral", "STIXGeneralBol", "STIXGeneralItalic", "cmss10"),
)
_LETTERS = list("eeeettaaooiinnsshhrrdl" * 3 + string.ascii_letters + string.digits)

Color = tuple[int, ...]


def render_synthetic_pairs(
    count: int, scales: tuple[int, ...], min_side_length: int
) -> list[ImagePair]:
    """Return `count` deterministic images of at least `min_side_length`, with LR at `scales`.

    They cycle through a page of text, a drawing, and a drawing with labels.
    """

    def render_pair(index: int) -> ImagePair:
        content = ("text", "shapes", "both")[index % 3]
        hr = _render_image(
            content, max(_SIDE_LENGTH, min_side_length), np.random.default_rng(index)
        )
        lr = {scale: downsample_bicubic(hr, scale) for scale in scales}
        return ImagePair(f"drawing {index}", hr, lr)

    return list(map_in_threads(render_pair, range(count)))


def _render_image(content: str, side_length: int, rng: Generator) -> np.ndarray:
    """Return a square image whose `content` is "text", "shapes" or "both"."""
    size = side_length * _OVERSAMPLING
    background = _sample_color(rng, *((205, 300) if rng.random() < 0.6 else (-30, 255)))
    image = Image.new("RGB", (size, size), background)
    if content != "text":
        for _ in range(rng.integers(25, 60)):
            _draw_shape(image, rng)
    top = 0
    while content != "shapes" and top < size:
        font_size = int(_OVERSAMPLING * 24 * 3.5 ** rng.random())
        _draw_text_line(image, top, font_size, rng)
        top += int(font_size * rng.uniform(1.1, 1.5 if content == "text" else 3))
    return np.asarray(image.reduce(_OVERSAMPLING))


def _sample_color(rng: Generator, low: int, high: int) -> Color:
    """Return a gray or a color with channels from `low` to `high`, clipped to 8 bits."""
    values = rng.integers(low, high, rng.choice([1, 3]))
    return tuple(np.broadcast_to(values, 3).clip(0, 255).tolist())


def _draw_text_line(image: Image.Image, top: int, font_size: int, rng: Generator) -> None:
    """Draw random words at row `top` of `image`, in a color that contrasts with it."""
    font_path = Path(matplotlib.get_data_path(), "fonts", "ttf", f"{rng.choice(_FONTS)}.ttf")
    is_dark = np.asarray(image.crop((0, top, image.width, top + 1))).mean() < 110
    color = _sample_color(rng, 150, 330) if is_dark else _sample_color(rng, -80, 120)
    left = int(rng.integers(-font_size, font_size))
    text = " ".join("".join(rng.choice(_LETTERS, rng.integers(1, 9))) for _ in range(12))
    ImageDraw.Draw(image).text((left, top), text, color, ImageFont.truetype(font_path, font_size))


def _draw_shape(image: Image.Image, rng: Generator) -> None:
    """Draw a box, a polygon, a blob or a curved stroke on `image`, often with a dark outline."""
    center, extent = rng.uniform(0, image.width, 2), image.width * rng.uniform(0.05, 0.35)
    points = center + rng.uniform(-extent, extent, (rng.integers(3, 7), 2))
    line_color = _sample_color(rng, *((-40, 90) if rng.random() < 0.7 else (-30, 290)))
    line_width = int(_OVERSAMPLING * 1.5 * 6 ** rng.random())
    shape = ("box", "polygon", "blob", "stroke", "stroke")[rng.integers(5)]
    has_outline, fill_color = rng.random() < 0.7, _sample_color(rng, 20, 290)
    canvas = ImageDraw.Draw(image)
    if shape == "box":
        box = [*points.min(0).astype(int).tolist(), *points.max(0).astype(int).tolist()]
        radius = int(rng.choice([0, 20, 50]))
        canvas.rounded_rectangle(
            box, radius, fill_color, line_color, line_width if has_outline else 0
        )
        return
    is_closed = shape != "stroke"
    if is_closed:
        points = points[np.argsort(np.arctan2(*(points - points.mean(0)).T))]
        points = np.vstack([points, points[:1]])
    if shape != "polygon":
        boundary = "periodic" if is_closed else "natural"
        spline = CubicSpline(range(len(points)), points, bc_type=boundary)
        points = spline(np.linspace(0, len(points) - 1, 120))
    outline = points.ravel().tolist()
    if is_closed:
        canvas.polygon(outline, fill_color)
    if has_outline or not is_closed:
        canvas.line(outline, line_color, line_width, joint="curve")
