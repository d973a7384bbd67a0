"""eusr export"""

import dataclasses
import importlib.util
import os
import sys
from pathlib import Path
from typing import Literal, NamedTuple

from eusr_tf.cli.shared_flags import define_perception_flag, define_plugin_flag
from eusr_tf.config import ModelConfig, get_default_scale
from eusr_tf.errors import EusrError
from eusr_tf.settings import check_fields, define_setting, to_text
from eusr_tf.startup import import_tensorflow
from eusr_tf.storage.files import check_writable, is_stream
from eusr_tf.storage.outputs import check_output


class _Format(NamedTuple):
    suffixes: tuple[str, ...]  # Those of --output that select this format.
    modules: tuple[str, ...] = ()  # Those of the extra that has the format's name.


_FORMATS = {
    "saved_model": _Format(()),
    "litert": _Format((".tflite",), ("ai_edge_litert",)),
    "onnx": _Format((".onnx",), ("tf2onnx", "onnxruntime")),
    "ncnn": _Format((".param", ".bin"), ("ncnn",)),
    "safetensors": _Format((".safetensors",)),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Writes a generator for another runtime, for any image size, and checks it against Keras."""

    model: str | None = define_setting(
        None,
        "The model to export: a bundled name (by default photo), a run directory, a .npz or .keras "
        "file, the .safetensors or .pth file of an srvgg or rrdb, or hf://OWNER/REPOSITORY/FILE.",
    )
    format: Literal["saved_model", "litert", "onnx", "ncnn", "safetensors"] | None = define_setting(
        None,
        "The format to write. By default that of the suffix of --output, or else saved_model. "
        "litert, onnx and ncnn each need the extra of that name. safetensors is for srvgg and "
        "rrdb.",
    )
    output: Path | None = define_setting(
        None,
        "The file to write, or the directory for a SavedModel. ncnn writes a .param and a .bin "
        "file with this name.",
    )
    overwrite: bool = define_setting(
        False, "Replace an existing output file. A directory is never replaced."
    )
    scale: int | None = define_setting(
        None, "The scale to export, for a model that has several. By default 4."
    )
    perception: float | None = define_perception_flag()
    plugin: tuple[str, ...] = define_plugin_flag()


def run(options: Options) -> None:
    """Validate `options` and export the model."""
    check_fields(options)
    if options.output is None:
        raise EusrError("--output is missing. Name the file to write, as in --output=eusr.onnx.")
    format_name = _resolve_format(options.format, options.output)
    paths = _list_output_paths(format_name, options.output)
    for path in paths:
        _check_path(path, format_name, options.overwrite)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The converters would take the GPU's memory.
    from eusr_tf.model_io.loading import load_model_file

    model_file = load_model_file(options.model, options.perception, options.plugin)
    for path in paths if options.overwrite else ():
        check_output(path, "output", overwrite=True, inputs=[Path(model_file.source)])
    scale = get_default_scale(model_file.config.scales) if options.scale is None else options.scale
    _check_model(model_file.config, scale, format_name)
    import_tensorflow()
    from eusr_tf.export.exporter import export_model

    branch = model_file.with_scales((scale,))
    max_error = export_model(branch, format_name, paths, replace=options.overwrite)
    print(
        f"Wrote {' and '.join(map(str, paths))}. Its output is within {max_error:.2g} of Keras's, "
        "on a scale of 0 to 255.",
        file=sys.stderr if is_stream(options.output) else sys.stdout,
    )


def _resolve_format(format_name: str | None, output: Path) -> str:
    """Return `format_name` or the format that `output` implies, if its extra is installed."""
    suffix = output.suffix.lower()
    implied_name = next((name for name in _FORMATS if suffix in _FORMATS[name].suffixes), None)
    format_name = format_name or implied_name or "saved_model"
    if not all(importlib.util.find_spec(module) for module in _FORMATS[format_name].modules):
        raise EusrError(
            f"--format={format_name} needs an extra. "
            f'In the clone, run: pip install ".[{format_name}]"'
        )
    if format_name in ("saved_model", "ncnn") and is_stream(output):
        raise EusrError(f"--format={format_name} writes several files. Give a path as --output.")
    return format_name


def _list_output_paths(format_name: str, output: Path) -> list[Path]:
    if format_name != "ncnn":
        return [output]
    suffixes = _FORMATS["ncnn"].suffixes
    stem = output.with_suffix("") if output.suffix.lower() in suffixes else output
    return [Path(f"{stem}{suffix}") for suffix in suffixes]


def _check_path(path: Path, format_name: str, overwrite: bool) -> None:
    if format_name != "saved_model":
        check_output(path, "output", overwrite=overwrite)
    elif os.path.lexists(path):
        raise EusrError(f"--output: {path} already exists. Remove it, or choose another name.")
    else:
        check_writable(path, "--output", directory=True)


def _check_model(config: ModelConfig, scale: int, format_name: str) -> None:
    if scale not in config.scales:
        raise EusrError(
            f"--scale={scale}: this model has no such branch. Use {to_text(config.scales)}."
        )
    is_spandrel_network = config.name in ("srvgg", "rrdb") and "growth" not in config.arguments
    if format_name == "safetensors" and not is_spandrel_network:
        raise EusrError(
            "--format=safetensors is for srvgg, and rrdb with growth=32, which spandrel loads. "
            f"This model is {config.model}. Use --format=onnx or ncnn."
        )
