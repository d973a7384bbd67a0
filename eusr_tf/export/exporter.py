"""Exports a generator, and keeps the output only if its runtime reproduces the Keras model."""

import contextlib
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from eusr_tf.errors import EusrError
from eusr_tf.export import converters
from eusr_tf.model_io.extras import get_first_line
from eusr_tf.model_io.model_file import ModelFile
from eusr_tf.storage.files import read_permissions, stage_atomically

_TOLERANCE = 0.1  # In 8-bit intensity values.
_PROBE_SIZES = ((24, 17), (9, 31))


def export_model(
    model_file: ModelFile, format_name: str, paths: Sequence[Path], *, replace: bool = False
) -> float:
    """Export a single-scale generator. Return its largest error against Keras, on a 0-255 scale.

    Args:
        model_file: The generator.
        format_name: A key of `converters.WRITERS`.
        paths: The output paths: .param and .bin for ncnn, and one for any other format.
        replace: Whether existing files are replaced.
    """
    permissions = read_permissions(Path(model_file.source))
    # A GPU's TF32 would put Keras itself beyond the tolerance.
    with tf.device("CPU"), contextlib.ExitStack() as stack:
        staged_paths = [
            stack.enter_context(stage_atomically(path, permissions=permissions, replace=replace))
            for path in paths
        ]
        network = converters.Network(model_file)
        try:
            with contextlib.redirect_stdout(io.StringIO()):  # The converters list every tensor.
                run_exported = converters.WRITERS[format_name](network, *staged_paths)
        except tf.errors.OpError as error:
            raise EusrError(
                f"Cannot write {paths[0]}: {error.message}. Check the path and the free space."
            ) from error
        try:
            max_error = _measure_error(network, run_exported)
        except RuntimeError as error:
            raise EusrError(
                f"The {format_name} model fails in its runtime ({get_first_line(error)}), so it "
                "was not kept. Try another `format`."
            ) from error
        if not max_error <= _TOLERANCE:
            raise EusrError(
                f"The {format_name} model differs from Keras by {max_error:.3g} of 255, so it was "
                "not kept. Try another `format`."
            )
    return max_error


def _measure_error(network: converters.Network, run_exported: converters.Runner) -> float:
    """Return the largest difference between `run_exported` and `network` on random images."""
    rng, errors = np.random.default_rng(0), []
    for size in _PROBE_SIZES:
        height, width = (length * network.size_multiple for length in size)
        lr = rng.uniform(0, 255, (1, height, width, 3)).astype(np.float32)
        errors.append(np.abs(run_exported(lr) - network.serve(tf.constant(lr)).numpy()).max())
    return float(np.max(errors))
