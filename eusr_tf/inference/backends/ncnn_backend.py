"""Runs a .param file and its .bin, as Upscayl uses, through ncnn."""

import ctypes
import io
import math
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from eusr_tf.errors import EusrError
from eusr_tf.inference.backends.base import TILE_BYTES
from eusr_tf.inference.backends.external import ExternalBackend, infer_scale, make_gray_image
from eusr_tf.model_io.extras import import_extra
from eusr_tf.parallel import CORES

_MAGIC = "7767517"
_PROBE_SIZE = 32
_REDUCED_PRECISION = (
    "fp16_packed",
    "fp16_storage",
    "fp16_arithmetic",
    "bf16_packed",
    "bf16_storage",
)

_get_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class NcnnBackend(ExternalBackend):
    def __init__(self, files: tuple[Path, ...]) -> None:
        super().__init__(files)
        param_path, bin_path = files
        self._ncnn = import_extra("ncnn", "ncnn", self.source)
        self._net = self._ncnn.Net()
        self._net.opt.num_threads = CORES  # Its default ignores the process's CPU affinity.
        for option in _REDUCED_PRECISION:
            setattr(self._net.opt, f"use_{option}", False)
        self._load_layers(param_path)
        if not _load_weights(self._ncnn, self._net, bin_path.read_bytes()):
            raise EusrError(
                f"{bin_path} does not match {param_path}: it is truncated, or belongs to another "
                "model. Download both files again."
            )
        if len(self._net.input_names()) != 1:
            raise self.make_unsupported_error(f"it has {len(self._net.input_names())} inputs")
        # Converters name blobs as they like, and may leave unused ones before the output.
        self._input, self._output = self._net.input_names()[0], self._net.output_names()[-1]
        try:
            self._probe_sizes()
        except RuntimeError as error:
            raise self.make_unsupported_error(error) from error

    def _load_layers(self, path: Path) -> None:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        first_words = [line.split()[0] for line in text.splitlines() if line.strip()]
        if first_words[:1] != [_MAGIC]:
            raise EusrError(f"{path} is not an ncnn .param file. Download it again.")
        # ncnn crashes on a file that ends early.
        if first_words[1:2] != [str(len(first_words) - 2)]:
            raise EusrError(f"{path} is truncated or corrupt. Download it again.")
        if unknown := sorted(
            {name for name in first_words[2:] if self._ncnn.layer_to_index(name) < 0}
        ):
            raise EusrError(
                f"{path} has an unknown architecture: ncnn has no layer {', '.join(unknown)}. "
                "Upgrade ncnn, or use the model's .pth or .onnx file."
            )
        if self._net.load_param_mem(text):
            raise EusrError(f"ncnn cannot read {path}. Download it again.")

    def _probe_sizes(self) -> None:
        """Set the sizes from the feature maps of one run. An invalid size can crash ncnn."""
        image = make_gray_image(_PROBE_SIZE, _PROBE_SIZE)
        with self._make_extractor(image) as extractor:
            shapes = [_extract_blob(extractor, blob.name).shape for blob in self._net.blobs()]
        self.scale = infer_scale(image, self.infer(image))
        shapes = [shape for shape in shapes if len(shape) == 3 and shape[1] == shape[2] > 1]
        strides = [_PROBE_SIZE // size for *_, size in shapes if _PROBE_SIZE % size == 0]
        self.grid = self.size_multiple = max(strides)
        self.tile_size = math.isqrt(
            TILE_BYTES * _PROBE_SIZE**2 // (4 * max(map(math.prod, shapes)))
        )

    def _make_extractor(self, image: np.ndarray) -> Any:
        planes = np.ascontiguousarray(image.transpose(2, 0, 1))
        extractor = self._net.create_extractor()
        extractor.input(self._input, self._ncnn.Mat(planes).clone())  # A Mat only borrows an array.
        return extractor

    def infer(self, image: np.ndarray) -> np.ndarray:
        with self._make_extractor(image) as extractor:
            return np.moveaxis(_extract_blob(extractor, self._output), 0, -1)


def _extract_blob(extractor: Any, blob: str) -> np.ndarray:
    status, values = extractor.extract(blob)
    if status or values.empty():
        raise RuntimeError(f"ncnn could not compute its blob {blob}")
    return np.asarray(values)


def _load_weights(ncnn: ModuleType, net: Any, content: bytes) -> bool:
    """Load `content` and return whether it was used exactly. ncnn accepts any longer file."""
    stream, read_sizes = io.BytesIO(content), []

    class Reader(ncnn.DataReader):  # type: ignore[name-defined]
        def read(self, buffer: object, size: int) -> int:
            read_sizes.append(size)
            chunk = stream.read(size)
            ctypes.memmove(_get_capsule_address(buffer, None), chunk, len(chunk))
            return len(chunk)

    return not net.load_model(Reader()) and sum(read_sizes) == len(content)
