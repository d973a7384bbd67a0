"""Traced programs: their results against TensorFlow's, the row streaming, and the cache."""

import dataclasses
import functools
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import ROOT, get_max_abs_error, make_random_model, make_texture, save_image

import eusr_tf
from eusr_tf.config import ModelConfig
from eusr_tf.inference.backends.keras_backend import KerasBackend
from eusr_tf.inference.backends.program_backend import ProgramBackend
from eusr_tf.model_io.keras_model import build_generator, restore_generator
from eusr_tf.model_io.model_file import BUNDLED
from eusr_tf.models.eusr import ResidualBlock
from eusr_tf.models.layers import crop_border, pad_symmetric
from eusr_tf.program import cache, executor
from eusr_tf.program.__main__ import list_bundled_configs
from eusr_tf.program.graph import Program
from eusr_tf.winograd.convolution import Kernel

CONFIGS = {
    "compact": ModelConfig("compact", (3,), filters=20, blocks=2),
    "compact_x1": ModelConfig("compact", (1,), filters=8, blocks=1),
    "eusr": ModelConfig("eusr", (2,), 16, blocks=9, upscale_blocks=1, head_blocks=1),
    "eusr_x4": ModelConfig("eusr", (4,), 6, 1, 0, 0, skip=True, pixel_scale=64, mirror=5),
    "srvgg": ModelConfig("srvgg", (4,), filters=16, blocks=2),
    "rrdb": ModelConfig("rrdb(growth=6)", (4,), filters=12, blocks=1),
}


def randomize_weights(model):
    rng = np.random.default_rng(0)
    deviations = [0.7 / np.sqrt(np.prod(weight.shape[:-1])) for weight in model.weights]
    pairs = zip(deviations, model.weights, strict=True)
    model.set_weights([rng.normal(0, deviation, weight.shape) for deviation, weight in pairs])
    return model


@functools.cache
def make_backends(name):
    """Return the program's backend for `CONFIGS[name]`, and plain TensorFlow's."""
    generator = randomize_weights(build_generator(CONFIGS[name]))
    return [eusr_tf.load(generator, fast_path=fast).network for fast in (True, False)]


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert get_max_abs_error(actual, expected) <= 5e-5 * max(np.abs(expected).max(), 255)


@pytest.mark.parametrize("name", CONFIGS)
@settings(max_examples=8)
@given(st.integers(1, 70), st.integers(1, 30), st.integers(1, 5))
@example(1, 1, 1)
@example(61, 7, 3)
def test_program_matches_tensorflow_at_any_size(name, monkeypatch, height, width, core_count):
    monkeypatch.setattr(executor, "CORES", core_count)
    backend, reference = make_backends(name)
    assert isinstance(backend, ProgramBackend)
    lr = make_texture(height, width).astype(np.float32)
    assert_close(backend(lr), reference(lr))


@pytest.mark.parametrize("name", ["compact", "eusr", "srvgg"])
def test_program_reports_same_cost_and_radius_as_keras(name):
    backend, reference = make_backends(name)
    assert (backend.flops, backend.parameters) == (reference.flops, reference.parameters)
    assert backend.receptive_radius == reference.receptive_radius


def test_streaming_computes_each_row_once(monkeypatch):
    (backend, _), flops, forward = make_backends("eusr"), [], Kernel.forward

    def count_flops(kernel, x, y, *arguments, **options):
        weight_count = kernel.size**2 * kernel.input_channels * kernel.output_channels
        flops.append(2 * weight_count * y.shape[1] * y.shape[2])
        forward(kernel, x, y, *arguments, **options)

    monkeypatch.setattr(Kernel, "forward", count_flops)
    monkeypatch.setattr(executor, "_STRIP_PIXELS", 1)
    fractions = []
    backend(np.zeros((100, 20, 3), np.float32), fractions.append)
    assert len(fractions) > 8 and sum(fractions) == pytest.approx(1)
    assert sum(flops) == 100 * 20 * make_backends("eusr")[1].flops


