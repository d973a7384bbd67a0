import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
EXTRAS = {
    "cuda": ["tensorflow[and-cuda]>=2.22,<2.23"],
    "onnx": ["tf2onnx>=1.17", "onnx>=1.24", "onnxruntime>=1.32"],
    "ncnn": ["ncnn>=1.0.20261020"],
    "torch": ["spandrel>=0.4.2", "torch>=2.16"],
    "litert": ["ai-edge-litert>=2.5"],
    "ui": ["gradio>=6.34"],
    "demo": ["scikit-image>=0.26"],
}
EXTRAS["benchmark"] = [*EXTRAS["ncnn"], *EXTRAS["torch"], *EXTRAS["demo"]]
EXTRAS["dev"] = [
    *EXTRAS["onnx"],
    *EXTRAS["ncnn"],
    *EXTRAS["litert"],
    *EXTRAS["ui"],
    *EXTRAS["demo"],
    "playwright>=1.66",
    "import-linter>=2.18",
    "pytest>=9.2",
    "pytest-xdist>=3.9",
    "hypothesis>=6.179",
    "build>=1.6",
    "wheel>=0.48",
    "setuptools>=84",
    "ruff>=0.17",
    "mypy>=2.5",
]

setup(
    name="eusr_tf",
    version=re.findall(r'__version__ = "(.+)"', (HERE / "eusr_tf/__init__.py").read_text())[0],
    description="EUSR-PCL x4 image super-resolution in TensorFlow 2 and Keras",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.14,<3.15",  # TensorFlow has no build for 3.15.
    # The flagfiles go inside the package, so that no top-level name `flags` is claimed.
    packages=[
        *find_packages(include=["eusr_tf", "eusr_tf.*"]),
        "eusr_tf.presets",
        "eusr_tf.weights",
    ],
    package_dir={"eusr_tf.presets": "flags"},
    package_data={
        "eusr_tf.presets": ["*.flags"],
        "eusr_tf.weights": ["*.npz"],
        "eusr_tf.data": ["*.sha256", "*.csv"],
        "eusr_tf.program": ["bundled/*.json"],
        "eusr_tf.winograd": ["bundled/*.bc"],
    },
    entry_points={"console_scripts": ["eusr = eusr_tf.cli:run_script"]},
    install_requires=[
        # keras_internals.py uses private names, so both are capped at the tested minor release.
        "tensorflow>=2.22,<2.23",
        "keras>=3.16,<3.17",
        "tensorboard>=2.22",
        "tensorflow-datasets>=4.9.10",
        "importlib_resources>=7.1",  # tensorflow-datasets imports it without declaring it.
        "numpy>=2.5",  # Numba does not take 2.6 yet.
        "numba>=0.68,<0.70",  # The fast path uses private APIs.
        "llvmlite>=0.50,<0.52",
        "ml_dtypes>=0.7",
        "scipy>=1.18",
        "pillow>=13.1",
        "pillow-heif>=1.10",
        "imagecodecs>=2027.1.1",
        "tifffile>=2027.1.1",
        "matplotlib>=3.11",
        "absl-py>=2.5",
        "filelock>=4.7",
        "huggingface_hub>=2.9,<3",  # Its resuming download is not a top-level export.
        "httpx2>=2.19",
        "safetensors>=0.8",
        "platformdirs>=4.16",
        "psutil>=7.2",
        "tabulate>=0.10",
        "threadpoolctl>=3.8",
        "tqdm>=4.70",
    ],
    extras_require=EXTRAS,
)
