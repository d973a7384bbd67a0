"""XLA for the parts of a step that make many passes over the pixels, which helps a CPU too."""

import functools
from collections.abc import Callable

import tensorflow as tf

from eusr_tf.keras_internals import is_in_xla_context


def compile_with_xla(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """Return `function` compiled with XLA, except inside a larger compiled function, as on a GPU.

    A nested function passes shapes to its gradient. XLA would then treat the function's inputs as
    constants, and recompile the whole step for every batch.
    """
    compiled = tf.function(function, jit_compile=True, autograph=False)

    @functools.wraps(function)
    def call_function(*tensors: tf.Tensor) -> tf.Tensor:
        return (function if is_in_xla_context() else compiled)(*tensors)

    return call_function
