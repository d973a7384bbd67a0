"""Runs an .onnx file through ONNX Runtime."""

import math
from pathlib import Path

import numpy as np

from eusr_tf.errors import EusrError
from eusr_tf.inference.backends.external import ExternalBackend, infer_scale, make_gray_image
from eusr_tf.model_io.extras import get_first_line, import_extra
from eusr_tf.parallel import CORES

_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


class OnnxBackend(ExternalBackend):
    """The model takes NCHW of 0 to 1, or NHWC of 0 to 255 if eusr_tf 0.7 or earlier exported it."""

    def __init__(self, files: tuple[Path, ...]) -> None:
        super().__init__(files)
        runtime = import_extra("onnxruntime", "onnx", self.source)
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # Its errors are also raised, and the probe expects some.
        options.intra_op_num_threads = CORES  # Its default ignores the process's CPU affinity.
        try:
            self._session = runtime.InferenceSession(
                self.source, options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:  # Its exceptions have no other base class.
            raise EusrError(
                f"ONNX Runtime cannot open {self.source} ({get_first_line(error)}). If it has an "
                "unknown architecture, upgrade onnxruntime or use the model's .pth file."
            ) from error
        self._validate_input()
        self._probe_sizes()

    def _validate_input(self) -> None:
        inputs = self._session.get_inputs()
        if len(inputs) != 1:
            raise self.make_unsupported_error(f"it has {len(inputs)} inputs")
        self._input = inputs[0]
        sizes = [size if isinstance(size, int) else None for size in self._input.shape]
        self._is_nhwc = self._input.name == "lr" and sizes[1:] == [None, None, 3]
        if self._is_nhwc:
            self.max_value = 255
        elif len(sizes) != 4 or sizes[1] not in (3, None) or sizes[3] == 3:
            reason = f"its input is {self._input.shape}, not NCHW of 3 channels"
            raise self.make_unsupported_error(reason)
        elif any(sizes[2:]):
            reason = f"it takes only {sizes[3]}x{sizes[2]} pixels, having no dynamic axes"
            raise self.make_unsupported_error(reason)
        if self._input.type not in _DTYPES:
            raise self.make_unsupported_error(f"its input is a {self._input.type}, not a float")

    def _probe_sizes(self) -> None:
        """Set `scale`, and `size_multiple` to the least size whose odd multiples are accepted."""
        for multiple in (1, 2, 4, 8, 16, 32, 64):
            odd_count = 16 // multiple | 1
            image = make_gray_image(odd_count * multiple, (odd_count + 2) * multiple)
            try:
                self.scale = infer_scale(image, self.infer(image))
            except RuntimeError as error:
                reason = get_first_line(error)
            else:
                self.size_multiple, self.grid = multiple, math.lcm(multiple, self.grid)
                return
        raise self.make_unsupported_error(reason)

    def infer(self, image: np.ndarray) -> np.ndarray:
        batch = (image if self._is_nhwc else image.transpose(2, 0, 1))[None]
        feed = {self._input.name: np.ascontiguousarray(batch, _DTYPES[self._input.type])}
        try:
            sr = self._session.run(None, feed)[0][0].astype(np.float32, copy=False)
            return sr if self._is_nhwc else np.moveaxis(sr, 0, -1)
        except Exception as error:
            raise RuntimeError(error) from error
