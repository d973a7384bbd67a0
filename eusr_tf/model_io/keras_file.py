"""Reads a .keras file of a built-in or plugin generator.

The file's config is never deserialized by Keras. Its values are validated as a `ModelConfig`, the
generator is built from that, and only then are the weights loaded.
"""

import importlib
import json
import logging
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from eusr_tf import models
from eusr_tf.config import GENERATORS, ModelConfig
from eusr_tf.errors import EusrError
from eusr_tf.model_io import keras_model
from eusr_tf.model_io.extras import get_first_line
from eusr_tf.model_io.model_file import ModelFile, check_weight_count, make_plugin_error
from eusr_tf.plugins import check_module
from eusr_tf.specs import Spec, parse_spec

log = logging.getLogger(__name__)

_MAX_CONFIG_SIZE = 2**24  # In bytes.
_BUILT_IN_NAMES = {f"eusr_tf>{spec.class_name}": name for name, spec in GENERATORS.items()}
_READ_ERRORS = (OSError, ValueError, LookupError, TypeError, RecursionError, zipfile.BadZipFile)


def read_keras_file(path: Path, flag: str, plugins: Sequence[str] = ()) -> ModelFile:
    """Return the generator in the .keras file `path`. `plugins` are the modules that it may use."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open("config.json") as file:
            header = json.loads(file.read(_MAX_CONFIG_SIZE), object_hook=_decode_tuple)
        class_name, module = str(header["class_name"]), str(header["module"] or "MODULE")
        built_in_name = _BUILT_IN_NAMES.get(header["registered_name"])
        arguments = dict(header["config"])
    except _READ_ERRORS as error:
        raise EusrError(f"{flag}: {path} is corrupt ({error}). Use another copy.") from error
    for key in ("name", "trainable", "dtype"):
        arguments.pop(key, None)
    with keras_model.set_default_settings():
        if built_in_name:
            config = _make_built_in_config(Spec(built_in_name, arguments), path)
            # Not from `config`, which sorts the scales: the file's branches are in their order.
            generator = getattr(models, GENERATORS[built_in_name].class_name)(**arguments)
        else:
            spec = _find_call(path, class_name, plugins) or _find_class(
                path, Spec(class_name, arguments), module, plugins
            )
            config = _make_plugin_config(spec)
            generator = keras_model.build_generator(config)
    try:
        generator.load_weights(path)
    except _READ_ERRORS as error:
        raise EusrError(
            f"{flag}: {path} is corrupt, or does not match {config.model} "
            f"({get_first_line(error)}). Use another copy, or the code that wrote it."
        ) from error
    weights = keras_model.get_weight_arrays(keras_model.get_named_variables(generator))
    return ModelFile(config, weights, source=str(path)).validate_weights()


def _decode_tuple(value: dict[str, Any]) -> Any:
    """Return the tuple that Keras serialized as `value`, or else `value`."""
    return tuple(value["config"]["value"]) if value.get("class_name") == "__tuple__" else value


def _make_built_in_config(spec: Spec, path: Path) -> ModelConfig:
    """Return the config of the built-in `spec`, if the file `path` is large enough for it."""
    try:
        config = ModelConfig.from_settings({"model": str(spec)})
    except EusrError as error:
        raise EusrError(f"{path} describes no supported generator ({error})") from error
    check_weight_count(config, path.stat().st_size, path)  # A weight takes at least a byte.
    return config


def _find_call(path: Path, class_name: str, plugins: Sequence[str]) -> Spec | None:
    """Return the member of `plugins` that is written as the call that builds the model, if any."""
    calls = [parse_spec(plugin, "`plugins`") for plugin in plugins if "(" in plugin]
    if len(calls) > 1 or (not calls and class_name in ("Functional", "Sequential")):
        raise EusrError(
            f"{path} contains a {class_name} model. Give the one call that builds it, as in "
            "`plugins='my_nets.build(scale=4)'`."
        )
    return calls[0] if calls else None


def _find_class(path: Path, spec: Spec, module: str, plugins: Sequence[str]) -> Spec:
    """Return `spec`, with its class name prefixed by the member of `plugins` that defines it.

    The `module` that saved the file is tried first. It may have been __main__, or been renamed.
    """
    for plugin in sorted(plugins, key=lambda plugin: plugin != module):
        check_module(plugin, "`plugins`")
        try:
            model_class = getattr(importlib.import_module(plugin), spec.name, None)
        except ModuleNotFoundError as error:
            raise EusrError(f"`plugins`: {plugin} cannot be imported ({error}).") from error
        if isinstance(model_class, type) and issubclass(model_class, keras.Model):
            spec = Spec(f"{plugin}.{spec.name}", spec.arguments)
            if keras_model.has_default_config(model_class):
                log.warning(
                    "Opening %s as %s. The class has no get_config, so Keras may have saved its "
                    "default arguments. If they are wrong, give the right call as `plugins`.",
                    path,
                    spec,
                )
            return spec
    if module in plugins or module.startswith("eusr_tf."):
        raise EusrError(f"{path} contains a {spec.name}, which is not a generator of {module}.")
    raise make_plugin_error(path, spec.name, "MODULE" if module == "__main__" else module)


def _make_plugin_config(spec: Spec) -> ModelConfig:
    """Return the config of the plugin `spec`, whose arguments may include `scale`."""
    arguments = dict(spec.arguments)
    if (scale := arguments.pop("scale", None)) is None:
        generator = keras_model.build_plugin_network(spec.name, "`plugins`", **arguments)
        scale = keras_model.probe_scale(generator, spec.name)
    return ModelConfig(str(Spec(spec.name, arguments)), (scale,))
