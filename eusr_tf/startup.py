"""Imports TensorFlow without spurious log messages, and queries and configures its devices."""

import contextlib
import importlib
import importlib.util
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from types import ModuleType

from eusr_tf.errors import EusrError

# Lines that TensorFlow prints as it starts. No log level turns the first two off.
_NOTICES = r"oneDNN custom operations are on|before absl::InitializeLog|cpu_feature_guard|^\s*$"
_NOTICES += "|To enable the following instructions"
_NO_GPU_NOTICES = "cuInit|cuda drivers|cuda_diagnostics|cuda_status|Source Location Trace"
_GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/nvhost-gpu", "/dev/dxg", "/dev/kfd")
# How cuDNN, cuBLAS and the driver report a full GPU, as InternalError or NotFoundError.
_GPU_MEMORY_ERROR = re.compile(
    "out.of.memory|failed to allocate|alloc_failed|no algorithm worked|no valid config|"
    "dst tensor is not initialized",
    re.IGNORECASE,
)
_BACKEND_HINT = (
    "eusr_tf needs its TensorFlow backend: set KERAS_BACKEND=tensorflow before Python starts, or "
    "change the backend in ~/.keras/keras.json."
)

_tf32_lock = threading.Lock()
# One entry per active `disable_tf32` block. The first is the setting to restore.
_tf32_settings: list[bool] = []


def import_tensorflow() -> None:
    """Import TensorFlow and Keras. GPU memory grows on demand, unless a GPU is already in use."""
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if "tensorflow" not in sys.modules:
        _defer_import("scipy.signal")  # Keras imports it for audio, in a sixth of its import time.
        is_quiet = bool(os.environ.get("TF_CPP_MIN_LOG_LEVEL", "0").strip("0"))
        is_cpu_only = not may_have_gpu()
        pattern = f"{_NOTICES}|{_NO_GPU_NOTICES}" if is_cpu_only else _NOTICES
        with _filter_stderr(pattern) if is_quiet or is_cpu_only else contextlib.nullcontext():
            tensorflow = _import_module("tensorflow")
            if is_cpu_only:  # The first query logs a CUDA error.
                tensorflow.config.list_physical_devices()
    if (backend := _import_module("keras").backend.backend()) != "tensorflow":
        raise EusrError(f"Keras uses {backend}. {_BACKEND_HINT}")


def may_have_gpu() -> bool:
    """Return whether TensorFlow might find a GPU, without importing it."""
    if importlib.util.find_spec("tensorflow-plugins"):  # Such as Apple's Metal plugin.
        return True
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(map(os.path.exists, _GPU_DEVICE_FILES))


def has_gpu() -> bool:
    """Return whether TensorFlow is imported and uses a GPU."""
    tensorflow = sys.modules.get("tensorflow")
    return bool(tensorflow and tensorflow.config.list_logical_devices("GPU"))


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error`, which TensorFlow raised, means that a device's memory is full."""
    exhausted_types = sys.modules["tensorflow"].errors.ResourceExhaustedError | MemoryError
    return isinstance(error, exhausted_types) or bool(
        has_gpu() and _GPU_MEMORY_ERROR.search(str(error))
    )


@contextlib.contextmanager
def disable_tf32() -> Iterator[None]:
    """Turn off TF32, which causes errors of a third of an 8-bit value on recent GPUs.

    The setting is global, so it is restored when the last thread leaves such a block.
    """
    settings = sys.modules["tensorflow"].config.experimental
    with _tf32_lock:
        _tf32_settings.append(settings.tensor_float_32_execution_enabled())
        settings.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        with _tf32_lock:
            settings.enable_tensor_float_32_execution(_tf32_settings.pop())


def _defer_import(name: str) -> None:
    """Register the submodule `name` as imported, and execute it on its first use."""
    if name in sys.modules:
        return
    spec = importlib.util.find_spec(name)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    importlib.util.LazyLoader(spec.loader).exec_module(module)
    package, _, attribute = name.rpartition(".")
    setattr(sys.modules[package], attribute, module)


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name not in ("jax", "torch", "openvino"):
            raise
        raise EusrError(f"Keras is set to use {error.name}. {_BACKEND_HINT}") from error


@contextlib.contextmanager
def _filter_stderr(pattern: str) -> Iterator[None]:
    """Buffer file descriptor 2, then print the lines that do not match the regex `pattern`."""
    with tempfile.TemporaryFile("w+", errors="replace") as buffer:
        stderr = os.dup(2)
        os.dup2(buffer.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            buffer.seek(0)
            sys.stderr.writelines(line for line in buffer if not re.search(pattern, line))
