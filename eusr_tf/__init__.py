"""EUSR-PCL: x4 image super-resolution in TensorFlow 2 and Keras."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eusr_tf.data.datasets import dataset
    from eusr_tf.errors import EusrError
    from eusr_tf.evaluation.evaluate import evaluate
    from eusr_tf.images.reading import read_image
    from eusr_tf.images.writing import write_image
    from eusr_tf.inference.upscaler import load
    from eusr_tf.train_config import TrainConfig
    from eusr_tf.training.step import Trainer
    from eusr_tf.training.train import train

__version__ = "0.8.0"
__all__ = [
    "EusrError",
    "TrainConfig",
    "Trainer",
    "dataset",
    "evaluate",
    "load",
    "read_image",
    "train",
    "write_image",
]

# Imported on first use, so that `import eusr_tf` is instant.
_MODULE_BY_NAME = {
    "EusrError": "errors",
    "TrainConfig": "train_config",
    "Trainer": "training.step",
    "dataset": "data.datasets",
    "evaluate": "evaluation.evaluate",
    "load": "inference.upscaler",
    "read_image": "images.reading",
    "train": "training.train",
    "write_image": "images.writing",
}


def __getattr__(name: str) -> Any:
    """Import the public `name` on first use."""
    if name in ("losses", "models", "winograd", "Trainer"):
        importlib.import_module("eusr_tf.startup").import_tensorflow()
    if name in ("losses", "metrics", "models", "winograd"):
        return importlib.import_module(f"eusr_tf.{name}")
    if module := _MODULE_BY_NAME.get(name):
        return getattr(importlib.import_module(f"eusr_tf.{module}"), name)
    raise AttributeError(f"module 'eusr_tf' has no attribute '{name}'")
