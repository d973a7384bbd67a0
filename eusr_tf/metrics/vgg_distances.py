"""LPIPS and DISTS in TensorFlow.

Both need only spatial sums of VGG-16's feature maps. So each stage runs on overlapping tiles,
and only its pooled output is stored in full: the result is exact, in a fraction of the memory.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from eusr_tf.models.backbones import Weights, make_vgg16_convs, standardize
from eusr_tf.startup import disable_tf32
from eusr_tf.winograd import accelerate

_CHANNELS = (64, 128, 256, 512, 512)
_TILE_VALUES = 2**22  # In one image's map.
_SHARED_PIXELS = 2**20  # Above this, two metrics' maps at once would take too much memory.
_OVERLAP = 4  # A stage's three convolutions and its pooling each read one pixel further.
_PAIR = tf.TensorSpec([2, None, None, None])  # The maps of the HR and the SR image.


@tf.function(input_signature=[_PAIR], autograph=False)
def _sum_squared_differences(maps: tf.Tensor) -> tf.Tensor:
    """Return each channel's squared error in `maps`, after L2 normalization at each position."""
    hr, sr = tf.unstack(maps * (1 / (tf.norm(maps, axis=-1, keepdims=True) + 1e-10)))
    return tf.reduce_sum(tf.math.squared_difference(hr, sr), (0, 1))


@tf.function(input_signature=[_PAIR], autograph=False)
def _sum_moments(maps: tf.Tensor) -> tf.Tensor:
    """Return each channel's float64 sums of x, y, x * x + y * y and x * y, for `maps` x and y."""
    # Sums in float32 would lose the small variance of a flat map, unless it is centered first.
    centers = tf.reduce_mean(maps, (1, 2))
    hr, sr = (maps[i] - centers[i] for i in (0, 1))
    dx, dy, xx, yy, xy = (
        tf.cast(tf.reduce_mean(term, (0, 1)), tf.float64)
        for term in (hr, sr, hr * hr, sr * sr, hr * sr)
    )
    x, y = tf.unstack(tf.cast(centers, tf.float64) + tf.stack([dx, dy]))
    variances, covariance = xx - dx * dx + yy - dy * dy, xy - dx * dy
    count = tf.cast(tf.shape(maps)[1] * tf.shape(maps)[2], tf.float64)
    return count * tf.stack([x, y, variances + x * x + y * y, covariance + x * y])


@tf.function(input_signature=[_PAIR], autograph=False)
def _pool_l2(maps: tf.Tensor) -> tf.Tensor:
    window = np.outer([1, 2, 1], [1, 2, 1]).astype(np.float32)[..., None, None] / 16
    kernel = tf.tile(window, [1, 1, tf.shape(maps)[-1], 1])
    padding = [[0, 0], [1, 1], [1, 1], [0, 0]]
    return tf.sqrt(tf.nn.depthwise_conv2d(maps * maps, kernel, [1, 2, 2, 1], padding) + 1e-12)


class _Lpips:
    """LPIPS with one of `weights` for each channel of the concatenated stages."""

    def __init__(self, weights: np.ndarray) -> None:
        self.weights = weights

    def compute_sums(self, maps: tf.Tensor) -> np.ndarray:
        return np.asarray(_sum_squared_differences(maps), np.float64)

    def pool_maps(self, maps: tf.Tensor) -> tf.Tensor:
        return tf.nn.max_pool2d(maps, 2, 2, "VALID")

    def get_pooled_length(self, length: int) -> int:
        return length // 2

    def compute_score(self, images: np.ndarray, averages: np.ndarray) -> float:
        return float(self.weights @ averages)


class _Dists:
    def __init__(self, weights: np.ndarray) -> None:
        self.alpha, self.beta = weights / weights.sum(dtype=np.float64)

    def compute_sums(self, maps: tf.Tensor) -> np.ndarray:
        return np.asarray(_sum_moments(maps))

    def pool_maps(self, maps: tf.Tensor) -> tf.Tensor:
        return _pool_l2(maps)

    def get_pooled_length(self, length: int) -> int:
        return (length + 1) // 2

    def compute_score(self, images: np.ndarray, averages: np.ndarray) -> float:
        # The image's three channels come first.
        tiles = _iter_tiles(images.shape, channels=3)
        pixel_sums = sum(
            self.compute_sums(images[:, *tile.write] / np.float32(255)) for tile in tiles
        )
        x, y, squares, product = np.hstack([pixel_sums / math.prod(images.shape[1:3]), averages])
        cross, power = x * y, x * x + y * y
        texture = (2 * cross + 1e-6) / (power + 1e-6)
        structure = (2 * (product - cross) + 1e-6) / (squares - power + 1e-6)
        return max(float(1 - self.alpha @ texture - self.beta @ structure), 0.0)


