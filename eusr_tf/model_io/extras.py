"""Imports the optional packages that read, write and run other model formats."""

import importlib
import os
import sys
from types import ModuleType

from eusr_tf.errors import EusrError

# PyPI's Linux build of PyTorch installs CUDA 13's cuDNN and NCCL over those that TensorFlow uses.
_INSTALL_CPU_PYTORCH = (
    "pip install torch torchvision --index-url https://download.pytorch.org/whl/cpu"
)


def import_extra(module_name: str, extra: str, subject: object) -> ModuleType:
    """Import `module_name`, or raise an error that says that `subject` needs the `extra`."""
    if module_name == "onnxruntime":  # It reads this variable once, when it is imported.
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        module = importlib.import_module(module_name)
    except (ImportError, RuntimeError) as error:  # The latter from a mismatched torchvision.
        command = f'pip install ".[{extra}]"'
        if extra == "torch" and sys.platform == "linux":
            command = f"{_INSTALL_CPU_PYTORCH} && {command}"
        raise EusrError(
            f"{subject} needs {module_name}, which cannot be imported ({get_first_line(error)}). "
            f"In the clone, run: {command}"
        ) from error
    if module_name == "onnxruntime":
        module.disable_telemetry_events()  # Those of Windows.
    return module


def get_first_line(error: Exception) -> str:
    """Return the first line of the message of `error`, or its class name if it has no message."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
