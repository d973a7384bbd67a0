"""What importing the package loads. `lint-imports` checks the direction of the imports."""

import subprocess
import sys

from support import ROOT

PACKAGES_WITH_TENSORFLOW = {"models", "losses", "winograd", "training", "export", "ui"}
MODULES_WITH_TENSORFLOW = {
    "__main__",
    "keras_internals",
    "data.pipeline",
    "data.augment",
    "metrics.vgg_distances",
    "model_io.keras_model",
    "inference.backends.keras_backend",
    "program.tracing",
    "program.__main__",
    "model_io.keras_file",
    "inference.flops",
}


def test_modules_outside_the_networks_do_not_import_tensorflow():
    names = {
        ".".join(path.relative_to(ROOT / "eusr_tf").with_suffix("").parts)
        for path in (ROOT / "eusr_tf").rglob("*.py")
    }
    modules = [
        f"eusr_tf.{name}".removesuffix(".__init__")
        for name in sorted(names - MODULES_WITH_TENSORFLOW)
        if name.split(".")[0] not in PACKAGES_WITH_TENSORFLOW
    ]
    program = f"""
import importlib, sys
for module in {modules}:
    importlib.import_module(module)
    assert "tensorflow" not in sys.modules, module
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_import_tensorflow_defers_scipy_signal():
    program = """
import sys
from eusr_tf.startup import import_tensorflow
import_tensorflow()
assert not [name for name in sys.modules if name.startswith("scipy.signal.")]
from scipy.signal import convolve
assert convolve([1, 2], [1, 3]).tolist() == [1, 5, 6]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
