"""A labeled comparison grid of one image region, upscaled by several models."""

import dataclasses
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from eusr_tf.images import array, color
from eusr_tf.inference.tone import GRID
from eusr_tf.inference.upscaler import Upscaler

_CONTEXT = 32  # Input pixels around the region, so that its borders see no padding.
_SEARCH_SIZE = 768  # The search runs on a downsampled copy, where noise does not count as detail.
_GAP, _LABEL_HEIGHT, _FONT_SIZE, _MIN_PANEL_WIDTH = 8, 30, 18, 220


class Region(NamedTuple):
    x: int
    y: int
    width: int
    height: int


def find_detailed_region(image: np.ndarray, side_length: int) -> Region:
    """Return the square of `image`, at most `side_length` wide, with the largest luma gradients."""
    height, width = min(side_length, image.shape[0]), min(side_length, image.shape[1])
    opaque = array.composite_on_white(image) if array.has_alpha(image) else image
    step = max(1, min(max(image.shape[:2]) // _SEARCH_SIZE, min(height, width) // 4))
    luma = np.asarray(array.to_pillow(opaque).convert("L").reduce(step), np.float32)
    # The square root lets a large area of fine texture outweigh a few strong edges.
    detail = sum(np.abs(np.diff(luma, axis=a, prepend=luma.take([0], a))) ** 0.5 for a in (0, 1))
    integral = np.pad(np.cumsum(np.cumsum(detail, 0, float), 1), ((1, 0), (1, 0)))
    h, w = height // step, width // step
    sums = integral[h:, w:] - integral[:-h, w:] - integral[h:, :-w] + integral[:-h, :-w]
    y, x = (int(index) * step for index in np.unravel_index(sums.argmax(), sums.shape))
    return Region(min(x, image.shape[1] - width), min(y, image.shape[0] - height), width, height)


def render_panel(image: np.ndarray, region: Region, upscaler: Upscaler) -> Image.Image:
    """Return `region` of `upscaler(image)` in sRGB, without upscaling the rest of `image`."""
    top, left = (max(start - _CONTEXT, 0) // GRID * GRID for start in (region.y, region.x))
    bottom, right = region.y + region.height, region.x + region.width
    lr = image[top : bottom + _CONTEXT, left : right + _CONTEXT]
    if lr.shape != image.shape:  # A crop does not tile, even if the image does.
        upscaler = dataclasses.replace(upscaler, wrap=False)
    sr = upscaler.upscale_crop(lr, image)
    scale = len(sr) / len(lr)
    x, y = round((region.x - left) * scale), round((region.y - top) * scale)
    box = x, y, x + round(region.width * scale), y + round(region.height * scale)
    return to_display_image(sr).crop(box)


def to_display_image(image: np.ndarray) -> Image.Image:
    """Return `image` as 8-bit sRGB, composited on white."""
    image = array.composite_on_white(image) if array.has_alpha(image) else image
    metadata = array.get_metadata(image)
    icc = metadata.icc or color.infer_png_profile(dict(metadata.png_chunks), gray=image.ndim == 2)
    tagged = array.attach_metadata(image, dataclasses.replace(metadata, icc=icc))
    return array.to_pillow(array.to_srgb(tagged))


def make_grid(rows: list[list[tuple[str, Image.Image]]]) -> np.ndarray:
    """Return an RGB grid of the (label, panel) pairs in `rows`, each panel under its label."""
    font = ImageFont.load_default(_FONT_SIZE)
    panels = [panel for row in rows for _, panel in row]
    width = max(_MIN_PANEL_WIDTH, *(panel.width for panel in panels)) + _GAP
    height = max(panel.height for panel in panels) + _LABEL_HEIGHT
    grid = Image.new("RGB", (width * len(rows[0]) + _GAP, height * len(rows) + _GAP), "white")
    draw = ImageDraw.Draw(grid)
    for row_index, row in enumerate(rows):
        for column_index, (label, panel) in enumerate(row):
            while font.getlength(label) > width - _GAP:  # Long paths differ at their ends.
                label = f"...{label[4:]}"
            x, y = _GAP + column_index * width, row_index * height + _LABEL_HEIGHT
            draw.text((x, y - 4), label, "black", font, anchor="ld")
            grid.paste(panel, (x, y))
    return np.asarray(grid)
