"""Updates the generated files in the package: python -m eusr_tf.program

They are the programs of the bundled models and the bitcode of the Winograd kernels.
"""

import dataclasses
from pathlib import Path

from eusr_tf.config import ModelConfig
from eusr_tf.model_io.model_file import BUNDLED, read_model
from eusr_tf.program import cache
from eusr_tf.program.graph import Program
from eusr_tf.startup import import_tensorflow
from eusr_tf.storage.files import write_text
from eusr_tf.winograd import native


def list_bundled_configs() -> dict[Path, ModelConfig]:
    """Return the config of each branch of each bundled model, by the path of its program."""
    configs = [
        dataclasses.replace(model_file.config, scales=(scale,))
        for model_file in map(read_model, BUNDLED)
        for scale in model_file.config.scales
    ]
    return {cache.BUNDLED_DIRECTORY / cache.get_program_name(config): config for config in configs}


def trace_config(config: ModelConfig) -> Program:
    """Return the program of the generator that `config` describes."""
    import_tensorflow()
    from eusr_tf.model_io.keras_model import build_generator, get_named_variables
    from eusr_tf.program.tracing import trace_program

    generator = build_generator(config)
    program = trace_program(generator, config.scales[0], get_named_variables(generator))
    if program is None:
        raise ValueError(f"{config} uses an operation that eusr_tf.program.tracing lacks.")
    return program


def main() -> None:
    configs = list_bundled_configs()
    for path, config in configs.items():
        if not path.exists():
            write_text(path, trace_config(config).to_json())
    current_paths = [*configs, *native.update_bundled_bitcode()]
    for path in (*cache.BUNDLED_DIRECTORY.iterdir(), *native.BUNDLED_DIRECTORY.iterdir()):
        if path not in current_paths:
            path.unlink()
    print(*current_paths, sep="\n")


if __name__ == "__main__":
    main()
