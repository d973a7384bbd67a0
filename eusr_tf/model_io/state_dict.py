"""Reads PyTorch weights as NumPy arrays, without PyTorch and without running code from the file.

A .pth file is a pickle whose tensors refer to storages. Since PyTorch 1.6 it is a zip archive with
a member for each storage. Before, it was five pickles (three headers, the object, and the storage
keys), followed by each storage's length and bytes.
"""

import collections
import os
import pickle
import zipfile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np
import safetensors.numpy

from eusr_tf.errors import EusrError
from eusr_tf.storage.archive import Arrays

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_EXPANSION = 32  # The limit on the total size of the tensors, as a multiple of the file size.
_DTYPES: dict[str, np.dtype] = {
    f"{name}Storage": np.dtype(dtype)
    for name, dtype in {
        "Double": "float64",
        "Float": "float32",
        "Half": "float16",
        "BFloat16": ml_dtypes.bfloat16,
        "Long": "int64",
        "Int": "int32",
        "Short": "int16",
        "Char": "int8",
        "Byte": "uint8",
        "Bool": "bool",
    }.items()
}
# Training checkpoints store the weights under one of these keys. The order is spandrel's.
_WRAPPER_KEYS = (
    "model_state_dict",
    "state_dict",
    "params_ema",
    "params-ema",
    "params",
    "model",
    "net",
)
# Data types that checkpoints may contain beside the weights. Their values are discarded.
_IGNORED_GLOBALS = {"Size", "device", "set", "bytearray", "complex", "encode", "Counter"}


class _Storage(NamedTuple):
    key: str
    type_name: str  # A key of `_DTYPES`.
    length: int


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int  # In elements, like `strides`.
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _CodeError(Exception):
    """The file needs a class or function that is not part of a state dict."""


def read_state_dict(path: Path) -> Arrays:
    """Return the weights in the .safetensors, .pth or .pt file `path`, by their PyTorch names."""
    try:
        if path.suffix.lower() == ".safetensors":
            weights = safetensors.numpy.load_file(path)
        else:
            weights = _read_pickled_weights(path)
    except _CodeError as error:
        raise EusrError(
            f"{path} contains code or Python objects ({error}), and only plain weights are loaded. "
            "Use the model's .safetensors or .onnx file, or its state_dict alone."
        ) from error
    except Exception as error:  # A corrupt pickle can raise anything.
        raise EusrError(
            f"{path} is corrupt, or is not a file of PyTorch weights. Download it again."
        ) from error
    for prefix in ("module.", "netG."):
        if all(name.startswith(prefix) for name in weights):
            weights = {name.removeprefix(prefix): value for name, value in weights.items()}
    return {
        name: value.astype(np.float32) if value.dtype == ml_dtypes.bfloat16 else value
        for name, value in weights.items()
    }


def _read_pickled_weights(path: Path) -> Arrays:
    with path.open("rb") as file:
        byte_limit = _MAX_EXPANSION * os.fstat(file.fileno()).st_size
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        checkpoint, contents = _read_zip(file, byte_limit) if is_zip else _read_legacy(file)
    weights = {}
    for name, tensor in _extract_state_dict(checkpoint).items():
        if isinstance(tensor, _Tensor):
            dtype = _DTYPES[tensor.storage.type_name]
            strides = [stride * dtype.itemsize for stride in tensor.strides]
            content, offset = contents[tensor.storage.key], tensor.offset * dtype.itemsize
            view = np.ndarray(tensor.shape, dtype, content, offset, strides)  # It checks bounds.
            byte_limit -= view.nbytes
            if byte_limit < 0:
                raise ValueError("the tensors are larger than the file")
            weights[str(name)] = view.copy()
    return weights


def _read_zip(file: BinaryIO, byte_limit: int) -> tuple[Any, dict[str, bytes]]:
    """Return the unpickled object of a zip-format `file`, and the bytes of each storage by key."""
    with zipfile.ZipFile(file) as archive:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "constants.pkl" in members:
            raise _CodeError("TorchScript")
        if sum(info.file_size for info in members.values()) > byte_limit:
            raise ValueError("the members are too large")
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise ValueError("the data is big-endian")
        storages: dict[str, _Storage] = {}
        with archive.open(members["data.pkl"]) as pickled:
            checkpoint = _RestrictedUnpickler(pickled, storages).load()
        return checkpoint, {key: archive.read(members[f"data/{key}"]) for key in storages}


def _read_legacy(file: BinaryIO) -> tuple[Any, dict[str, bytes]]:
    """Return what `_read_zip` does, for a `file` in the format before PyTorch 1.6."""
    storages: dict[str, _Storage] = {}
    magic, _version, system, checkpoint, keys = (
        _RestrictedUnpickler(file, storages).load() for _ in range(5)
    )
    if magic != _LEGACY_MAGIC or not system["little_endian"]:
        raise ValueError("the headers are invalid")
    contents, file_size = {}, os.fstat(file.fileno()).st_size
    for key in keys:
        length = int.from_bytes(file.read(8), "little")
        size = length * _DTYPES[storages[key].type_name].itemsize
        if length != storages[key].length or file.tell() + size > file_size:
            raise ValueError("a storage has the wrong length")
        contents[key] = file.read(size)
    return checkpoint, contents


def _extract_state_dict(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the state dict in `checkpoint`, which may also contain the training state."""
    for key in _WRAPPER_KEYS:
        if isinstance(checkpoint.get(key), dict):
            checkpoint = checkpoint[key]
            break
    values = list(checkpoint.values())
    return values[0] if len(values) == 1 and isinstance(values[0], dict) else checkpoint


class _RestrictedUnpickler(pickle.Unpickler):
    """Creates only containers and `_Tensor` records, and adds their storages to `storages`."""

    def __init__(self, file: Any, storages: dict[str, _Storage]) -> None:
        super().__init__(file, encoding="utf-8")
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _Tensor(*arguments[:4])
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch" | "torch.cuda", _ if name in _DTYPES:
                return name
            case "torch" | "builtins" | "__builtin__" | "_codecs" | "collections", _:
                if name in _IGNORED_GLOBALS:
                    return lambda *_: None
        raise _CodeError(f"{module}.{name}")

    def persistent_load(self, identifier: Any) -> _Storage:
        _, type_name, key, _device, length, *view = identifier
        if any(view):
            raise ValueError("a view of a storage")
        return self._storages.setdefault(key, _Storage(key, type_name, length))