def test_working_memory_does_not_grow_with_height(monkeypatch):
    backend, sizes, allocate = make_backends("eusr")[0], [], executor.allocate_aligned
    monkeypatch.setattr(executor, "CORES", 1)
    monkeypatch.setattr(executor, "_STRIP_PIXELS", 1)
    monkeypatch.setattr(
        executor,
        "allocate_aligned",
        lambda *shape: sizes.append(np.prod(shape)) or allocate(*shape),
    )
    totals = []
    for height in (60, 600):
        sizes.clear()
        backend(np.zeros((height, 8, 3), np.float32))
        totals.append(sum(sizes))
    assert 0 < totals[1] <= 1.1 * totals[0]


def test_error_in_one_strip_reaches_caller(monkeypatch):
    backend, compute_rows = make_backends("eusr")[0], executor._compute_rows

    def fail_in_middle(operation, inputs, start, data):
        if 30 < start < 45:
            raise MemoryError
        compute_rows(operation, inputs, start, data)

    monkeypatch.setattr(executor, "CORES", 4)
    monkeypatch.setattr(executor, "_compute_rows", fail_in_middle)
    with pytest.raises(MemoryError):
        backend(np.zeros((100, 8, 3), np.float32))


def test_progress_callback_cancels_run(monkeypatch):
    backend, starts, compute_rows = make_backends("srvgg")[0], [], executor._compute_rows

    def record_start(operation, inputs, start, data):
        starts.append(start)
        compute_rows(operation, inputs, start, data)

    def interrupt(fraction):
        raise KeyboardInterrupt

    monkeypatch.setattr(executor, "CORES", 2)
    monkeypatch.setattr(executor, "_compute_rows", record_start)
    with pytest.raises(KeyboardInterrupt):
        backend(np.zeros((30_000, 64, 3), np.float32), interrupt)
    assert max(starts) < 4 * 20_000


def test_threads_share_program_backend():
    backend = make_backends("rrdb")[0]
    images = [make_texture(30 + i, 20, i).astype(np.float32) for i in range(6)]
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(backend, images))
    assert all(map(np.array_equal, outputs, map(backend, images), strict=True))


class CustomNetwork(keras.Model):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.conv = keras.layers.Conv2D(3, 3, padding="same")
        self.prelu = keras.layers.PReLU(shared_axes=[1, 2])
        self.conv.build((None, None, None, 3))
        self.prelu.build((None, None, None, 3))

    def call(self, x):
        return self.function(self, x)


def get_height(x):
    return tf.cast(tf.shape(x)[1], tf.float32)


