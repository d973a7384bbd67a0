"""Stores the programs of built-in generators, so that later processes need not import TensorFlow.

A file's name is a digest of the generator's config, the package's version and the source code that
defines and traces the networks. An edited network therefore never finds a stale program.
"""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path

from eusr_tf import __version__
from eusr_tf.config import GENERATORS, ModelConfig
from eusr_tf.errors import EusrError
from eusr_tf.program.graph import Program
from eusr_tf.storage.digests import compute_digest
from eusr_tf.storage.downloads import get_cache_directory
from eusr_tf.storage.files import write_text

BUNDLED_DIRECTORY = Path(__file__).parent / "bundled"
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_SOURCE_PATTERNS = ("config.py", "models/**/*.py", "program/graph.py", "program/tracing.py")


def get_program_name(config: ModelConfig) -> str:
    """Return the file name of the program for `config`, a built-in generator with one scale."""
    paths = [path for p in _SOURCE_PATTERNS for path in sorted(_PACKAGE_DIRECTORY.glob(p))]
    sources = [path.read_text("utf-8") for path in paths]
    digest = compute_digest(repr((__version__, config.to_header(), sources)), 16)
    return f"{config.name}-{digest}.json"


def get_cache_path(config: ModelConfig) -> Path:
    """Return the path of the program for `config` in EUSR_CACHE."""
    return get_cache_directory() / "programs" / get_program_name(config)


def load_program(config: ModelConfig, trace: Callable[[], Program | None]) -> Program | None:
    """Return the stored program for `config`, or call `trace` and store its result.

    Nothing is read or stored for a plugin, or if the networks' classes are already imported and
    may have been modified in memory.
    """
    if config.name not in GENERATORS or "eusr_tf.models" in sys.modules:
        return trace()
    cache_path = get_cache_path(config)
    for path in (BUNDLED_DIRECTORY / cache_path.name, cache_path):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # Absent or corrupt.
            return Program.from_json(path.read_text("utf-8"))
    if program := trace():
        with contextlib.suppress(OSError, EusrError):  # The cache may be read-only.
            get_cache_directory().mkdir(0o700, parents=True, exist_ok=True)
            write_text(cache_path, program.to_json())
    return program
