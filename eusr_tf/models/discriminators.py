"""The discriminators. Each returns logits, which are high for a real image."""

from typing import Any

import keras
import tensorflow as tf

from eusr_tf.models.base import ANY_IMAGE, ImageModel, register
from eusr_tf.models.fusion import compile_with_xla
from eusr_tf.models.layers import make_conv


@register
class Discriminator(ImageModel):
    """Sect. 2.1: two convolutions per width, the second of stride 2, then two dense layers.

    It takes NHWC RGB of 0 to 255, of `side` x `side` pixels.
    """

    def __init__(
        self, side: int = 192, widths: tuple[int, ...] = (32, 64, 128, 256, 512), **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.side, self.widths = side, tuple(widths)
        indices = range(2 * len(widths))
        self.convs = [make_conv(widths[i // 2], 3, f"conv{i}", strides=1 + i % 2) for i in indices]
        self.norms = [
            keras.layers.BatchNormalization(momentum=0.8, name=f"norm{i}") for i in indices[1:]
        ]
        self.flatten = keras.layers.Flatten("channels_last", name="flatten")
        self.hidden = keras.layers.Dense(1024, name="hidden")
        self.logit = keras.layers.Dense(1, name="logit")
        self.build((None, side, side, 3))

    def call(self, image: tf.Tensor, training: bool = False) -> tf.Tensor:
        x = tf.nn.leaky_relu(self.convs[0](tf.cast(image, tf.float32) / 127.5 - 1), 0.2)
        for layer, norm in zip(self.convs[1:], self.norms, strict=True):
            x = tf.nn.leaky_relu(norm(layer(x), training=training), 0.2)
        x = tf.nn.leaky_relu(self.hidden(self.flatten(x)), 0.2)
        return tf.cast(self.logit(x), tf.float32)


@register
class PatchDiscriminator(ImageModel):
    """Beyond the paper: a light discriminator of local texture, with one logit per 8x8 pixels."""

    def __init__(self, widths: tuple[int, ...] = (24, 24, 48, 48, 96), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.widths = tuple(widths)
        self.convs = [
            make_conv(width, 4 - i % 2, f"conv{i}", strides=2 - i % 2)
            for i, width in enumerate(widths)
        ]
        self.logit = make_conv(1, 3, "logit")
        self.build(ANY_IMAGE)

    def call(self, image: tf.Tensor) -> tf.Tensor:
        x = _extract_texture(tf.cast(image, tf.float32))
        for layer in self.convs:
            x = tf.nn.leaky_relu(layer(x), 0.2)
        return tf.cast(self.logit(x), tf.float32)


@compile_with_xla
def _extract_texture(image: tf.Tensor) -> tf.Tensor:
    """Return `image` minus its 5x5 mean, compressed by asinh so that edges do not dominate."""
    # Sums of slices of whole rows vectorize; pooling over three channels does not.
    batch, height, width, _ = keras.ops.shape(image)
    rows = tf.reshape(image, [batch, height, width * 3])
    column_sums = tf.add_n([rows[:, i : height - 4 + i] for i in range(5)])
    mean = tf.add_n([column_sums[..., 3 * i : 3 * (width - 4 + i)] for i in range(5)]) / 25
    return tf.reshape(tf.asinh((rows[:, 2:-2, 6:-6] - mean) / 3), [batch, height - 4, width - 4, 3])


@register
class FeatureDiscriminator(ImageModel):
    """Beyond the paper: a small head on each feature map of a pretrained network.

    After Sauer et al., "Projected GANs converge faster". It takes a list of feature maps, the
    largest first, whose channel counts are `channels`, and returns a list of logits.
    """

    def __init__(self, channels: tuple[int, ...], width: int = 48, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.channels, self.width = tuple(channels), width
        self.heads = []
        for i in range(len(channels)):
            size, strides = (4, 2) if i < len(channels) - 2 else (3, 1)
            self.heads.append(
                [
                    make_conv(width, 1, f"head{i}_mix"),
                    make_conv(width, size, f"head{i}_conv", strides=strides),
                    make_conv(1, 3, f"head{i}_logit"),
                ]
            )
        self.build([(None, None, None, depth) for depth in channels])

    def trace_layers(self, input_shape: Any) -> None:
        self.compute_output_spec([keras.KerasTensor(shape) for shape in input_shape])

    def call(self, feature_maps: list[tf.Tensor]) -> list[tf.Tensor]:
        logits = []
        for x, (*hidden, logit) in zip(feature_maps, self.heads, strict=True):
            for layer in hidden:
                x = tf.nn.leaky_relu(layer(x), 0.2)
            logits.append(tf.cast(logit(x), tf.float32))
        return logits
