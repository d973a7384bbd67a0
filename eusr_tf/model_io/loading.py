"""Loads a model from a bundled name, a run directory, a path or a Hugging Face URI."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from eusr_tf.errors import EusrError
from eusr_tf.model_io import external_files
from eusr_tf.model_io.hub import fetch_hub_model, is_hub_uri
from eusr_tf.model_io.model_file import (
    BUNDLED,
    DEFAULT_MODEL,
    DEFAULT_PERCEPTION_MODEL,
    ModelFile,
    blend_models,
    find_model,
    read_model,
)
from eusr_tf.startup import import_tensorflow
from eusr_tf.storage.run_paths import RunPaths

if TYPE_CHECKING:
    import keras

_INTERPOLATIONS = ("bicubic", "nearest")


def open_model(
    model: str | Path | None, perception: float | None = None, plugins: Sequence[str] = ()
) -> ModelFile | Path:
    """Return the generator of `model`, or the local path of a model that needs its own runtime.

    Only a .keras file imports TensorFlow.

    Args:
        model: A bundled name, a run directory, a file or an hf:// URI. None is the default model.
        perception: The weight of `model` in a blend with the generator that it started from.
        plugins: The modules that the file may take its network from.
    """
    if perception is None:
        return _open_source(model or DEFAULT_MODEL, "`model`", plugins)
    return _load_blended(model or DEFAULT_PERCEPTION_MODEL, perception, plugins)


def load_model_file(
    model: str | Path | None, perception: float | None, plugins: Sequence[str] = ()
) -> ModelFile:
    """Return `open_model(model, perception, plugins)`, which must be a generator."""
    return _require_generator(open_model(model, perception, plugins), "`model`")


def open_generator(model: str | Path, flag: str, plugins: Sequence[str] = ()) -> ModelFile:
    """Return `load_model_file(model, None, plugins)`, with `flag` as the label of any error."""
    return _require_generator(_open_source(model, flag, plugins), flag)


def load_generator(model: str | Path, plugins: Sequence[str] = ()) -> keras.Model:
    """Return the Keras model of `model`: a bundled name, a run directory, a file or an hf:// URI.

    `plugins` are the modules that the file may take its network from.
    """
    model_file = open_generator(model, "`model`", plugins)
    import_tensorflow()
    from eusr_tf.model_io.keras_model import restore_generator

    return restore_generator(model_file)


def _open_source(model: str | Path, flag: str, plugins: Sequence[str]) -> ModelFile | Path:
    if str(model).lower() in _INTERPOLATIONS:
        raise EusrError(f"{flag}: {model} is an interpolation and has no weights. Give a network.")
    path = fetch_hub_model(model, flag) if is_hub_uri(model) else find_model(model, flag)
    suffix = path.suffix.lower()
    if suffix == ".keras":
        import_tensorflow()
        from eusr_tf.model_io.keras_file import read_keras_file

        return read_keras_file(path, flag, plugins)
    if suffix in external_files.PYTORCH_SUFFIXES:
        from eusr_tf.model_io.pytorch_layouts import from_state_dict
        from eusr_tf.model_io.state_dict import read_state_dict

        file_digest = external_files.compute_model_digest(path)
        if model_file := from_state_dict(read_state_dict(path), str(path)):
            return dataclasses.replace(model_file, file_digest=file_digest)
    return path if suffix in external_files.SUFFIXES else read_model(path, flag, plugins)


def _require_generator(model: ModelFile | Path, flag: str) -> ModelFile:
    if isinstance(model, Path):
        raise EusrError(
            f"{flag}: {model} can upscale and be scored, but it is not one of eusr_tf's "
            "generators. Give a bundled name, a run, a .npz or .keras file, or the .safetensors or "
            ".pth file of an RGB SRVGGNetCompact or RRDBNet."
        )
    return model


def _load_blended(model: str | Path, perception: float, plugins: Sequence[str]) -> ModelFile:
    if not 0 <= perception <= 1:
        raise EusrError(f"`perception={perception:g}` is out of range. Use 0 to 1.")
    if isinstance(model, str) and (endpoints := BUNDLED.get(model.lower())):
        return blend_models(read_model(endpoints[0]), read_model(endpoints[1]), perception)
    end = open_generator(model, "`model`", plugins)
    start_path = RunPaths(Path(end.source).parent).start
    if not start_path.exists():
        names = ", ".join(name for name, endpoints in BUNDLED.items() if endpoints)
        raise EusrError(
            f"`perception` blends a model with the one that it started from, and {model} has none. "
            f"Give one of {names}, or a run that was trained from another."
        )
    return blend_models(read_model(start_path, plugins=plugins), end, perception)
