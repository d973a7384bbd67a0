"""Inputs that several test files make."""

import json
import re
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from eusr_tf.config import ModelConfig
from eusr_tf.model_io.model_file import ModelFile

ROOT = Path(__file__).parents[1]
EUSR = [sys.executable, "-m", "eusr_tf"]
BATCH = "--patch_size=8 --learning_rate=1e-3 --report_every=2 --checkpoint_every=4"
TINY = f"--data=photos --filters=4 --blocks=1 --upscale_blocks=0 --scales=4 {BATCH}"


def make_texture(height, width, seed=0):
    """Return a uint8 RGB image of smooth colors with edges and noise."""
    rng = np.random.default_rng(seed)

    def make_layer(cell, resample):
        small = rng.integers(0, 256, (height // cell + 1, width // cell + 1, 3), np.uint8)
        return np.asarray(Image.fromarray(small).resize((width, height), resample), float)

    mixed = 0.6 * make_layer(16, Image.Resampling.BICUBIC) + 0.3 * make_layer(
        7, Image.Resampling.NEAREST
    )
    return (mixed + rng.uniform(0, 20, (height, width, 1))).astype(np.uint8)


def save_image(path, pixels, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def read_pixels(path):
    with Image.open(path) as image:
        return np.asarray(image)


def write_photos(directory, count=4, size=(72, 80)):
    for index in range(count):
        save_image(directory / f"{index}.png", make_texture(*size, seed=index))
    return directory


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def get_max_abs_error(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).max()


def read_arrays(path):
    with np.load(path) as file:
        return dict(file)


def assert_same_arrays(first, second):
    a, b = read_arrays(first), read_arrays(second)
    for arrays in (a, b):  # The rest of a header depends on the run directory and validations.
        header = json.loads(str(arrays["__header__"]))
        arrays["__header__"] = repr((header.get("step"), header.get("scaling")))
    assert a.keys() == b.keys()
    assert [name for name in a if not np.array_equal(a[name], b[name])] == []


def read_history(run, key):
    lines = map(json.loads, Path(run, "history.jsonl").read_text().splitlines())
    return [(line["step"], line[key]) for line in lines if key in line]


def make_random_model(seed=0, gain=0.3, **shape):
    """Return a `ModelFile` whose residual blocks, unlike fresh ones, are not near zero."""
    import keras

    from eusr_tf.model_io import keras_model

    keras.utils.set_random_seed(seed)
    config = ModelConfig(
        **{"scales": (4,), "filters": 4, "blocks": 1, "upscale_blocks": 0, **shape}
    )
    weights = keras_model.get_weight_arrays(
        keras_model.get_named_variables(keras_model.build_generator(config))
    )
    rng = np.random.default_rng(seed)
    for name, value in weights.items():
        if config.model in ("eusr", "compact"):
            size = gain / np.sqrt(np.prod(value.shape[:-1]))
            weights[name] = rng.normal(0, size, value.shape).astype(np.float32)
    return ModelFile(config, weights)
