"""Builds Keras generators from their config, and gets and sets their weights by name."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from eusr_tf import models
from eusr_tf.config import GENERATORS, ModelConfig
from eusr_tf.errors import EusrError
from eusr_tf.model_io.model_file import ModelFile
from eusr_tf.models.base import ImageModel
from eusr_tf.plugins import instantiate_plugin, is_plugin_name
from eusr_tf.specs import Spec
from eusr_tf.storage.archive import Arrays

_PROBE_SIZE = 24  # In LR pixels. A network with pooling can halve it three times.


def build_generator(config: ModelConfig) -> keras.Model:
    """Return the generator of `config`, with newly initialized weights."""
    if not is_plugin_name(config.name):
        spec = GENERATORS[config.name]
        fields = {key: getattr(config, key) for key in spec.fields}
        return getattr(models, spec.class_name)(**fields, **config.arguments)
    (scale,) = config.scales
    generator = build_plugin_network(config.name, "`model`", scale=scale, **config.arguments)
    if (actual_scale := probe_scale(generator, config.name)) != scale:
        raise EusrError(
            f"{config.name}(scale={scale}) upscales by {actual_scale}. Pass "
            f"`scales={actual_scale}`, or make the class use its scale argument."
        )
    model_class = type(generator)
    if has_default_config(model_class) and config.name.endswith(f".{model_class.__name__}"):
        generator.get_config = lambda: {"scale": scale, **config.arguments}
    return generator


def has_default_config(model_class: type[keras.Model]) -> bool:
    """Return whether Keras saves the default arguments of `model_class`, not an instance's own."""
    return model_class.get_config is keras.Model.get_config


def build_plugin_network(name: str, flag: str, /, **arguments: Any) -> keras.Model:
    """Call the class or function with the dotted `name`. `flag` labels any error."""
    spec = Spec(name, arguments)
    network = instantiate_plugin(spec, flag)
    if not isinstance(network, keras.Model):
        raise EusrError(f"{flag}: {spec} must give a keras.Model, not {type(network).__name__}.")
    return network


def probe_scale(generator: keras.Model, name: str) -> int:
    """Return the scale of `generator` by calling it once, which also creates its weights."""
    input_shape = (1, _PROBE_SIZE, _PROBE_SIZE, 3)
    shape = tuple(np.shape(generator(tf.zeros(input_shape))))
    scale = shape[1] // _PROBE_SIZE if len(shape) == 4 else 0
    if not scale or shape != (1, _PROBE_SIZE * scale, _PROBE_SIZE * scale, 3):
        raise EusrError(
            f"{name} gave the shape {shape} for {input_shape}. A generator must return NHWC RGB "
            "that is larger by an integer factor."
        )
    return scale


@contextlib.contextmanager
def set_default_settings() -> Iterator[None]:
    """Create layers as float32 and channels_last, whatever Keras's global settings are."""
    config = keras.config
    floatx, policy, data_format = config.floatx(), config.dtype_policy(), config.image_data_format()
    config.set_floatx("float32")
    config.set_dtype_policy("float32")
    config.set_image_data_format("channels_last")
    try:
        yield
    finally:
        config.set_floatx(floatx)
        config.set_dtype_policy(policy)
        config.set_image_data_format(data_format)


def restore_generator(model_file: ModelFile) -> keras.Model:
    """Return the float32 Keras model with the config and weights of `model_file`."""
    with set_default_settings():
        generator = build_generator(model_file.config)
    assign_weights(get_named_variables(generator), model_file.weights, model_file.source)
    return generator


def get_named_variables(network: keras.Model) -> dict[str, keras.Variable]:
    """Return the weights of `network` by LAYER/WEIGHT, or by INDEX/WEIGHT for a plugin."""
    if not isinstance(network, ImageModel):
        return {f"{index}/{weight.name}": weight for index, weight in enumerate(network.weights)}
    variables: dict[str, keras.Variable] = {}
    for weight in network.weights:
        *layer_names, weight_name = weight.path.split("/")
        # A built-in layer's name starts with its parent's. That of an added layer may not, and may
        # end in a counter that varies by process, as in dense_7.
        prefix = ""
        for layer_name in layer_names[layer_names.index(network.name) + 1 :]:
            layer_name = re.sub(r"_\d+$", "", layer_name)
            prefix = layer_name if layer_name.startswith(prefix) else f"{prefix}_{layer_name}"
        while f"{prefix}/{weight_name}" in variables:
            prefix += "_"
        variables[f"{prefix}/{weight_name}"] = weight
    return variables


def get_weight_arrays(variables: Mapping[str, keras.Variable]) -> Arrays:
    """Return the values of `variables` as NumPy arrays."""
    return {name: variable.numpy() for name, variable in variables.items()}


def assign_weights(variables: Mapping[str, keras.Variable], arrays: Arrays, source: str) -> None:
    """Assign `arrays` to all `variables`, or to none if a name or shape does not match."""
    errors = [f"{name} is missing" for name in variables if name not in arrays]
    errors += [f"{name} is extra" for name in arrays if name not in variables]
    errors += [
        f"{name} has the shape {arrays[name].shape}, not {tuple(variable.shape)}"
        for name, variable in variables.items()
        if name in arrays and tuple(variable.shape) != arrays[name].shape
    ]
    if errors:
        remainder = f", and {len(errors) - 5} more" if len(errors) > 5 else ""
        raise EusrError(
            f"{source} does not match the network that it describes: "
            f"{'; '.join(errors[:5])}{remainder}. Use another copy or, if the network's code was "
            "edited, the code that wrote it."
        )
    for name, variable in variables.items():
        variable.value.assign(np.asarray(arrays[name], variable.dtype))
