"""The input pipeline of Sect. 3.2, in tf.data: sample, crop, rotate, flip and batch.

Patch number `i` depends only on the seed and on `i`, so resuming needs no saved state.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from eusr_tf.data.pairs import ImagePair, to_float
from eusr_tf.parallel import CORES

Patch = tuple[tf.Tensor, tf.Tensor]  # Aligned LR and HR pixels of 0 to 255.


class PatchPosition(NamedTuple):
    """The index of a patch's image, and its top left corner in LR pixels."""

    image_index: tf.Tensor
    top: tf.Tensor
    left: tf.Tensor


class PatchSampler:
    """Samples the paper's patches from `pairs`. `patch_size` is in LR pixels.

    Attributes:
        dtype: That of the patches: uint8, or float32 if any image has 16 bits.
        error: The exception of a failed plugin, which tf.data reports as a `tf.errors.OpError`.
    """

    def __init__(self, pairs: list[ImagePair], patch_size: int) -> None:
        self.pairs, self.patch_size = pairs, patch_size
        self.hr_shapes = np.array([pair.hr.shape[:2] for pair in pairs], np.int32)
        images = (image for pair in pairs for image in (pair.hr, *pair.lr.values()))
        self.dtype = tf.uint8 if all(image.dtype == np.uint8 for image in images) else tf.float32
        self.error: Exception | None = None

    def __call__(self, seed: tf.Tensor, scale: tf.Tensor) -> Patch:
        """Return the patch at `scale` that the stateless random `seed` selects."""
        *draws, orientation = draw_integers(seed, 4)
        return flip_and_rotate(self.crop_patch(self.get_position(draws, scale), scale), orientation)

    def get_position(self, draws: list[tf.Tensor], scale: tf.Tensor) -> PatchPosition:
        """Map three random integers `draws` to a uniformly chosen image and position in it."""
        image_index = draws[0] % len(self.pairs)
        position_counts = tf.gather(self.hr_shapes // scale - self.patch_size + 1, image_index)
        row_count, column_count = tf.unstack(position_counts)
        return PatchPosition(image_index, draws[1] % row_count, draws[2] % column_count)

    def crop_patch(self, position: PatchPosition, scale: tf.Tensor) -> Patch:
        """Return the patch at `position` and `scale`."""
        lr, hr = self.call_numpy(self.read_patch, tf.stack([*position, self.patch_size, scale]))
        # With static shapes, tf.image need not check them for each patch.
        static_scale = tf.get_static_value(scale)
        hr_size = None if static_scale is None else static_scale * self.patch_size
        lr.set_shape([self.patch_size, self.patch_size, 3])
        hr.set_shape([hr_size, hr_size, 3])
        return lr, hr

    def read_patch(self, region: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the LR and HR pixels of `region`: image index, top, left, LR size and scale."""
        image_index, top, left, size, scale = region.tolist()
        pair = self.pairs[image_index]
        lr = self.read_window(pair.lr[scale], top, left, size)
        return lr, self.read_window(pair.hr, top * scale, left * scale, size * scale)

    def read_window(self, image: np.ndarray, top: int, left: int, size: int) -> np.ndarray:
        """Return the square of `size` at (`top`, `left`) in `image`, as `self.dtype`."""
        window = image[top : top + size, left : left + size]
        return window if self.dtype == tf.uint8 else to_float(window)

    def call_numpy(
        self, function: Callable[..., tuple[np.ndarray, np.ndarray]], *inputs: tf.Tensor
    ) -> Patch:
        """Return `function(*inputs)`, which runs in Python to read files or to degrade."""
        lr, hr = tf.numpy_function(function, inputs, [self.dtype] * 2, stateful=False)
        for image in (lr, hr):
            image.set_shape([None, None, 3])
        return lr, hr


def draw_integers(seed: tf.Tensor, count: int) -> list[tf.Tensor]:
    """Return `count` random integers from the stateless `seed`."""
    return tf.unstack(tf.random.stateless_uniform([count], seed, 0, 2**30, tf.int32, alg="philox"))


def flip_and_rotate(patch: Patch, draw: tf.Tensor) -> Patch:
    """Apply to both images of `patch` the one of eight orientations that `draw` selects."""
    flip_x, flip_y, transpose = tf.image.flip_left_right, tf.image.flip_up_down, tf.image.transpose
    # tf.image.rot90 would trace all four angles in each branch, which takes about a second.
    orientations: list[Callable[[tf.Tensor], tf.Tensor]] = [
        lambda image: image,
        lambda image: transpose(flip_x(image)),  # A rotation by 90 degrees counterclockwise,
        lambda image: flip_y(flip_x(image)),  # by 180 degrees,
        lambda image: flip_x(transpose(image)),  # and by 270 degrees.
        flip_x,
        flip_y,
        transpose,  # A flip about each diagonal.
        lambda image: flip_x(transpose(flip_x(image))),
    ]
    branches = [lambda orient=orient: tuple(map(orient, patch)) for orient in orientations]
    return tf.switch_case(draw % len(branches), branches)


def build_dataset(
    sampler: PatchSampler,
    scales: tuple[int, ...],
    batch_size: int,
    seed: int = 0,
    start: int = 0,
    input_context: tf.distribute.InputContext | None = None,
) -> tf.data.Dataset:
    """Return endless `(lr, hr)` batches from step `start` on, with the `scales` round-robin.

    With an `input_context`, it gives this worker's part of each step, as a batch for each device.
    """
    input_context = input_context or tf.distribute.InputContext()

    @tf.autograph.experimental.do_not_convert
    def sample_patch(index: tf.Tensor) -> Patch:
        scale_index = index // batch_size % len(scales)
        scale = tf.gather(scales, scale_index) if len(scales) > 1 else tf.constant(scales[0])
        return sampler(tf.stack([tf.constant(seed, tf.int64), index]), scale)

    # A private thread for each core. In the shared pool, patches would queue behind the step.
    options = tf.data.Options()
    options.threading.private_threadpool_size = 0
    options.threading.max_intra_op_parallelism = 1
    return (
        tf.data.Dataset.range(start * batch_size, 2**62)
        .shard(input_context.num_input_pipelines, input_context.input_pipeline_id)
        .map(sample_patch, num_parallel_calls=4 * CORES, deterministic=True)
        .batch(input_context.get_per_replica_batch_size(batch_size), drop_remainder=True)
        .prefetch(8)
        .with_options(options)
    )
