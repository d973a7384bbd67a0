"""The base class of the backends that run third-party models."""

import abc
import threading
from pathlib import Path

import numpy as np

from eusr_tf.errors import EusrError
from eusr_tf.inference.backends.base import Backend
from eusr_tf.model_io.extras import get_first_line

_SMALL_MODEL_BYTES = 8 * 2**20


class ExternalBackend(Backend):
    """A network of unknown architecture. A subclass defines `infer` and sets `scale`."""

    # A deep network's receptive field is larger in theory, but its effective radius is not.
    receptive_radius = 88
    # The window sizes of most transformers divide this, and so do the strides of most U-Nets.
    grid = 16
    is_parallel = True
    size_multiple = 1  # The input's height and width must be multiples of this.
    max_value = 1.0  # The value of a white pixel, in the input and the output.

    def __init__(self, files: tuple[Path, ...]) -> None:
        self.source = str(files[0])
        # The sizes of the feature maps are unknown, so assume that a larger file has larger ones.
        is_small = sum(file.stat().st_size for file in files) < _SMALL_MODEL_BYTES
        self.tile_size = 384 if is_small else 224
        # One call uses every core, and a concurrent one would double the memory.
        self._lock = threading.Lock()

    @abc.abstractmethod
    def infer(self, image: np.ndarray) -> np.ndarray:
        """Upscale the float32 [H, W, 3] `image` of 0 to `max_value`, or raise RuntimeError."""

    def run(self, lr: np.ndarray) -> np.ndarray:
        height, width = lr.shape[:2]
        padding = (0, -height % self.size_multiple), (0, -width % self.size_multiple), (0, 0)
        image = np.pad(lr / np.float32(255 / self.max_value), padding, "reflect")
        try:
            with self._lock:
                sr = self.infer(image)
            if infer_scale(image, sr) != self.scale:
                raise RuntimeError(f"its output has the shape {sr.shape}")
        except RuntimeError as error:
            raise EusrError(
                f"{self.source} failed on an input of {width}x{height} pixels "
                f"({get_first_line(error)}). If memory ran out, set a smaller `tile`."
            ) from error
        return sr[: height * self.scale, : width * self.scale] * np.float32(255 / self.max_value)

    def make_unsupported_error(self, reason: object) -> EusrError:
        """Return the error for a valid model that is not an RGB upscaler."""
        return EusrError(
            f"{self.source} cannot be used: {reason}. Choose a model that takes one RGB image of "
            "any size, and upscales it by an integer factor."
        )


def infer_scale(lr: np.ndarray, sr: np.ndarray) -> int:
    """Return the integer ratio of the sizes of the RGB images `sr` and `lr`."""
    height, width, _ = lr.shape
    scale = len(sr) // height
    if not scale or sr.shape != (height * scale, width * scale, 3):
        raise RuntimeError(f"it maps the shape {lr.shape} to {sr.shape}")
    return scale


def make_gray_image(height: int, width: int) -> np.ndarray:
    """Return a uniform RGB image, with which a model is probed."""
    return np.full((height, width, 3), 0.5, np.float32)
