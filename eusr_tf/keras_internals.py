"""Every use of a private Keras or TensorFlow API. Each raises an error if that API has changed."""

import operator
from typing import Any

import keras
import tensorflow as tf


def _get_private_attribute(owner: object, path: str) -> Any:
    """Return the attribute of `owner` at the dotted `path`, or raise RuntimeError."""
    try:
        return operator.attrgetter(path)(owner)
    except AttributeError as error:
        raise RuntimeError(
            f"eusr_tf needs the private attribute {path}, which Keras {keras.__version__} with "
            f"TensorFlow {tf.__version__} lacks. Install the versions that eusr_tf requires."
        ) from error


def list_sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Return `layer` and all the layers nested in it."""
    return list(_get_private_attribute(layer, "_flatten_layers")())


def is_in_xla_context() -> bool:
    """Return whether the caller is being traced inside a `tf.function(jit_compile=True)`."""
    return bool(_get_private_attribute(tf, "__internal__.get_enclosing_xla_context")())


def get_ema_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Return the moving averages of a built `optimizer` with `use_ema`, in its weights' order."""
    return list(_get_private_attribute(optimizer, "_model_variables_moving_average"))


class BulkUpdateMixin:
    """Makes a Keras optimizer call `update_all` once, instead of `update_step` per variable."""

    def update_all(self, gradients: list[Any], variables: list[Any], learning_rate: Any) -> None:
        """Update all `variables` from one replica's `gradients`, after any clipping."""
        raise NotImplementedError

    def _backend_update_step(self, grads: list[Any], variables: list[Any], rate: Any) -> None:
        self.update_all(list(grads), list(variables), rate)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        raise RuntimeError(
            f"Keras {keras.__version__} no longer calls _backend_update_step, which "
            f"{type(self).__name__} overrides. Install the version that eusr_tf requires."
        )
