"""VGG-16 and ResNet-18 as frozen feature extractors, for feature losses and learned metrics.

Both take their weights as a mapping of arrays with torchvision's names and layout, which is what
`storage.pretrained.load_backbone_weights` returns. Both are called on NHWC RGB of 0 to 255.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from eusr_tf.models.layers import make_sequence

Weights = Mapping[str, np.ndarray]

_MEAN = 255 * np.array([0.485, 0.456, 0.406], np.float32)
_DEVIATION = 255 * np.array([0.229, 0.224, 0.225], np.float32)
_BATCH_NORM_EPSILON = 1e-5
_NHWC = {"data_format": "channels_last"}

# For each stage of VGG-16, the indices of its convolutions in torchvision's `features`.
VGG16_STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))


def standardize(images: Any) -> Any:
    """Return `images` of 0 to 255 as float32, standardized by ImageNet's mean and deviation."""
    return (ops.cast(images, "float32") - _MEAN) / _DEVIATION


def _make_frozen_conv(kernel: np.ndarray, bias: np.ndarray, **options: Any) -> layers.Conv2D:
    """Return a non-trainable convolution with PyTorch's [out, in, height, width] kernel."""
    filters, channels, size, _ = kernel.shape
    options |= _NHWC
    conv = layers.Conv2D(filters, size, kernel_initializer="zeros", trainable=False, **options)
    conv.build((None, None, None, channels))
    conv.set_weights([kernel.transpose(2, 3, 1, 0), bias])
    return conv


def make_vgg16_convs(weights: Weights, stage: int, dtype: Any = None) -> list[layers.Conv2D]:
    """Return the convolutions of `stage`, from 1 to 5, each with its ReLU."""
    return [
        _make_frozen_conv(
            weights[f"features.{index}.weight"],
            weights[f"features.{index}.bias"],
            padding="same",
            activation="relu",
            dtype=dtype,
            name=f"conv{stage}_{number}",
        )
        for number, index in enumerate(VGG16_STAGES[stage - 1], 1)
    ]


class VGG16(keras.Model):
    """Returns the list of feature maps that `taps` names, from "1_1" to "5_3".

    Each is taken after its ReLU, or with `before_relu` before it, as in ESRGAN.
    """

    def __init__(
        self,
        weights: Weights,
        taps: Sequence[str] = ("2_2", "3_3", "4_3"),
        before_relu: bool = False,
        **options: Any,
    ) -> None:
        # Without autocast, pixels are standardized before a 16-bit policy rounds them.
        super().__init__(trainable=False, autocast=False, **options)
        names = [
            f"{stage}_{number + 1}"
            for stage, convs in enumerate(VGG16_STAGES, 1)
            for number in range(len(convs))
        ]
        if not taps or not set(taps) <= set(names):
            raise ValueError(f"taps must be some of {', '.join(names)}, not {taps!r}")
        self.taps = tuple(taps)
        # Convolutions with no tap or pooling between them are one layer, which runs as one chain.
        self.steps: list[keras.Layer] = []
        chain: list[layers.Conv2D] = []
        for name in names[: names.index(max(taps)) + 1]:
            stage, number = map(int, name.split("_"))
            if number == 1:
                convs = make_vgg16_convs(weights, stage, self.dtype_policy)
                if stage > 1:
                    self.steps.append(layers.MaxPooling2D(2, dtype=self.dtype_policy, **_NHWC))
            chain.append(convs[number - 1])
            if name in taps or number == len(convs):
                self.steps.append(make_sequence(chain, f"to{name}"))
                self.steps[-1].dtype_policy = self.dtype_policy
                if before_relu:
                    chain[-1].activation = keras.activations.linear
                    self.steps.append(layers.ReLU(dtype=self.dtype_policy))
                chain = []
        self.built = True

    def call(self, images: Any) -> list[Any]:
        x, outputs = standardize(images), {}
        for step in self.steps:
            x = outputs[step.name] = step(x)
        return [outputs[f"to{tap}"] for tap in self.taps]


def _make_folded_conv(weights: Weights, conv: str, norm: str, **options: Any) -> layers.Conv2D:
    """Return one convolution that equals `conv` followed by the batch normalization `norm`."""
    gain = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + _BATCH_NORM_EPSILON)
    kernel = weights[f"{conv}.weight"] * gain[:, None, None, None]
    bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * gain
    return _make_frozen_conv(kernel, bias, **options)


def _pad_zeros(x: Any, width: int) -> Any:
    """Pad all sides of `x` by `width`, as PyTorch does. At stride 2, "same" is asymmetric."""
    return ops.pad(x, [(0, 0), (width, width), (width, width), (0, 0)])


class _BasicBlock(layers.Layer):
    def __init__(self, weights: Weights, prefix: str, **options: Any) -> None:
        super().__init__(**options)

        def make_conv(name: str, norm: str, **extra: Any) -> layers.Conv2D:
            return _make_folded_conv(
                weights, f"{prefix}.{name}", f"{prefix}.{norm}", dtype=self.dtype_policy, **extra
            )

        if f"{prefix}.downsample.0.weight" in weights:
            self.first = make_conv("conv1", "bn1", strides=2, activation="relu")
            self.shortcut = make_conv("downsample.0", "downsample.1", strides=2)
        else:
            self.first = make_conv("conv1", "bn1", padding="same", activation="relu")
            self.shortcut = None
        self.second = make_conv("conv2", "bn2", padding="same")
        self.built = True

    def call(self, x: Any) -> Any:
        if self.shortcut is None:
            return ops.relu(x + self.second(self.first(x)))
        return ops.relu(self.shortcut(x) + self.second(self.first(_pad_zeros(x, 1))))


class ResNet18(keras.Model):
    """Returns the list of feature maps after the first ReLU and after stages 1, 2 and 3."""

    def __init__(self, weights: Weights, **options: Any) -> None:
        super().__init__(trainable=False, autocast=False, **options)
        dtype = self.dtype_policy
        self.stem = _make_folded_conv(
            weights, "conv1", "bn1", strides=2, activation="relu", dtype=dtype
        )
        self.pool = layers.MaxPooling2D(3, 2, dtype=dtype, **_NHWC)
        self.stages = [
            [_BasicBlock(weights, f"layer{stage}.{block}", dtype=dtype) for block in (0, 1)]
            for stage in (1, 2, 3)
        ]
        self.built = True

    def call(self, images: Any) -> list[Any]:
        outputs = [self.stem(_pad_zeros(standardize(images), 3))]
        x = self.pool(
            _pad_zeros(outputs[0], 1)
        )  # After a ReLU, no maximum is below the padding's zero.
        for first, second in self.stages:
            x = second(first(x))
            outputs.append(x)
        return outputs
