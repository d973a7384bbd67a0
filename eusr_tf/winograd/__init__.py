"""The fast path on a CPU: Winograd convolution (Lavin and Gray, 2016), compiled by Numba.

Without TensorFlow: `kernels` is the algorithm on one core, in the vector type of `simd`;
`compiler` and `native` build, cache and call its machine code; `convolution` runs one convolution
of NumPy arrays, and `chains` a sequence of them with its gradients.

With TensorFlow: `tracing` finds the chains in a Keras layer, `ops` puts a chain into a graph,
`dense` has a faster gradient for Dense layers, and `patching` defines `accelerate`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eusr_tf.winograd.patching import accelerate

__all__ = ["accelerate"]


def __getattr__(name: str) -> Any:
    """Import `accelerate` on first use, because it imports TensorFlow."""
    if name == "accelerate":
        return importlib.import_module("eusr_tf.winograd.patching").accelerate
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