@pytest.mark.parametrize(
    ("function", "is_traced"),
    [
        (lambda self, x: self.prelu(self.conv(x) + x), True),
        (lambda self, x: self.prelu(x - 99) + tf.nn.relu(self.conv(x)), True),
        (lambda self, x: (y := self.conv(x)) + tf.nn.relu(y) * (1.0, -2.0, 3.0), True),
        (lambda self, x: (y := self.conv(self.conv(x))) + y, True),
        (lambda self, x: (self.conv(x) + x) * 0.5 + 7, True),
        (lambda self, x: crop_border(self.conv(pad_symmetric(self.conv(x), 14)), 14), True),
        (lambda self, x: 255 - self.conv(x), False),
        (lambda self, x: self.conv(x) - x, False),
        (lambda self, x: self.conv(x) * self.prelu.alpha, False),
        (lambda self, x: self.conv(x) / get_height(x), False),
        (lambda self, x: self.conv(x)[:, ::-1], False),
        (lambda self, x: self.conv(x) + tf.reduce_mean(x, (1, 2), keepdims=True), False),
        (lambda self, x: tf.gather(self.conv(x), tf.range(tf.shape(x)[1]) // 2, axis=1), False),
        (lambda self, x: self.conv(pad_symmetric(x, 1))[:, 2:, 2:], False),
        (lambda self, x: tf.cast(tf.cast(self.conv(x), tf.float16), tf.float32), False),
    ],
)
def test_custom_network_is_traced_exactly_or_not_at_all(function, is_traced, monkeypatch):
    monkeypatch.setattr(executor, "_STRIP_PIXELS", 1)
    model, lr = randomize_weights(CustomNetwork(function)), make_texture(41, 9).astype(np.float32)
    backend = eusr_tf.load(model).network
    assert isinstance(backend, ProgramBackend if is_traced else KerasBackend)
    assert_close(backend(lr), model(lr[None])[0].numpy())


def test_bundled_programs_are_current():
    paths = set(cache.BUNDLED_DIRECTORY.iterdir())
    assert paths == set(list_bundled_configs()), "Run python -m eusr_tf.program"


def test_program_round_trips_through_json():
    for path in cache.BUNDLED_DIRECTORY.iterdir():
        assert Program.from_json(path.read_text()).to_json() == path.read_text()


def run_upscale(*arguments, **environment):
    """Run `eusr upscale` on a.png in a new process, and return its heavy imports."""
    program = (
        "import sys; from eusr_tf.cli import main; assert not main(sys.argv[1:]);"
        "print(*sys.modules.keys() & {'tensorflow', 'numba', 'scipy'}, file=open('imports', 'w'))"
    )
    command = [sys.executable, "-c", program, "upscale", "a.png", "--overwrite", *arguments]
    subprocess.run(command, env=os.environ | environment, check=True)
    return set(Path("imports").read_text().split())


@pytest.mark.parametrize("name", BUNDLED)
def test_first_upscale_with_bundled_model_imports_no_tensorflow(name):
    save_image("a.png", make_texture(6, 7))
    assert run_upscale(f"--model={name}", NUMBA_CACHE_DIR="empty") == set()


def test_program_is_cached_until_network_source_is_edited():
    package = Path(shutil.copytree(ROOT / "eusr_tf", "copy/eusr_tf"))
    model_file, lr = make_random_model(model="compact", gain=1), make_texture(9, 9)
    model_file.write(Path("m.npz"))
    save_image("a.png", lr)
    upscale = functools.partial(
        run_upscale, "--model=m.npz", "--preserve_tone=false", PYTHONPATH="copy"
    )
    assert "tensorflow" in upscale()
    assert upscale() == set()
    expected = restore_generator(model_file)(lr[None])[0].numpy().clip(0, 255)
    assert get_max_abs_error(eusr_tf.read_image("a_x4.png"), expected) < 0.51

    def get_name():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cache, "_PACKAGE_DIRECTORY", package)
            return cache.get_program_name(model_file.config)

    (stored_path,) = Path(os.environ["EUSR_CACHE"], "programs").iterdir()
    assert get_name() == stored_path.name
    source_path = package / "models/eusr.py"
    source_path.write_text(source_path.read_text().replace("return x + ", "return x + 0.1 * "))
    assert get_name() != stored_path.name


def test_program_name_depends_on_config_and_version(monkeypatch):
    config = CONFIGS["eusr"]
    names = {cache.get_program_name(dataclasses.replace(config, mirror=i)) for i in (0, 1)}
    monkeypatch.setattr(cache, "__version__", "0")
    assert len({*names, cache.get_program_name(config)}) == 3


def test_class_modified_in_memory_bypasses_bundled_program(monkeypatch):
    lr = make_texture(9, 9).astype(np.float32)
    monkeypatch.setattr(ResidualBlock, "call", lambda self, x: x + self.conv2(self.conv1(x)) * 0.5)
    expected = eusr_tf.models.load_generator("photo")(lr[None])[0].numpy()
    assert_close(eusr_tf.load("photo").network(lr), expected)


def test_corrupt_cache_file_is_replaced_and_plugin_is_never_stored(monkeypatch):
    monkeypatch.delitem(sys.modules, "eusr_tf.models")
    program = Program.from_json(next(cache.BUNDLED_DIRECTORY.iterdir()).read_text())
    directory = Path(os.environ["EUSR_CACHE"], "programs")
    assert cache.load_program(ModelConfig("plugin.Network", (4,)), lambda: program) is program
    assert not directory.exists()
    directory.mkdir(parents=True)
    (directory / cache.get_program_name(CONFIGS["srvgg"])).write_text('{"operations": [')
    assert cache.load_program(CONFIGS["srvgg"], lambda: program) is program
    assert cache.load_program(CONFIGS["srvgg"], pytest.fail) == program