_Metric = _Lpips | _Dists
_Window = tuple[slice, ...]


class _Tile(NamedTuple):
    write: _Window  # Its region of the full feature map.
    read: _Window  # That region with its overlap.
    inner: _Window  # That region, relative to `read`.


def _iter_tiles(shape: Sequence[int], channels: int) -> Iterator[_Tile]:
    """Yield the tiles of a map of `shape`. Their boundaries are even, to align with the pooling."""

    def iter_spans(length: int) -> Iterator[tuple[slice, slice, slice]]:
        count = math.ceil(length / math.sqrt(_TILE_VALUES / channels))
        edges = [length * i // count // 2 * 2 for i in range(count)]
        for start, end in itertools.pairwise([*edges, length]):
            first = max(start - _OVERLAP, 0)
            yield slice(start, end), slice(first, end + _OVERLAP), slice(start - first, end - first)

    for rows, columns in itertools.product(iter_spans(shape[1]), iter_spans(shape[2])):
        yield _Tile(*zip(rows, columns, strict=True))


def _downscale_window(window: _Window) -> _Window:
    return tuple(slice(span.start // 2, (span.stop + 1) // 2) for span in window)


class _Stage:
    """The convolutions between two poolings."""

    def __init__(self, vgg: Weights, number: int) -> None:
        self.channels, self.is_last = _CHANNELS[number - 1], number == len(_CHANNELS)
        inputs = keras.Input((None, None, (3, *_CHANNELS)[number - 1]), dtype="float32")
        stack = keras.Sequential([inputs, *make_vgg16_convs(vgg, number, "float32")])
        convs = accelerate(stack, inference=True)
        self._convolve = tf.function(
            lambda x: convs(standardize(x) if number == 1 else x), autograph=False
        ).get_concrete_function(tf.TensorSpec([2, *inputs.shape[1:]]))

    def __call__(
        self, pair: np.ndarray, metrics: Sequence[_Metric]
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return for each of `metrics` its averages over `pair`, and its next stage's input."""
        sizes = pair.shape[1:3]
        pooled = [
            np.empty((2, *map(metric.get_pooled_length, sizes), self.channels), np.float32)
            for metric in metrics
        ]
        sums: list[list[np.ndarray]] = [[] for _ in metrics]
        for tile in _iter_tiles(pair.shape, self.channels):
            maps = self._convolve(tf.constant(pair[:, *tile.read], tf.float32))
            inner = maps[:, *tile.inner]
            for metric, parts, output in zip(metrics, sums, pooled, strict=True):
                parts.append(metric.compute_sums(inner))
                if not self.is_last:
                    pooled_tile = np.asarray(metric.pool_maps(maps))
                    output[:, *_downscale_window(tile.write)] = pooled_tile[
                        :, *_downscale_window(tile.inner)
                    ]
        return [np.sum(parts, axis=0) / math.prod(sizes) for parts in sums], pooled


class VggDistances:
    """Maps two RGB images of 0 to 255 to the scores that `channel_weights` has keys for."""

    def __init__(self, vgg: Weights) -> None:
        self.stages = [_Stage(vgg, number + 1) for number in range(len(_CHANNELS))]

    def __call__(
        self, hr: np.ndarray, sr: np.ndarray, channel_weights: Mapping[str, np.ndarray]
    ) -> dict[str, float]:
        classes: dict[str, type[_Metric]] = {"lpips_vgg": _Lpips, "dists": _Dists}
        metrics = {name: classes[name](weights) for name, weights in channel_weights.items()}
        images = np.stack([hr, sr])
        if hr[..., 0].size <= _SHARED_PIXELS:
            return self._compute_scores(images, metrics)
        return {name: self._compute_scores(images, {name: metrics[name]})[name] for name in metrics}

    def _compute_scores(
        self, images: np.ndarray, metrics: Mapping[str, _Metric]
    ) -> dict[str, float]:
        scores = {}
        with disable_tf32():
            # The metrics share the first stage, and diverge at the first pooling.
            first, inputs = self.stages[0](images, list(metrics.values()))
            for name, metric in metrics.items():
                averages, pair = [first.pop(0)], inputs.pop(0)
                for stage in self.stages[1:]:
                    (average,), (pair,) = stage(pair, [metric])
                    averages.append(average)
                scores[name] = metric.compute_score(images, np.hstack(averages))
        return scores
