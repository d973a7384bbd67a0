"""The files of third-party models: their suffixes, companion files and digest."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from eusr_tf.errors import EusrError
from eusr_tf.model_io.extras import import_extra
from eusr_tf.storage.digests import compute_array_digest

# In lower case. A file's own suffix may be in any case.
NCNN_SUFFIXES = (".param", ".bin")
PYTORCH_SUFFIXES = (".pth", ".pt", ".safetensors")
SUFFIXES = (*NCNN_SUFFIXES, ".onnx", *PYTORCH_SUFFIXES)

_TEXT_PREFIXES = (b"<!doctype", b"<html", b"version https://git")


def list_model_files(path: str | Path) -> tuple[Path, ...]:
    """Return the readable files that make up the model `path`, the one with its graph first."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise EusrError(f"`model`: there is no file {path}. Check the name.")
    _check_content(path)
    if path.suffix.lower() in NCNN_SUFFIXES:
        return tuple(_check_content(_find_ncnn_file(path, suffix)) for suffix in NCNN_SUFFIXES)
    data_paths = [path.parent / name for name in list_companion_names(path)]
    for data_path in data_paths:
        if not data_path.is_file():
            raise EusrError(f"{path} stores its weights in {data_path}. Download that file too.")
    return (path, *map(_check_content, data_paths))


def compute_model_digest(path: Path) -> str:
    """Return the digest of the contents of all the files of the model `path`."""
    return compute_array_digest(np.fromfile(file, np.uint8) for file in list_model_files(path))


def list_companion_names(path: Path) -> list[str]:
    """Return the other files that the model `path` needs, relative to its directory."""
    if path.suffix.lower() in NCNN_SUFFIXES:
        return [path.stem + suffix for suffix in NCNN_SUFFIXES if suffix != path.suffix.lower()]
    if path.suffix.lower() != ".onnx":
        return []
    onnx = import_extra("onnx", "onnx", path)
    try:
        model = onnx.load_model(path, load_external_data=False)
    except Exception as error:  # Each protobuf implementation has its own error class.
        raise EusrError(f"{path} is corrupt, or is not an ONNX file. Download it again.") from error
    names = sorted(set(_iter_data_locations(model)))
    for name in names:
        if Path(name).anchor or ".." in PurePosixPath(name.replace("\\", "/")).parts:
            raise EusrError(f"{path} refers to {name}, outside its directory. Use another copy.")
    return names


def _iter_data_locations(message: Any) -> Iterator[str]:
    """Yield the external data file of each tensor that is nested in the ONNX `message`."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in value if field.is_repeated else [value]:
                yield from _iter_data_locations(child)


def _find_ncnn_file(path: Path, suffix: str) -> Path:
    """Return the file with the stem of `path` and `suffix` in any case."""
    for file in path.parent.iterdir():
        if file.stem == path.stem and file.suffix.lower() == suffix:
            return file
    raise EusrError(f"{path} is half of an ncnn model. Put {path.stem}{suffix} beside it.")


def _check_content(path: Path) -> Path:
    """Return `path`, or raise if it is unreadable or the result of a failed download."""
    try:
        with path.open("rb") as file:
            start = file.read(64).lower()
    except OSError as error:
        raise EusrError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    if not start or start.lstrip().startswith(_TEXT_PREFIXES):
        raise EusrError(
            f"{path} is empty, or is a web page or a Git LFS pointer instead of the model. "
            "Download the file itself."
        )
    return path
