"""LPIPS and DISTS: their weights and their inputs. vgg_distances.py computes them."""

import functools
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from scipy.io import loadmat

from eusr_tf.metrics.protocol import Unscorable, as_rgb_pair
from eusr_tf.startup import import_tensorflow
from eusr_tf.storage import pretrained

if TYPE_CHECKING:
    from eusr_tf.metrics.vgg_distances import VggDistances

LEARNED = ("lpips_vgg", "dists")
_MIN_SIDE_LENGTH = 16  # VGG-16 halves the image four times.

# Each stage's byte offset and channel count in vgg.pth. The file is a pickle followed by raw
# arrays, and its hash is pinned, so it needs no unpickling.
_LPIPS_ARRAYS = ((6001, 64), (5481, 128), (6265, 256), (3425, 512), (1369, 512))

# One pair at a time keeps every core busy, and more would multiply the memory.
_lock = threading.Lock()


def load_channel_weights(name: str) -> np.ndarray:
    """Return the authors' channel weights for the metric `name`, downloaded on first use."""
    if name == "dists":
        arrays = loadmat(pretrained.fetch_metric_weights("dists/alpha_beta.mat"))
        return np.vstack([arrays["alpha"], arrays["beta"]])
    content = pretrained.fetch_metric_weights("lpips/vgg.pth").read_bytes()
    return np.hstack([np.frombuffer(content, "<f4", size, start) for start, size in _LPIPS_ARRAYS])


class _Vgg:
    def __init__(self, file: str | Path | None) -> None:
        self._weights = pretrained.load_backbone_weights("vgg16", file)

    @functools.cached_property
    def distances(self) -> VggDistances:
        import_tensorflow()
        from eusr_tf.metrics.vgg_distances import VggDistances

        return VggDistances(self._weights)


# A loaded network takes seconds and 500 MB, so all callers share one.
_get_shared_vgg = functools.lru_cache(maxsize=1)(_Vgg)


class LearnedMetrics:
    """Computes the metrics `names`. It reads the weights at once, and imports TensorFlow lazily."""

    def __init__(self, names: Iterable[str], vgg_weights: str | Path | None = None) -> None:
        with _lock:
            self._channel_weights = {name: load_channel_weights(name) for name in names}
            self._vgg = _get_shared_vgg(Path(vgg_weights) if vgg_weights else None)

    def __call__(self, hr: np.ndarray, sr: np.ndarray) -> dict[str, float]:
        hr, sr = as_rgb_pair(hr, sr)
        if min(hr.shape[:2]) < _MIN_SIDE_LENGTH:
            raise Unscorable(
                f"too small for LPIPS and DISTS, which need sides of {_MIN_SIDE_LENGTH} pixels"
            )
        if hr.dtype == np.uint16:
            hr, sr = hr / np.float32(257), sr / np.float32(257)
        with _lock:
            return self._vgg.distances(hr, sr, self._channel_weights)


def lpips_vgg(hr: np.ndarray, sr: np.ndarray, *, vgg_weights: str | Path | None = None) -> float:
    """Return LPIPS 0.1 (Zhang et al., 2018) of `hr` and `sr`, with VGG-16. Lower is better.

    VGG-16 is a download of 553 MB, unless `vgg_weights` names its safetensors file.
    """
    return LearnedMetrics(["lpips_vgg"], vgg_weights)(hr, sr)["lpips_vgg"]


def dists(hr: np.ndarray, sr: np.ndarray, *, vgg_weights: str | Path | None = None) -> float:
    """Return DISTS (Ding et al., 2020) of `hr` and `sr`, without resizing. Lower is better.

    VGG-16 is a download of 553 MB, unless `vgg_weights` names its safetensors file.
    """
    return LearnedMetrics(["dists"], vgg_weights)(hr, sr)["dists"]
