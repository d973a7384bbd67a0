"""Encodes a traced `Program` as ncnn's .param text and .bin weights.

A .param line has a layer's type, name, input and output counts, blob names and ID=VALUE settings.
The IDs are those of ncnn's docs/developer-guide/operators.md.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from eusr_tf.errors import EusrError
from eusr_tf.program import graph
from eusr_tf.storage.archive import Arrays

_MAGIC = "7767517"
_INPUT_BLOB, _OUTPUT_BLOB = "data", "output"  # Upscayl requires these names.
_FLOAT32_TAG = np.zeros(1)  # It precedes a convolution's kernel.
_HEIGHT_AXIS, _WIDTH_AXIS = 1, 2


class _Layer(NamedTuple):
    type_name: str
    inputs: Sequence[str]
    output: str
    settings: str


def encode_program(program: graph.Program, weights: Arrays, unshuffle: int) -> tuple[str, bytes]:
    """Return the .param text and .bin bytes of `program`, for planar RGB of 0 to 1.

    An `unshuffle` above 1 adds `tf.nn.space_to_depth` by that factor before the program.
    """
    encoder = _Encoder(weights)
    # A 1x1 convolution: ncnn crashes if an in-place layer gets a Mat that borrows its data.
    blob = encoder.add_layer(
        "Convolution", [_INPUT_BLOB], "0=3 1=1 6=9", _FLOAT32_TAG, 255 * np.eye(3)
    )
    blobs = [encoder.add_layer("Reorg", [blob], f"0={unshuffle} 1=1") if unshuffle > 1 else blob]
    for operation in program.operations:
        blobs.append(encoder.add_operation(operation, [blobs[i] for i in operation.inputs]))
    encoder.add_affine(blobs[-1], 1 / 255, 0)
    encoder.layers[-1] = encoder.layers[-1]._replace(output=_OUTPUT_BLOB)
    return _format_param(encoder.layers), b"".join(encoder.chunks)


class _Encoder:
    """Collects ncnn layers and their weights. Each `add_` method returns its output blob."""

    def __init__(self, weights: Arrays) -> None:
        self.weights = weights
        self.layers = [_Layer("Input", [], _INPUT_BLOB, "")]
        self.chunks: list[bytes] = []

    def add_layer(
        self, type_name: str, inputs: Sequence[str], settings: str, *arrays: np.ndarray
    ) -> str:
        self.layers.append(_Layer(type_name, inputs, f"blob{len(self.layers)}", settings))
        self.chunks += [array.astype("<f4").tobytes() for array in arrays]
        return self.layers[-1].output

    def add_operation(self, operation: graph.Operation, inputs: list[str]) -> str:
        channels = operation.channels
        match operation:
            case graph.Conv(size=size):
                kernel = graph.get_array(operation.kernel, self.weights).transpose(3, 2, 0, 1)
                bias = graph.get_channel_vector(operation.bias, self.weights, channels)
                settings = f"0={channels} 1={size} 4={size // 2} 5=1 6={kernel.size}"
                return self.add_layer("Convolution", inputs, settings, _FLOAT32_TAG, kernel, bias)
            case graph.LeakyRelu():
                slopes = graph.get_array(operation.slope, self.weights).ravel()
                if slopes.size == 1:
                    return self.add_layer("ReLU", inputs, f"0={slopes[0]:.7e}")
                return self.add_layer("PReLU", inputs, f"0={channels}", slopes)
            case graph.Affine():
                return self.add_affine(inputs[0], operation.gain, operation.offset)
            case graph.Add():
                return self.add_layer("BinaryOp", inputs, "0=0")
            case graph.Concat():
                return self.add_layer("Concat", inputs, "0=0")
            case graph.Pad(rows=rows, columns=columns, mode="edge"):
                settings = f"0={rows} 1={rows} 2={columns} 3={columns} 4=1"
                return self.add_layer("Padding", inputs, settings)
            case graph.Pad(rows=rows, columns=columns, mode="symmetric"):
                blob = self._add_symmetric_padding(inputs[0], _HEIGHT_AXIS, rows)
                return self._add_symmetric_padding(blob, _WIDTH_AXIS, columns)
            case graph.Crop(rows=rows, columns=columns):
                settings = f"-23309=2,{rows},{columns} -23310=2,{-rows},{-columns} -23311=2,1,2"
                return self.add_layer("Crop", inputs, settings)
            case graph.DepthToSpace(factor=factor):
                return self.add_layer("PixelShuffle", inputs, f"0={factor} 1=1")
        raise EusrError(f"`format=ncnn` cannot convert {type(operation).__name__}. Use onnx.")

    def add_affine(self, blob: str, gain: graph.Parameter, offset: graph.Parameter) -> str:
        gains, offsets = np.broadcast_arrays(np.ravel(gain), np.ravel(offset))
        if gains.size == 1 and offsets[0] == 0:
            return self.add_layer("BinaryOp", [blob], f"0=2 1=1 2={gains[0]:.7e}")
        if gains.size == 1:
            blob = self.add_affine(blob, gain, 0)
            return self.add_layer("BinaryOp", [blob], f"0=0 1=1 2={offsets[0]:.7e}")
        return self.add_layer("Scale", [blob], f"0={gains.size} 1=1", gains, offsets)

    def _add_symmetric_padding(self, blob: str, axis: int, padding: int) -> str:
        """Add one line to each end at a time: ncnn's own reflection omits the edge pixel."""
        for step in range(padding):
            first, last = (
                self.add_layer("Crop", [blob], f"-23309=1,{i} -23310=1,{i + 1} -23311=1,{axis}")
                for i in (2 * step, -2 * step - 1)
            )
            blob = self.add_layer("Concat", [first, blob, last], f"0={axis}")
        return blob


def _format_param(layers: list[_Layer]) -> str:
    """Return the .param text. ncnn allows one consumer per blob, so others get a Split layer."""
    use_counts = collections.Counter(blob for layer in layers for blob in layer.inputs)
    unused_copies: dict[str, list[str]] = {}
    lines: list[str] = []
    blob_count = len(layers)

    def append_line(type_name: str, inputs: list[str], outputs: list[str], settings: str) -> None:
        words = [type_name, f"layer{len(lines)}", len(inputs), len(outputs), *inputs, *outputs]
        lines.append(" ".join(map(str, [*words, settings])).rstrip())

    for type_name, inputs, output, settings in layers:
        append_line(type_name, [unused_copies[blob].pop() for blob in inputs], [output], settings)
        unused_copies[output] = [output]
        if use_counts[output] > 1:
            unused_copies[output] = [f"{output}_{i}" for i in range(use_counts[output])]
            append_line("Split", [output], unused_copies[output], "")
            blob_count += use_counts[output]
    return "\n".join([_MAGIC, f"{len(lines)} {blob_count}", *lines, ""])
