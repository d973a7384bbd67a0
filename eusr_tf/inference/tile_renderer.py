"""The computation of one output tile: padding, the network, and the corrections after it."""

import dataclasses
import functools
import math
from typing import Literal

import numpy as np

from eusr_tf.inference import grain, tone
from eusr_tf.inference.backends.base import Backend, ProgressCallback
from eusr_tf.inference.channels import PixelFormat, inpaint_transparent
from eusr_tf.inference.filters import combine_upsampled, compute_local_extrema, resize_float32
from eusr_tf.inference.tiles import BICUBIC_OVERLAP, TileSpan, crop_and_resample_tile, plan_tiles

type Denoise = float | Literal["auto"]

_CORRECTION_RADIUS = 14  # Input pixels that `denoise` and `preserve_tone` read on each side.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TileRenderer:
    """Renders the tiles of one pass over `pixels`. The settings are those of `load`."""

    pixels: np.ndarray
    pixel_format: PixelFormat
    network: Backend | None  # None is interpolation.
    is_nearest: bool
    is_inpainted: bool  # Whether the colors under transparent pixels are discarded.
    noise_floors: list[np.ndarray]  # For each group of `pixel_format`, with `denoise="auto"`.
    denoise: Denoise
    preserve_tone: bool
    self_ensemble: bool
    wrap: bool

    @property
    def has_corrections(self) -> bool:
        return self.preserve_tone or self.denoise != 1

    @property
    def grid(self) -> int:
        """Tiles start at multiples of this."""
        return math.lcm(self.network.grid, tone.GRID) if self.network else 1

    def plan_tiles(
        self, size: tuple[int, int], tile_size: int | None
    ) -> tuple[list[TileSpan], list[TileSpan]]:
        """Return the rows and the columns of tiles for an output of `size`."""
        shape = self.pixels.shape[:2]
        overlap = self._get_extra_overlap(size)
        return plan_tiles(self.network, shape, size, tile_size, overlap, self.grid)

    def _get_extra_overlap(self, size: tuple[int, int]) -> int:
        """Return the input pixels that the steps after the network read, for an output `size`."""
        scale = self.network.scale if self.network else 0
        is_native = size == (self.pixels.shape[0] * scale, self.pixels.shape[1] * scale)
        overlap = _CORRECTION_RADIUS if self.network and self.has_corrections else 0
        return overlap if is_native else overlap + BICUBIC_OVERLAP

    def __call__(
        self, out: np.ndarray, row: TileSpan, column: TileSpan, on_progress: ProgressCallback
    ) -> None:
        """Fill `out`, the tile at `row` and `column`. `on_progress` receives fractions of it."""
        if self.is_nearest:
            out[:] = self.pixels[np.ix_(_list_nearest(row), _list_nearest(column))]
            on_progress(1)
            return
        if self.wrap:
            overlap = self._get_extra_overlap((row.new_length, column.new_length))
            overlap += self.network.overlap if self.network else 0
            row, column = (_wrap_span(span, overlap, self.grid) for span in (row, column))
        tile = self._read_tile(row, column)
        if self.network is None:
            out[:] = crop_and_resample_tile(tile, 1, row, column)
            on_progress(1)
            return
        groups = self.pixel_format.groups
        for index, group in enumerate(groups):
            lr = self.pixel_format.extract_group(tile, group)
            upscale = self._upscale_alpha if self.pixel_format.is_alpha(group) else self._upscale
            sr = upscale(lr, index, lambda fraction: on_progress(fraction / len(groups)))
            if row.new_length != row.length * self.network.scale:
                sr.clip(0, 255, out=sr)
            sr = crop_and_resample_tile(sr, self.network.scale, row, column)
            self.pixel_format.write_group(out, group, sr)

    def _read_tile(self, row: TileSpan, column: TileSpan) -> np.ndarray:
        """Return the input pixels of a tile, including its overlap."""
        # Adjacent tiles inpaint alike if each searches as far again as its overlap.
        padding = row.overlap if self.is_inpainted else 0
        rows, columns = (
            np.arange(max(span.read.start - padding, 0), min(span.read.stop + padding, span.length))
            for span in (row, column)
        )
        tile = _take_periodic(_take_periodic(self.pixels, rows, 0), columns, 1)
        if self.is_inpainted:
            tile = inpaint_transparent(tile)
        return tile[
            row.read.start - rows[0] : row.read.stop - rows[0],
            column.read.start - columns[0] : column.read.stop - columns[0],
        ]

    def _upscale_alpha(
        self, lr: np.ndarray, index: int, on_progress: ProgressCallback
    ) -> np.ndarray:
        """Return `_upscale`'s output, limited to the range of each 3x3 window of `lr`.

        So opaque stays opaque, transparent stays transparent, and neither gains a texture.
        """
        assert self.network is not None
        scale = self.network.scale
        if lr.min() == lr.max():
            on_progress(1)
            return np.full((len(lr) * scale, lr.shape[1] * scale, 1), lr.min())
        sr = self._upscale(lr, index, on_progress)
        low, high = (bound.repeat(scale, 1)[:, None] for bound in compute_local_extrema(lr))
        return sr.reshape(len(lr), scale, -1, 1).clip(low, high).reshape(sr.shape)

    def _upscale(self, lr: np.ndarray, index: int, on_progress: ProgressCallback) -> np.ndarray:
        """Return the corrected network output for `lr`, the channel group at `index`."""
        if lr.shape[2] == 1:
            sr = grain.to_luma(self._run_network(lr.repeat(3, 2), on_progress))
        else:
            sr = np.require(self._run_network(lr, on_progress), np.float32, ["C", "W"])
        if not self.has_corrections:
            return sr
        reduced = resize_float32(sr.clip(0, 255, out=sr), lr.shape)
        if self.denoise == "auto":
            texture = grain.compute_removed_texture(lr, reduced, self.noise_floors[index])
            detail = np.concatenate([texture] * lr.shape[2], axis=2)
        elif self.denoise < 1:
            detail = grain.compute_removed_noise(lr, reduced, 1 - self.denoise)
        else:
            detail = np.zeros_like(lr)
        if self.preserve_tone:
            tone.correct_tone(lr, sr, reduced, detail)
        else:
            combine_upsampled(sr, detail)
        return sr

    def _run_network(self, lr: np.ndarray, on_progress: ProgressCallback) -> np.ndarray:
        """Return the network's output for RGB `lr`, averaged over 8 views with `self_ensemble`."""
        network = self.network
        assert network is not None
        if not self.self_ensemble:
            return network(lr, on_progress)

        def run_view(flip: int, turns: int) -> np.ndarray:
            sr = network(np.rot90(lr[::flip], turns), lambda fraction: on_progress(fraction / 8))
            return np.rot90(sr, -turns)[::flip]

        outputs = (run_view(flip, turns) for flip in (1, -1) for turns in range(4))
        return functools.reduce(np.add, outputs) / 8


