"""Beyond the paper: patches that are selected for detail, zoomed, flat, sharpened or degraded."""

import numpy as np
import tensorflow as tf

from eusr_tf.data.degradations import Degradation
from eusr_tf.data.pairs import ImagePair
from eusr_tf.data.pipeline import Patch, PatchPosition, PatchSampler, draw_integers, flip_and_rotate
from eusr_tf.images.resize import downsample_bicubic
from eusr_tf.train_config import TrainConfig

_SMOOTH_KEEP_FRACTION = 0.15  # Of the patches under `min_detail`, so that skies are learned too.
_SHARPEN_SIGMA = 2.0  # HR pixels.


def make_patch_sampler(pairs: list[ImagePair], config: TrainConfig) -> PatchSampler:
    """Return the paper's sampler of `pairs`, or the augmented one if `config` needs it."""
    if any((config.min_detail, config.zoom, config.flat_share, config.degrade, config.sharpen)):
        return AugmentedPatchSampler(pairs, config)
    return PatchSampler(pairs, config.patch_size)


class AugmentedPatchSampler(PatchSampler):
    """Samples patches from `pairs` with the augmentations that `config` enables."""

    def __init__(self, pairs: list[ImagePair], config: TrainConfig) -> None:
        super().__init__(pairs, config.patch_size)
        self.config = config
        self.degradation = Degradation(config.damage)

    def __call__(self, seed: tf.Tensor, scale: tf.Tensor) -> Patch:
        config, seeds = self.config, tf.unstack(tf.random.split(seed, 6, alg="philox"))
        flat_draw, degrade_draw = _draw_uniform(seeds[0], 2)
        position, patch = self._sample_by_detail(seeds[1], scale)
        has_lr_file = self._has_lr_file(position, scale)
        if config.zoom:
            patch = tf.cond(
                has_lr_file,
                lambda: self._zoom_pair(position, seeds[2], scale),
                lambda: self._zoom_hr(position, seeds[2], scale),
            )
        if config.flat_share:
            is_flat = flat_draw < config.flat_share
            patch = tf.cond(is_flat, lambda: _make_flat_patch(patch, seeds[3]), lambda: patch)
        patch = flip_and_rotate(patch, draw_integers(seeds[4], 1)[0])
        if config.degrade:
            patch = tf.cond(
                degrade_draw < config.degrade,
                lambda: self.call_numpy(self._degrade_patch, *patch, seeds[5], has_lr_file),
                lambda: patch,
            )
        return (patch[0], _sharpen_image(patch[1], config.sharpen)) if config.sharpen else patch

    def _has_lr_file(self, position: PatchPosition, scale: tf.Tensor) -> tf.Tensor:
        """Return whether the LR image of `position` at `scale` is the user's file."""
        scales = list(self.pairs[0].lr)
        table = [[s in pair.lr_file_scales for s in scales] for pair in self.pairs]
        return tf.reduce_any(tf.gather(table, position.image_index) & tf.equal(scales, scale))

    def _sample_by_detail(self, seed: tf.Tensor, scale: tf.Tensor) -> tuple[PatchPosition, Patch]:
        """Sample until a patch has `min_detail`, or is one of the smooth ones that are kept."""

        def draw_patch(
            seed: tf.Tensor, *_: object
        ) -> tuple[tf.Tensor, tf.Tensor, PatchPosition, Patch]:
            position_seed, keep_seed, next_seed = tf.unstack(tf.random.split(seed, 3, alg="philox"))
            position = self.get_position(draw_integers(position_seed, 3), scale)
            patch = self.crop_patch(position, scale)
            green = tf.cast(patch[1][::4, :, 1], tf.float32)
            is_smooth = (
                tf.reduce_mean(tf.abs(green[:, 1:] - green[:, :-1])) < self.config.min_detail
            )
            is_rejected = is_smooth & (_draw_uniform(keep_seed, 1)[0] >= _SMOOTH_KEEP_FRACTION)
            return next_seed, is_rejected, position, patch

        state = draw_patch(seed)
        if self.config.min_detail:
            state = tf.while_loop(lambda _, is_rejected, *__: is_rejected, draw_patch, state)
        return state[2:]

    def _draw_zoom_window(
        self, seed: tf.Tensor, corner: tf.Tensor, size: tf.Tensor, shape: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the corner and size of a window around the patch of `size` at `corner`.

        It lies in an image of `shape`. Half of the windows are larger, by a factor up to `zoom`.
        """
        exponent, *shift = _draw_uniform(seed, 3)
        factor = tf.maximum(self.config.zoom ** (2 * exponent - 1), 1)
        span = tf.minimum(
            tf.cast(tf.cast(size, tf.float32) * factor, tf.int32), tf.reduce_min(shape)
        )
        corner += tf.cast(8 * tf.stack(shift), tf.int32) - 4 - (span - size) // 2
        return tf.clip_by_value(corner, 0, shape - span), span

    def _zoom_hr(self, position: PatchPosition, seed: tf.Tensor, scale: tf.Tensor) -> Patch:
        """Return a zoomed HR patch near `position`, off the LR grid, and its bicubic LR patch."""
        size, shape = self.patch_size * scale, tf.gather(self.hr_shapes, position.image_index)
        corner, span = self._draw_zoom_window(seed, tf.stack(position[1:]) * scale, size, shape)

        def read_hr(image_index: int, corner: np.ndarray, span: int) -> np.ndarray:
            return self.read_window(self.pairs[image_index].hr, corner[0], corner[1], span)

        def make_pair(hr: np.ndarray, scale: int) -> tuple[np.ndarray, np.ndarray]:
            return downsample_bicubic(hr, int(scale)).clip(0, 255).astype(hr.dtype), hr

        inputs = [position.image_index, corner, span]
        window = tf.numpy_function(read_hr, inputs, self.dtype, stateful=False)
        hr = _downsample_lanczos(tf.ensure_shape(window, [None, None, 3]), size)
        return self.call_numpy(make_pair, hr, scale)

    def _zoom_pair(self, position: PatchPosition, seed: tf.Tensor, scale: tf.Tensor) -> Patch:
        """Return aligned windows of the user's LR and HR files near `position`, zoomed alike."""
        size, shape = self.patch_size, tf.gather(self.hr_shapes, position.image_index) // scale
        corner, span = self._draw_zoom_window(seed, tf.stack(position[1:]), size, shape)
        region = tf.stack([position.image_index, corner[0], corner[1], span, scale])
        lr, hr = self.call_numpy(self.read_patch, region)
        return _downsample_lanczos(lr, size), _downsample_lanczos(hr, size * scale)

    def _degrade_patch(
        self, lr: np.ndarray, hr: np.ndarray, seed: np.ndarray, is_lr_file: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(seed.view(np.uint64))
        try:
            return self.degradation(lr, hr, rng, is_lr_file=is_lr_file), hr
        except Exception as error:
            self.error = error
            raise


def _draw_uniform(seed: tf.Tensor, count: int) -> list[tf.Tensor]:
    return tf.unstack(tf.random.stateless_uniform([count], seed, alg="philox"))


def _cast_pixels(values: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Return `values` as `dtype`, clipped to 0 to 255. Only uint8 is rounded."""
    if dtype == tf.uint8:
        return tf.saturate_cast(values + 0.5, tf.uint8)
    return tf.clip_by_value(values, 0, 255)


def _downsample_lanczos(window: tf.Tensor, size: tf.Tensor | int) -> tf.Tensor:
    """Return the square `window` at a side length of `size`, which is at most its own."""

    def resize_window() -> tf.Tensor:
        resized = tf.image.resize(window, [size, size], "lanczos3", antialias=True)
        return _cast_pixels(resized, window.dtype)

    return tf.cond(tf.shape(window)[0] > size, resize_window, lambda: window)


def _make_flat_patch(patch: Patch, seed: tf.Tensor) -> Patch:
    """Return a patch of one random color, with the shapes and dtype of `patch`."""
    gray_draw, *channels = _draw_uniform(seed, 4)
    values = tf.where(gray_draw < 0.4, channels[0], tf.stack(channels))
    # A wider range than 0 to 255, so that black, white and saturated colors are frequent.
    color = _cast_pixels(values * 336 - 40, patch[0].dtype)
    return tf.zeros_like(patch[0]) + color, tf.zeros_like(patch[1]) + color


def _sharpen_image(hr: tf.Tensor, strength: float) -> tf.Tensor:
    """Apply an unsharp mask to `hr`. Its Gaussian is a matrix whose rows sum to 1 at edges too."""
    indices = tf.range(tf.shape(hr)[0], dtype=tf.float32)
    distances = tf.abs(indices[:, None] - indices) / _SHARPEN_SIGMA
    weights = tf.where(distances < 4, tf.exp(-0.5 * tf.minimum(distances, 4) ** 2), 0.0)
    weights /= tf.reduce_sum(weights, 1, keepdims=True)
    image = tf.cast(hr, tf.float32)
    blurred = tf.matmul(weights, tf.tensordot(weights, image, 1))
    return _cast_pixels(image + strength * (image - blurred), hr.dtype)
