"""Writes the degraded LR images that docs/results.md scores.

python benchmarks/degraded_sets.py Set14 degraded    # writes degraded/jpeg and degraded/worn
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from eusr_tf.data.benchmarks import locate_set
from eusr_tf.evaluation.samples import find_samples
from eusr_tf.images.reading import read_rgb
from eusr_tf.images.resize import downsample_bicubic, mod_crop, quantize, resize
from eusr_tf.storage.files import open_atomically

SCALE = 4


def degrade_jpeg(hr: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, int]:
    """Return the bicubic LR image of `hr`, and a JPEG quality of 60 to 90."""
    return downsample_bicubic(hr, SCALE), int(rng.integers(60, 91))


def degrade_worn(hr: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, int]:
    """Return a blurred, noisy LR image of `hr`, and a JPEG quality of 50 to 80."""
    blur_sigma, noise_sigma = rng.uniform(2, 3.2), rng.uniform(4, 10)
    blurred = gaussian_filter(mod_crop(hr, SCALE).astype(float), (blur_sigma, blur_sigma, 0))
    lr = resize(blurred, 1 / SCALE)
    return quantize(lr + rng.normal(0, noise_sigma, lr.shape)), int(rng.integers(50, 81))


def write_degraded_sets(hr_set: str, output_directory: Path) -> None:
    """Write a seeded JPEG file per degradation and image of `hr_set` under `output_directory`."""
    hr_directory = locate_set(hr_set, "hr_set")
    for index, sample in enumerate(find_samples(hr_directory, None, None, SCALE)):
        hr = read_rgb(sample.hr)
        for name, degrade in {"jpeg": degrade_jpeg, "worn": degrade_worn}.items():
            lr, quality = degrade(hr, np.random.default_rng(index))
            path = output_directory / name / f"{sample.name}.jpg"
            with open_atomically(path, replace=False) as file:
                Image.fromarray(lr).save(file, "JPEG", quality=quality)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hr_set", help="a named test set, or a directory of HR images")
    parser.add_argument("output_directory", type=Path, help="a new directory")
    arguments = parser.parse_args()
    if arguments.output_directory.exists():
        parser.error(f"{arguments.output_directory} exists. Give a new directory.")
    write_degraded_sets(arguments.hr_set, arguments.output_directory)
