"""Compiles the kernels with Numba into LLVM bitcode that calls neither Numba nor Python."""

import inspect

import numba
from llvmlite import binding as llvm

from eusr_tf.winograd import kernels, simd, target


def compile_kernels() -> bytes:
    """Return an optimized module with one C function for each of `kernels.ENTRY_POINTS`."""
    module = llvm.parse_assembly("")
    for function in kernels.ENTRY_POINTS:
        parameter_types = [
            numba.intp if parameter.annotation is int else simd.POINTER
            for parameter in inspect.signature(function).parameters.values()
        ]
        compiled = numba.cfunc(numba.void(*parameter_types), error_model="numpy")(function)
        part = llvm.parse_assembly(compiled.inspect_llvm())
        for definition in part.functions:
            if definition.name == compiled.native_name:
                definition.name = function.__name__
            elif not definition.is_declaration:
                definition.linkage = llvm.Linkage.internal
        module.link_in(part)
    # With internal linkage, LLVM proves that nothing raises, and removes the calls into Python.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    builder = llvm.create_pass_builder(target.create_target_machine(), options)
    builder.getModulePassManager().run(module, builder)
    declarations = [function.name for function in module.functions if function.is_declaration]
    if external_names := [name for name in declarations if not name.startswith("llvm.")]:
        raise RuntimeError(f"The kernels must be self-contained, but call {external_names}.")
    return module.as_bitcode()
