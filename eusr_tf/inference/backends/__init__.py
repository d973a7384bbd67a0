"""The runtimes that compute a network. Those of third-party models do not import TensorFlow."""

from pathlib import Path

from eusr_tf.inference.backends.external import ExternalBackend
from eusr_tf.inference.backends.ncnn_backend import NcnnBackend
from eusr_tf.inference.backends.onnx_backend import OnnxBackend
from eusr_tf.inference.backends.spandrel_backend import SpandrelBackend
from eusr_tf.model_io.external_files import list_model_files

_BACKENDS: dict[str, type[ExternalBackend]] = {".param": NcnnBackend, ".onnx": OnnxBackend}


def open_external_backend(path: str | Path) -> ExternalBackend:
    """Load the third-party model `path`, and run it on a small image to find its scale."""
    files = list_model_files(path)
    return _BACKENDS.get(files[0].suffix.lower(), SpandrelBackend)(files)
