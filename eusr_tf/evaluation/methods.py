"""The methods to score: models, which are resolved once, and directories of SR images."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from eusr_tf.data.benchmarks import BENCHMARKS, locate_set
from eusr_tf.errors import EusrError
from eusr_tf.evaluation import naming
from eusr_tf.evaluation.score_file import Recipe, get_model_identity
from eusr_tf.inference.model_spec import ModelSpec, is_keras_model, resolve_model
from eusr_tf.inference.upscaler import Upscaler, resolve_denoise, validate_scale
from eusr_tf.model_io.model_file import BUNDLED

type ImageFunction = Callable[[np.ndarray], np.ndarray]

_INTERPOLATIONS = ("bicubic", "nearest")
_DEFAULT_SCALE = 4
_TILE_SIZE = 640  # LR pixels. Every benchmark's images, DIV2K's too, fit in one tile.


@dataclasses.dataclass(frozen=True)
class Method:
    """A model or a directory of SR images."""

    name: str  # For reports. Seeds may share it.
    label: str  # Unique among the methods of one command.
    scale: int
    open_model: Callable[[], ImageFunction | None] = lambda: None
    recipe: Recipe | None = None
    identity: Recipe | None = None  # See `get_model_identity`. A Keras model has one too.
    sr_directory: Path | None = None


class _Variant(NamedTuple):
    """A model at one perception value, before the scale is known."""

    name: str
    label: str
    model: ModelSpec | ImageFunction
    recipe: Recipe


def resolve_sr_directories(
    directories: Sequence[str | Path], names: Sequence[str], scale: int | None
) -> list[Method]:
    """Return a method for each of `directories`, with the user's `names` if there are any."""
    paths = [_locate_sr_directory(directory) for directory in directories]
    named_labels = naming.resolve_method_names(naming.make_sr_labels(paths), names)
    return [
        Method(name, label, int(scale or _DEFAULT_SCALE), sr_directory=path)
        for (name, label), path in zip(named_labels, paths, strict=True)
    ]


def resolve_models(
    models: Sequence[Any],
    perceptions: Sequence[float],
    names: Sequence[str],
    scale: int | None,
    settings: Recipe,
    plugins: Sequence[str],
) -> list[Method]:
    """Return a method for each of `models` at each of `perceptions`. None of them runs yet."""
    if len(set(perceptions)) < len(perceptions):
        raise EusrError("`perception` has a value twice. Give each once.")
    locations = [_get_location(model) for model in models]
    named_labels = naming.resolve_method_names(naming.make_model_labels(locations), names)
    variants = []
    for model, location, (name, label) in zip(models, locations, named_labels, strict=True):
        for perception in map(float, perceptions) if perceptions else [None]:
            recipe = {"model": location, "perception": perception, **settings}
            recipe["denoise"] = resolve_denoise(
                settings["denoise"], location or "model", perception
            )
            if location in _INTERPOLATIONS:  # These settings apply to networks only.
                recipe |= {"denoise": 1, "preserve_tone": False}
            spec = None if is_function(model) else _resolve_spec(model, recipe, plugins)
            recipe["digest"] = spec.digest if spec else None
            has_suffix = perception is not None and (len(perceptions) > 1 or not names)
            suffix = f"{naming.PERCEPTION_SUFFIX}{perception:g}" if has_suffix else ""
            variants.append(_Variant(name + suffix, label + suffix, spec or model, recipe))
    scale = _resolve_scale(variants, scale)
    methods = []
    for name, label, model, recipe in variants:
        recipe["scale"] = scale
        open_model = functools.partial(_open_model, model, recipe)
        stored_recipe = recipe if recipe["model"] else None
        methods.append(
            Method(name, label, scale, open_model, stored_recipe, get_model_identity(recipe))
        )
    return methods


def load_recipe_model(recipe: Recipe, plugins: Sequence[str] = ()) -> ImageFunction:
    """Return the model of `recipe`, whose digest must match. Only the caller names `plugins`."""
    spec = _resolve_spec(recipe["model"], recipe, plugins)
    if recipe["digest"] not in (None, spec.digest):
        raise EusrError(f"the model {recipe['model']} has changed since it was scored")
    return _open_model(spec, recipe)


def is_function(model: Any) -> bool:
    """Return whether `model` is an `ImageFunction`, and not a name, a path or a Keras model."""
    return callable(model) and not is_keras_model(model)


def _locate_sr_directory(directory: str | Path) -> Path:
    """Return the path `directory`, or the HR directory of the benchmark that has that name."""
    path = Path(os.path.expanduser(directory))
    if not path.is_dir() and str(directory).lower() in map(str.lower, BENCHMARKS):
        return locate_set(directory, "`sr`") / "HR"
    return path


def _resolve_spec(model: Any, recipe: Recipe, plugins: Sequence[str]) -> ModelSpec:
    perception, fast_path = recipe["perception"], recipe["fast_path"]
    return resolve_model(model, perception=perception, plugins=plugins, fast_path=fast_path)


def _resolve_scale(variants: Sequence[_Variant], scale: int | None) -> int:
    """Return `scale`, or else the default scale that all of `variants` share."""
    scales = set()
    for _, label, model, _ in variants:
        if isinstance(model, Upscaler) and isinstance(model.scale, int | float):
            scales.add(model.scale)
        elif isinstance(model, ModelSpec):
            scales.add(validate_scale(model, scale))
            if scale and scale > model.scales[-1]:  # `load` would run the model several times.
                raise EusrError(
                    f"`scale={scale}` is out of range. The largest scale of {label} is "
                    f"{model.scales[-1]}."
                )
    if scale is None and len(scales) > 1:
        raise EusrError("These models have different scales. Choose one with `scale`.")
    return int(scale or next(iter(scales), _DEFAULT_SCALE))


def _open_model(model: Any, recipe: Recipe) -> ImageFunction:
    """Return an `Upscaler` with the settings of `recipe`, or `model` if it is a function."""
    if not isinstance(model, ModelSpec):
        return model
    options = {key: recipe[key] for key in ("scale", "self_ensemble", "preserve_tone")}
    return Upscaler(model, tile=_TILE_SIZE, denoise=resolve_denoise(recipe["denoise"]), **options)


def _get_location(model: Any) -> str | None:
    """Return the built-in name, URL or absolute path of `model`, or None for a Python object."""
    if not isinstance(model, str | os.PathLike):
        return None
    if isinstance(model, str) and model.lower() in (*BUNDLED, *_INTERPOLATIONS):
        return model.lower()
    if isinstance(model, str) and "://" in model:
        return model
    return os.path.realpath(os.path.expanduser(model))
