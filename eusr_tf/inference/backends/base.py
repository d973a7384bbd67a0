"""The interface of a network for inference, and the measurement of its tile overlap."""

import abc
import functools
import logging
import math
import threading
from collections.abc import Callable

import numpy as np

from eusr_tf.errors import EusrError
from eusr_tf.parallel import CORES

log = logging.getLogger(__name__)

type ProgressCallback = Callable[[float], object]

TILE_BYTES = 72 * 2**20  # Of a tile's largest feature map. More costs time in page faults.
MAX_OUTPUT_PIXELS = 4096**2  # Of a tile whose feature maps are not in main memory whole.
_TOLERANCE = 0.05  # In 8-bit values. Far below a rounding step, since the probe is only one image.
_FIRST_PROBE_WIDTH = 48  # LR pixels on each side of the tile boundary.
_FAR_COLUMNS = 8  # The probe's outermost columns, which the boundary should not affect.

# They limit the tiles in progress across all images and backends, which bounds the memory.
_TILE_SLOTS = {count: threading.BoundedSemaphore(count) for count in (CORES, min(CORES, 2))}


class Backend(abc.ABC):
    """Maps float32 [H, W, 3] of 0 to 255 to `scale` times that size. Threads may share it."""

    scale: int
    source: str  # For messages.
    tile_size: int  # The largest input that runs untiled, as a side length in LR pixels.
    receptive_radius: int = 200  # In LR pixels. The default is that of the paper's network.
    grid: int = 1  # Tiles start at multiples of this, for networks with strides or windows.
    is_parallel = False  # Whether one call uses the whole device, so that small tiles gain nothing.
    needs_uniform_tiles = False  # Whether each new input shape has a cost, as cuDNN's tuning does.
    parameters: int | None = None
    flops: int | None = None  # Per LR pixel.

    @property
    def concurrency(self) -> int:
        """The number of tiles to have in progress. A second one hides the work around a call."""
        return min(CORES, 2) if self.is_parallel else CORES

    @property
    def tile_slots(self) -> threading.BoundedSemaphore:
        """The semaphore to hold while a tile is in progress."""
        return _TILE_SLOTS[self.concurrency]

    def select_for(self, pixel_count: int) -> Backend:
        """Return the fastest backend of this network for `pixel_count` more LR pixels."""
        return self

    @abc.abstractmethod
    def run(self, lr: np.ndarray) -> np.ndarray:
        """Return the runtime's output for `lr`, unclipped and unchecked."""

    def run_with_progress(self, lr: np.ndarray, on_progress: ProgressCallback) -> np.ndarray:
        """Return `run(lr)`, and pass fractions of the work that sum to 1 to `on_progress`."""
        sr = self.run(lr)
        on_progress(1)
        return sr

    def __call__(
        self, lr: np.ndarray, on_progress: ProgressCallback = lambda fraction: None
    ) -> np.ndarray:
        """Return `run_with_progress(lr, on_progress)`, or raise if it is not finite."""
        sr = self.run_with_progress(lr, on_progress)
        with np.errstate(all="ignore"):
            is_finite = np.isfinite(sr.sum())
        if not is_finite:
            raise EusrError(
                f"{self.source} gave values that are not numbers. Use an earlier checkpoint, or "
                "another model."
            )
        return sr

    @functools.cached_property
    def overlap(self) -> int:
        """The distance up to which a tile boundary changes the output, in LR pixels.

        It is measured, because it is often much less than `receptive_radius`.
        """
        max_width = self.receptive_radius + _FAR_COLUMNS
        width = min(_FIRST_PROBE_WIDTH, max_width)
        errors = self._measure_boundary_errors(width)
        while errors[-_FAR_COLUMNS:].max() > _TOLERANCE and width < max_width:
            width = min(2 * width, max_width)
            errors = self._measure_boundary_errors(width)
        # With global attention a boundary affects every pixel. Overlap removes only the excess.
        global_error = errors[-_FAR_COLUMNS:].max()
        if global_error > 1:
            log.warning(
                "%s looks far across the image, so its tiles may not match exactly. If seams show "
                "and memory allows, set a larger `tile`.",
                self.source,
            )
        threshold = 2 * global_error if global_error > _TOLERANCE else _TOLERANCE
        distance = np.flatnonzero(errors > threshold).max(initial=0) + 1
        return min(int(distance * 1.1) + 2, self.receptive_radius)

    def _measure_boundary_errors(self, width: int) -> np.ndarray:
        """Return the largest error at each distance from a tile boundary, up to `width`."""
        width = math.ceil(width / self.grid) * self.grid
        rng = np.random.default_rng(0)

        def make_noise_strip(cell_size: int, amplitude: int) -> np.ndarray:
            noise = rng.uniform(-1, 1, (16 // cell_size, 2 * width // cell_size + 1, 3))
            return 128 + amplitude * noise.repeat(cell_size, 0).repeat(cell_size, 1)[:, : 2 * width]

        # Noise from fine to flat, and from faint to full, activates different paths.
        strips = [make_noise_strip(*noise) for noise in ((1, 127), (2, 30), (4, 127), (16, 100))]
        probe = np.vstack(strips).astype(np.float32)
        probe[:, -width // 2 :] /= 4  # Unequal halves reveal a network that averages its input.
        expected, boundary = self(probe), width * self.scale
        left_errors = self(probe[:, :width]) - expected[:, :boundary]
        right_errors = self(probe[:, width:]) - expected[:, boundary:]
        errors = np.maximum(np.abs(left_errors[:, ::-1]), np.abs(right_errors))
        return errors.max(axis=(0, 2)).reshape(width, self.scale).max(axis=1)
