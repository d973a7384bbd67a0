"""Resolves the `model` argument to a validated model, whose backend is opened later."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from eusr_tf.config import ModelConfig
from eusr_tf.errors import EusrError
from eusr_tf.inference import backends
from eusr_tf.inference.backends.base import Backend
from eusr_tf.model_io.external_files import compute_model_digest
from eusr_tf.model_io.loading import open_model
from eusr_tf.model_io.model_file import ModelFile
from eusr_tf.program.cache import load_program
from eusr_tf.program.graph import Program
from eusr_tf.startup import has_gpu, import_tensorflow, may_have_gpu
from eusr_tf.storage.archive import Arrays
from eusr_tf.storage.digests import compute_array_digest
from eusr_tf.winograd.availability import is_fast_path_available

if TYPE_CHECKING:
    import keras

type Model = str | Path | keras.Model


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    digest: str  # Changes whenever the model's output may.
    scales: tuple[int, ...]  # The scales that it has a branch for, in ascending order.
    open: Callable[[int], Backend | None]  # Opens one branch, which is slow. None is interpolation.


def resolve_model(
    model: Model | None,
    *,
    perception: float | None = None,
    plugins: Sequence[str] = (),
    fast_path: bool = True,
) -> ModelSpec:
    """Return the `ModelSpec` of `model`. The parameters are those of `eusr_tf.load`."""
    if is_keras_model(model):
        if perception is not None:
            raise EusrError("`perception` blends files or runs, not a Keras model. Leave it out.")
        return _resolve_keras_model(model, fast_path)
    if perception is None and (name := str(model).lower()) in ("bicubic", "nearest"):
        return ModelSpec(name, (4, 16), lambda scale: None)
    model_file = open_model(model, perception, plugins)
    if isinstance(model_file, Path):  # Only running it reveals its scale.
        backend = backends.open_external_backend(model_file)
        return ModelSpec(compute_model_digest(model_file), (backend.scale,), lambda scale: backend)
    return ModelSpec(
        model_file.file_digest or model_file.compute_digest(),
        model_file.config.scales,
        lambda scale: _open_model_file(model_file.with_scales((scale,)), fast_path),
    )


def is_keras_model(model: object) -> bool:
    """Return whether `model` is a Keras model, without importing Keras."""
    return "keras" in sys.modules and isinstance(model, sys.modules["keras"].Model)


def _resolve_keras_model(generator: keras.Model, fast_path: bool) -> ModelSpec:
    """Return the `ModelSpec` of `generator`, with a copy of its current weights."""
    import_tensorflow()
    from eusr_tf.model_io.keras_model import get_named_variables, get_weight_arrays, probe_scale
    from eusr_tf.models.base import Generator

    source = f"The model {generator.name}"
    is_built_in = isinstance(generator, Generator)
    scales = tuple(sorted(generator.scales)) if is_built_in else (probe_scale(generator, source),)
    weights = get_weight_arrays(get_named_variables(generator))
    return ModelSpec(
        compute_array_digest(weights.values()),
        scales,
        lambda scale: _Branch(lambda: generator, weights, scale, source).open_backend(fast_path),
    )


def _open_model_file(model_file: ModelFile, fast_path: bool) -> Backend:
    """Return the backend of `model_file`, which has one scale."""

    @functools.cache
    def build_generator() -> keras.Model:
        import_tensorflow()
        from eusr_tf.model_io.keras_model import restore_generator

        return restore_generator(model_file)

    config, (scale,) = model_file.config, model_file.config.scales
    branch = _Branch(build_generator, model_file.weights, scale, model_file.source, config)
    return branch.open_backend(fast_path)


@dataclasses.dataclass(frozen=True)
class _Branch:
    """One scale of a generator, which can run as a program or in TensorFlow."""

    get_generator: Callable[[], keras.Model]  # It imports TensorFlow.
    weights: Arrays
    scale: int
    source: str
    config: ModelConfig | None = None  # The key of a stored program.

    def open_backend(self, fast_path: bool) -> Backend:
        """Return the program's backend, unless there is no program or a GPU is already in use."""
        if fast_path and not has_gpu() and is_fast_path_available():
            from eusr_tf.inference.backends.program_backend import ProgramBackend

            trace = self._trace_program
            program = load_program(self.config, trace) if self.config else trace()
            # If the shapes differ, building the generator raises the error that lists them.
            shapes = {name: value.shape for name, value in self.weights.items()}
            if program and program.weight_shapes == shapes and not has_gpu():
                return ProgramBackend(program, self.weights, self.source, self._open_gpu_backend)
        return self._open_keras_backend(fast_path)

    def _trace_program(self) -> Program | None:
        generator = self.get_generator()
        from eusr_tf.model_io.keras_model import get_named_variables
        from eusr_tf.program.tracing import trace_program

        return trace_program(generator, self.scale, get_named_variables(generator))

    def _open_keras_backend(self, fast_path: bool) -> Backend:
        generator = self.get_generator()
        from eusr_tf.inference.backends.keras_backend import KerasBackend
        from eusr_tf.model_io.keras_model import get_named_variables

        weights = [self.weights[name] for name in get_named_variables(generator)]
        return KerasBackend(
            generator, self.scale, self.source, fast_path=fast_path, weights=weights
        )

    def _open_gpu_backend(self) -> Backend | None:
        if may_have_gpu():
            import_tensorflow()
        return self._open_keras_backend(fast_path=False) if has_gpu() else None