def _take_periodic(pixels: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray:
    """Return the consecutive `indices` of `pixels` along `axis`, wrapping around at its end."""
    if indices[-1] >= pixels.shape[axis]:
        return pixels.take(indices, axis, mode="wrap")
    span = slice(indices[0], indices[-1] + 1)  # A view saves copying full rows.
    return pixels[:, span] if axis else pixels[span]


def _list_nearest(span: TileSpan) -> np.ndarray:
    """Return the index of the input pixel under the center of each output pixel of `span`."""
    doubled_centers = 2 * np.arange(span.write.start, span.write.stop) + 1
    return doubled_centers * span.length // (2 * span.new_length)


def _wrap_span(span: TileSpan, overlap: int, grid: int) -> TileSpan:
    """Return `span` in the middle copy of a periodic repetition of the image.

    It reads `overlap` pixels on both sides, even at the image's borders, starting on `grid`.
    """
    copies = math.ceil((2 * overlap + grid) / span.length)  # On each side.
    start = (span.write.start * span.length // span.new_length - overlap) // grid * grid
    stop = math.ceil(span.write.stop * span.length / span.new_length) + overlap
    shift, new_shift = copies * span.length, copies * span.new_length
    return TileSpan(
        slice(start + shift, stop + shift),
        slice(span.write.start + new_shift, span.write.stop + new_shift),
        span.length + 2 * shift,
        span.new_length + 2 * new_shift,
        overlap,
    )
