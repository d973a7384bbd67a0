"""The processor that the kernels are compiled for, and its vector width."""

import os

from llvmlite import binding as llvm

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

# As in Numba, NUMBA_CPU_NAME=generic selects portable code.
IS_GENERIC = os.environ.get("NUMBA_CPU_NAME") == "generic"
CPU_NAME = "generic" if IS_GENERIC else llvm.get_host_cpu_name()
CPU_FEATURES = "" if IS_GENERIC else llvm.get_host_cpu_features().flatten()

SUPPORTED_LANES = (8, 16)
LANES = 16 if "+avx512f" in CPU_FEATURES else 8  # Float32 values per vector.


def create_target_machine() -> llvm.TargetMachine:
    """Return LLVM's code generator for this process."""
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"  # As Numba's JIT has it.
    return target.create_target_machine(CPU_NAME, CPU_FEATURES, opt=3, reloc=relocation, jit=True)
