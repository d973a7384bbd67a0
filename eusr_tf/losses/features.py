"""Distances between a pretrained network's features."""

from collections.abc import Callable, Mapping

import keras
import tensorflow as tf

from eusr_tf.losses.baselines import squared_loss
from eusr_tf.losses.paper import Loss, content_loss
from eusr_tf.models.backbones import VGG16, Weights
from eusr_tf.models.fusion import compile_with_xla

Features = Callable[[tf.Tensor], list[tf.Tensor]]  # From NHWC RGB of 0 to 255 to feature maps.


def feature_loss(features: Features) -> Loss:
    """Return a loss: the mean squared error of each map of `features`, averaged over the maps."""

    def compute_loss(hr: tf.Tensor, sr: tf.Tensor) -> tf.Tensor:
        maps = zip(features(hr), features(sr), strict=True)
        return tf.reduce_mean([_squared_error(real, generated) for real, generated in maps])

    return compute_loss


_squared_error = compile_with_xla(squared_loss)


def perceptual_loss(features: Features, layer_weights: Mapping[str, float], distance: str) -> Loss:
    """Return ESRGAN's loss: the "l1" or "l2" `distance` of each map of `features`, summed.

    `layer_weights` has the maps' weights, in their order.
    """
    compute_distance = compile_with_xla(content_loss if distance == "l1" else squared_loss)

    def compute_loss(hr: tf.Tensor, sr: tf.Tensor) -> tf.Tensor:
        maps = zip(layer_weights.values(), features(hr), features(sr), strict=True)
        return sum(weight * compute_distance(real, generated) for weight, real, generated in maps)

    return compute_loss


@compile_with_xla
def _normalize_rms(x: tf.Tensor) -> tf.Tensor:
    values = tf.cast(x, tf.float32)
    power = tf.reduce_mean(tf.square(values), -1, keepdims=True)
    return tf.cast(values * tf.math.rsqrt(power + 1e-4), x.dtype)


class SharedFeatures:
    """A backbone's features, with each position's vector scaled to a root mean square of 1.

    The feature loss and the feature discriminator both use the features of a step's two images,
    which are computed once. Both images are cropped at one offset of 0 to 3 pixels, drawn from
    `seed` and `step`. Strides aligned with the upscaler's grid would cause checkerboard artifacts.
    """

    def __init__(self, backbone: Features, seed: int, step: Callable[[], tf.Tensor]) -> None:
        self.backbone, self.seed, self.step = backbone, seed, step
        self._cache: list[tuple[tf.Tensor, list[tf.Tensor]]] = []

    def __call__(self, image: tf.Tensor) -> list[tf.Tensor]:
        for cached_image, maps in self._cache:
            if cached_image is image:
                return maps
        seed = tf.stack([tf.constant(self.seed, tf.int64), tf.cast(self.step(), tf.int64)])
        offset = tf.random.stateless_uniform([2], seed, 0, 4, tf.int32)
        # XLA would compile the step anew for each offset of a slice.
        window = tf.roll(image, -offset, [1, 2])[:, :-4, :-4]
        maps = [_normalize_rms(x) for x in self.backbone(window)]
        self._cache = [*self._cache[-1:], (image, maps)]
        return maps


def make_vgg19_features(name: str, vgg19: keras.Model) -> Features:
    """Return the features of the loss `name`, "vgg22" or "vgg54", from Keras's `vgg19`."""
    layer = {"vgg22": "block2_conv2", "vgg54": "block5_conv4"}[name]
    extractor = keras.Model(vgg19.input, vgg19.get_layer(layer).output, trainable=False)
    # Ledig et al.'s divisor brings the loss near the squared error of pixels of -1 to 1.
    return lambda image: [extractor(keras.applications.vgg19.preprocess_input(image)) / 12.75]


def make_vgg16_features(name: str, weights: Weights) -> Features:
    """Return VGG-16's features for the loss `name`: the last ReLU of stage 2, or of stage 5.

    Each divisor makes the loss of a bicubic upscaling equal, on the bundled models' training
    images, to the squared error of its pixels of -1 to 1.
    """
    tap, divisor = {"vgg22": ("2_2", 16.0), "vgg54": ("5_3", 5.4)}[name]
    extractor = VGG16(weights, [tap])
    return lambda image: [extractor(image)[0] / divisor]
