"""One writer for each export format. Each returns a function that runs the file that it wrote."""

import logging
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.numpy
import tensorflow as tf

from eusr_tf.errors import EusrError
from eusr_tf.export.ncnn import encode_program
from eusr_tf.inference.backends import open_external_backend
from eusr_tf.model_io.extras import get_first_line, import_extra
from eusr_tf.model_io.keras_model import get_named_variables, restore_generator
from eusr_tf.model_io.model_file import ModelFile
from eusr_tf.model_io.pytorch_layouts import from_state_dict, to_state_dict
from eusr_tf.models.base import get_scale_argument
from eusr_tf.models.rrdb import RRDBNet
from eusr_tf.program.tracing import trace_program

type Runner = Callable[[np.ndarray], np.ndarray]  # Takes and returns what `Network.serve` does.

_NHWC_INPUT = tf.TensorSpec([None, None, None, 3], tf.float32, name="lr")
_NCHW_INPUT = tf.TensorSpec([None, 3, None, None], tf.float32, name="lr")
_ONNX_OPSET = 15


class Network:
    """The Keras model of a single-scale `model_file`."""

    size_multiple = 1  # A writer sets this if its file restricts the input's height and width.

    def __init__(self, model_file: ModelFile) -> None:
        self.model_file, self.generator = model_file, restore_generator(model_file)
        (self.scale,) = model_file.config.scales

    def serve(self, lr: tf.Tensor) -> tf.Tensor:
        """Upscale `lr`, float32 NHWC RGB of 0 to 255, and clip the output to that range."""
        sr = self.generator(lr, **get_scale_argument(self.generator, self.scale))
        return tf.clip_by_value(sr, 0, 255)


def write_saved_model(network: Network, path: Path) -> Runner:
    module = tf.Module()
    module.weights = [weight.value for weight in network.generator.weights]
    module.serve = tf.function(network.serve, input_signature=[_NHWC_INPUT], autograph=False)
    tf.saved_model.save(module, str(path), signatures=module.serve)
    loaded = tf.saved_model.load(str(path))
    return lambda lr: loaded.serve(lr).numpy()


def write_litert(network: Network, path: Path) -> Runner:
    from ai_edge_litert.interpreter import Interpreter

    saved_model_path = Path(f"{path}.saved_model")
    write_saved_model(network, saved_model_path)
    try:
        content = tf.lite.TFLiteConverter.from_saved_model(str(saved_model_path)).convert()
    except Exception as error:  # `ConverterError` is not public.
        names = re.findall(r"'tf\.(\w+)' op is neither", str(error))
        raise _make_operation_error("litert", names or [get_first_line(error)]) from error
    path.write_bytes(content)

    def run_model(lr: np.ndarray) -> np.ndarray:
        (sr,) = Interpreter(model_content=content).get_signature_runner()(lr=lr).values()
        return sr

    return run_model


def write_onnx(network: Network, path: Path) -> Runner:
    import_extra("onnxruntime", "onnx", path.name)  # Before tf2onnx imports it with telemetry.
    import onnx
    import tf2onnx

    @tf.function(autograph=False)
    def serve_nchw(lr: tf.Tensor) -> dict[str, tf.Tensor]:
        sr = network.serve(tf.transpose(lr, [0, 2, 3, 1]) * 255)
        return {"sr": tf.transpose(sr / 255, [0, 3, 1, 2])}

    # tf2onnx logs an operation that it cannot convert, and leaves it in the graph.
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    model, _ = tf2onnx.convert.from_function(serve_nchw, [_NCHW_INPUT], opset=_ONNX_OPSET)
    names = [node.op_type for node in model.graph.node]
    if unknown_names := [name for name in names if not onnx.defs.has(name, _ONNX_OPSET)]:
        raise _make_operation_error("onnx", unknown_names)
    onnx_path = Path(f"{path}.onnx")  # The backend is selected by the suffix.
    for output_path in (path, onnx_path):
        output_path.write_bytes(model.SerializeToString())
    return _open_runner(onnx_path)


def write_ncnn(network: Network, param_path: Path, bin_path: Path) -> Runner:
    model_file, generator, scale = network.model_file, network.generator, network.scale
    unshuffle = generator.unshuffle if model_file.config.name == "rrdb" else 1
    if unshuffle > 1:  # After the unshuffle, the operations are those of a larger scale.
        scale, network.size_multiple = scale * unshuffle, 4
        generator = RRDBNet(generator.filters, generator.blocks, (scale,), generator.growth)
    program = trace_program(generator, scale, get_named_variables(generator))
    if program is None:
        raise EusrError(
            f"`format=ncnn` cannot convert {model_file.config.name}. It supports 3x3 and 5x5 "
            "convolutions of stride 1, ReLU, leaky ReLU, PReLU, sums, concatenation and pixel "
            "shuffle, as in compact, eusr, srvgg and rrdb. Use `format=onnx`."
        )
    param_text, weight_bytes = encode_program(program, model_file.weights, unshuffle)
    param_path.write_text(param_text, newline="\n")
    for path in (bin_path, param_path.with_suffix(".bin")):  # The backend needs them together.
        path.write_bytes(weight_bytes)
    return _open_runner(param_path)


def write_safetensors(network: Network, path: Path) -> Runner:
    content = safetensors.numpy.save(to_state_dict(network.model_file), {"format": "pt"})
    path.write_bytes(content)
    model_file = from_state_dict(safetensors.numpy.load(content), path.name)
    assert model_file
    return Network(model_file).serve


def _open_runner(path: Path) -> Runner:
    """Return a `Runner` for the file `path`, through the backend that `eusr upscale` uses."""
    backend = open_external_backend(path)
    return lambda lr: backend.run(lr[0])[None].clip(0, 255)


def _make_operation_error(format_name: str, names: list[str]) -> EusrError:
    hint = " (for a GELU, pass approximate=True)" if "Erfc" in names else ""
    return EusrError(
        f"`format={format_name}` cannot convert this network's operation "
        f"{', '.join(sorted(set(names)))}. Replace that operation{hint}, or use "
        "`format=saved_model`."
    )


WRITERS: dict[str, Callable[..., Runner]] = {
    "saved_model": write_saved_model,
    "litert": write_litert,
    "onnx": write_onnx,
    "ncnn": write_ncnn,
    "safetensors": write_safetensors,
}
