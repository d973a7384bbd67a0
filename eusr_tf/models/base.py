"""Base classes that give a subclassed Keras model eager weight creation and a config."""

import inspect
from typing import Any

import keras

from eusr_tf.config import get_default_scale
from eusr_tf.keras_internals import list_sublayers

Shape = tuple[int | None, ...]

ANY_IMAGE: Shape = (None, None, None, 3)

register = keras.saving.register_keras_serializable("eusr_tf")


class Block(keras.Layer):
    """A layer that is composed of layers. By default its output has the shape of its input."""

    def build(self, input_shape: Shape) -> None:
        """Do nothing: the sublayers build when called, so Keras need not trace this layer."""

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


class ImageModel(keras.Model):
    """A model whose constructor stores each argument as an attribute, and then calls `build`."""

    def __init__(self, **kwargs: Any) -> None:
        # Pixels stay float32 under a mixed policy. Each layer casts its own input.
        super().__init__(autocast=False, **kwargs)

    def build(self, input_shape: Any) -> None:
        for layer in list_sublayers(self):
            if layer.autocast:
                layer.dtype_policy = self.dtype_policy
        self.trace_layers(input_shape)

    def trace_layers(self, input_shape: Any) -> None:
        """Call every layer on a symbolic input of `input_shape`, which creates its weights."""
        self.compute_output_spec(keras.KerasTensor(input_shape))

    def build_from_config(self, config: dict[str, Any]) -> None:
        """Do nothing: the constructor has built the model."""

    def get_config(self) -> dict[str, Any]:
        names = inspect.signature(type(self)).parameters.keys() - {"kwargs"}
        return super().get_config() | {name: getattr(self, name) for name in sorted(names)}


class Generator(ImageModel):
    """`generator(lr)` takes and returns NHWC RGB of 0 to 255, unclipped.

    A generator with a branch for each of several `scales` is called as `generator(lr, scale=2)`.
    For tiling, each also defines `get_receptive_radius(scale)`, in LR pixels.
    """

    filters: int
    tile_alignment = 1  # Tiles must start at multiples of this, in LR pixels.

    def __init__(self, scales: tuple[int, ...], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scales = tuple(scales)

    def trace_layers(self, input_shape: Any) -> None:
        for scale in self.scales:
            self.compute_output_spec(keras.KerasTensor(input_shape), scale=scale)

    def resolve_scale(self, scale: int | None) -> int:
        """Return `scale` if the generator has it, or the default scale for None."""
        if scale is None:
            return get_default_scale(self.scales)
        if scale not in self.scales:
            raise ValueError(f"scale={scale}: this generator has only {self.scales}.")
        return scale

    def get_max_values_per_pixel(self, scale: int) -> int:
        """Return the size of the largest feature map at `scale`, in values per LR pixel."""
        return self.filters * scale**2


def get_scale_argument(generator: keras.Model, scale: int) -> dict[str, int]:
    """Return the keyword arguments that select `scale` in a call: none for a plugin."""
    return {"scale": scale} if isinstance(generator, Generator) else {}


def count_doublings(scale: int) -> int:
    """Return the number of x2 stages that upscale by `scale`."""
    if scale.bit_count() != 1:
        raise ValueError(f"scale={scale} must be a power of 2 for this generator.")
    return scale.bit_length() - 1
