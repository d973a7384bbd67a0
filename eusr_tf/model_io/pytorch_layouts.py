"""Converts between the srvgg and rrdb generators and their PyTorch state dicts."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from eusr_tf.config import ModelConfig
from eusr_tf.errors import EusrError
from eusr_tf.model_io.model_file import ModelFile
from eusr_tf.storage.archive import Arrays


class _RrdbLayout(NamedTuple):
    """The names of RRDBNet's layers in one code base, as format strings."""

    first: str
    dense: str
    trunk: str
    up: str
    hr: str
    last: str


_REAL_ESRGAN = _RrdbLayout(
    "conv_first",
    "body.{block}.rdb{dense}.conv{conv}",
    "conv_body",
    "conv_up{up}",
    "conv_hr",
    "conv_last",
)
_BSRGAN = _RrdbLayout(
    "conv_first",
    "RRDB_trunk.{block}.RDB{dense}.conv{conv}",
    "trunk_conv",
    "upconv{up}",
    "HRconv",
    "conv_last",
)
_ESRGAN = _RrdbLayout(
    "model.0",
    "model.1.sub.{block}.RDB{dense}.conv{conv}.0",
    "model.1.sub.{blocks}",
    "model.{index}",
    "model.{index}",
    "model.{index}",
)


class _Weight(NamedTuple):
    """A weight's name in a generator file, and its name and shape in a state dict."""

    name: str
    pytorch_name: str
    pytorch_shape: tuple[int, ...]


def from_state_dict(state_dict: Arrays, source: str) -> ModelFile | None:
    """Return the srvgg or rrdb generator in `state_dict`, or None for any other network.

    Every name and shape must match, so that a variant such as ESRGAN+ is never run as the original.
    """
    shapes = {name: value.shape for name, value in state_dict.items()}
    for layout in (None, _REAL_ESRGAN, _BSRGAN, _ESRGAN):
        try:
            config = _infer_rrdb_config(shapes, layout) if layout else _infer_srvgg_config(shapes)
        except LookupError, EusrError:
            continue
        table = list(_iter_weights(config, layout or _REAL_ESRGAN))
        if shapes == {weight.pytorch_name: weight.pytorch_shape for weight in table}:
            weights = {
                name: _to_keras_layout(state_dict[pytorch_name], name, config)
                for name, pytorch_name, _ in table
            }
            return ModelFile(config, weights, source=source).validate_weights()
    return None


def to_state_dict(model_file: ModelFile) -> Arrays:
    """Return the float32 weights of an srvgg or rrdb `model_file`, with Real-ESRGAN's names."""
    state_dict = {}
    for name, pytorch_name, shape in _iter_weights(model_file.config, _REAL_ESRGAN):
        # The position in PyTorch's array of each element of the Keras array.
        positions = np.arange(math.prod(shape)).reshape(shape)
        state_dict[pytorch_name] = np.empty(shape, np.float32)
        indices = _to_keras_layout(positions, name, model_file.config)
        np.put(state_dict[pytorch_name], indices, model_file.weights[name])
    return state_dict


def _to_keras_layout(array: np.ndarray, name: str, config: ModelConfig) -> np.ndarray:
    """Return PyTorch's `array` for the weight `name`, in the axis and channel order of Keras."""
    if name.endswith("/alpha"):
        return array.reshape(1, 1, -1)
    if array.ndim == 4:
        array = array.transpose(2, 3, 1, 0)
    # PyTorch's pixel shuffle orders channels by color and then position; TensorFlow's the reverse.
    if config.name == "srvgg" and name.startswith("last/"):
        array = array.reshape(*array.shape[:-1], 3, -1).swapaxes(-1, -2).reshape(array.shape)
    elif name == "first/kernel":
        array = array.reshape(3, 3, 3, -1, config.filters).swapaxes(2, 3).reshape(array.shape)
    return np.ascontiguousarray(array)


def _infer_srvgg_config(shapes: dict[str, tuple[int, ...]]) -> ModelConfig:
    blocks = len(shapes) // 3 - 1  # Each hidden layer has a kernel, a bias and a slope.
    scale = math.isqrt(shapes[f"body.{2 * blocks + 2}.bias"][0] // 3)
    return ModelConfig("srvgg", (scale,), shapes["body.0.weight"][0], blocks)


def _infer_rrdb_config(shapes: dict[str, tuple[int, ...]], layout: _RrdbLayout) -> ModelConfig:
    first_shape = shapes[f"{layout.first}.weight"]
    growth = shapes[layout.dense.format(block=0, dense=1, conv=1) + ".weight"][0]
    dense_count = sum(bool(re.search(r"\.rdb\d\.", name.lower())) for name in shapes)
    up_count = (len(shapes) - dense_count) // 2 - 4  # The others are first, trunk, hr and last.
    unshuffle = {3: 1, 12: 2, 48: 4}[first_shape[1]]
    model = f"rrdb(growth={growth}, unshuffle={unshuffle})"
    return ModelConfig(model, (2**up_count // unshuffle,), first_shape[0], dense_count // 30)


def _iter_weights(config: ModelConfig, layout: _RrdbLayout) -> Iterator[_Weight]:
    """Yield each weight of the generator of `config`. `layout` applies to rrdb."""
    filters, (scale,) = config.filters, config.scales
    if config.name == "srvgg":
        for i in range(config.blocks + 1):
            yield from _iter_conv(f"conv{i}", f"body.{2 * i}", filters if i else 3, filters)
            yield _Weight(f"prelu{i}/alpha", f"body.{2 * i + 1}.weight", (filters,))
        yield from _iter_conv("last", f"body.{2 * config.blocks + 2}", filters, 3 * scale**2)
        return
    growth, unshuffle = config.arguments.get("growth", 32), config.arguments.get("unshuffle", 1)
    yield from _iter_conv("first", layout.first, 3 * unshuffle**2, filters)
    for block, dense, conv in np.ndindex(config.blocks, 3, 5):
        yield from _iter_conv(
            f"block{block}_dense{dense}_conv{conv}",
            layout.dense.format(block=block, dense=dense + 1, conv=conv + 1),
            filters + conv * growth,
            growth if conv < 4 else filters,
        )
    yield from _iter_conv("trunk", layout.trunk.format(blocks=config.blocks), filters, filters)
    up_count = (scale * unshuffle).bit_length() - 1
    for i in range(up_count):
        yield from _iter_conv(
            f"up{i}", layout.up.format(up=i + 1, index=3 * i + 3), filters, filters
        )
    yield from _iter_conv("hr", layout.hr.format(index=3 * up_count + 2), filters, filters)
    yield from _iter_conv("last", layout.last.format(index=3 * up_count + 4), filters, 3)


def _iter_conv(name: str, pytorch_name: str, inputs: int, outputs: int) -> Iterator[_Weight]:
    """Yield the kernel and bias of a 3x3 convolution from `inputs` to `outputs` channels."""
    yield _Weight(f"{name}/kernel", f"{pytorch_name}.weight", (outputs, inputs, 3, 3))
    yield _Weight(f"{name}/bias", f"{pytorch_name}.bias", (outputs,))
