"""Loads the kernels' machine code, and calls it on NumPy arrays.

Numba takes seconds to compile the kernels, and about one second to import and to load its own
cache. So the package includes their portable bitcode, which LLVM translates for this processor
once. Numba runs only if the kernels' source differs from that of the bundled bitcode.
"""

import contextlib
import ctypes
import functools
import multiprocessing
import os
import threading
from collections.abc import Callable
from pathlib import Path

import llvmlite
import numpy as np
import platformdirs
from llvmlite import binding as llvm

from eusr_tf.errors import EusrError
from eusr_tf.storage.digests import compute_digest
from eusr_tf.storage.files import open_atomically
from eusr_tf.winograd import target

_SOURCE_DIRECTORY = Path(__file__).parent
BUNDLED_DIRECTORY = _SOURCE_DIRECTORY / "bundled"
_COMPILED_MODULES = ("compiler", "kernels", "matmul", "simd", "transforms")
_DIGEST_LENGTH = 64
_load_lock = threading.Lock()


def call_kernel(name: str, *arguments: np.ndarray | int | None) -> None:
    """Call the function `name` of `kernels`, without the GIL. None is a null pointer."""
    words = [_get_address(value) if isinstance(value, np.ndarray) else value for value in arguments]
    _get_function(name, len(words))(*words)


def _get_address(array: np.ndarray) -> int:
    if array.dtype != np.float32 or not array.flags.c_contiguous:
        raise ValueError(f"Expected a C-contiguous float32 array: {array.dtype}, {array.strides}.")
    return array.ctypes.data


@functools.cache
def _get_function(name: str, parameter_count: int) -> Callable[..., None]:
    with _load_lock:
        address = load_engine().get_function_address(name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * parameter_count)(address)


@functools.cache
def load_engine() -> llvm.ExecutionEngine:
    """Return the engine that owns the machine code of all the kernels."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.create_target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(_load_object_code()))
    engine.finalize_object()
    return engine


def get_bitcode_path(lanes: int) -> Path:
    """Return the path of the bundled bitcode for `lanes`. It exists if the bitcode is current."""
    sources = [(_SOURCE_DIRECTORY / f"{name}.py").read_text("utf-8") for name in _COMPILED_MODULES]
    return BUNDLED_DIRECTORY / f"kernels-{lanes}-{compute_digest(''.join(sources), 16)}.bc"


def _load_object_code() -> bytes:
    """Return the kernels' object file. A cache file starts with the digest of its remainder."""
    bitcode_path = get_bitcode_path(target.LANES)
    machine = llvm.get_process_triple(), target.CPU_NAME, target.CPU_FEATURES, llvmlite.__version__
    # Machine code stays out of EUSR_CACHE, which several users may share.
    directory = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_path("eusr_tf_kernels")
    cache_path = Path(directory, f"{bitcode_path.stem}-{compute_digest(repr(machine), 16)}.bin")
    with contextlib.suppress(OSError):
        content = cache_path.read_bytes()
        digest, object_code = content[:_DIGEST_LENGTH], content[_DIGEST_LENGTH:]
        if digest == compute_digest(object_code).encode():
            return object_code
    module = llvm.parse_bitcode(
        bitcode_path.read_bytes() if bitcode_path.exists() else _compile_bitcode(target.LANES)
    )
    target_machine = target.create_target_machine()
    module.triple, module.data_layout = target_machine.triple, str(target_machine.target_data)
    object_code = target_machine.emit_object(module)
    with contextlib.suppress(EusrError), open_atomically(cache_path) as file:
        file.write(compute_digest(object_code).encode() + object_code)
    return object_code


def _compile_bitcode(lanes: int) -> bytes:
    """Return the kernels' bitcode. A process can compile for one value of `lanes` only."""
    target.LANES = lanes
    from eusr_tf.winograd.compiler import compile_kernels

    return compile_kernels()


def update_bundled_bitcode() -> list[Path]:
    """Compile the bundled bitcode that is not current, and return the paths of all of it."""
    paths = [get_bitcode_path(lanes) for lanes in target.SUPPORTED_LANES]
    for lanes, path in zip(target.SUPPORTED_LANES, paths, strict=True):
        if not path.exists():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                bitcode = pool.apply(_compile_bitcode, [lanes])
            with open_atomically(path) as file:
                file.write(bitcode)
    return paths
