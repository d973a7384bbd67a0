import logging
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
from support import assert_same_arrays, get_max_abs_error, make_random_model, make_texture

import eusr_tf
from eusr_tf.inference.backends.keras_backend import KerasBackend
from eusr_tf.model_io.keras_model import restore_generator
from eusr_tf.models import Compact
from eusr_tf.models.eusr import ResidualBlock
from eusr_tf.winograd import accelerate, chains, convolution, dense, native, patching, target
from eusr_tf.winograd.availability import is_fast_path_available


@pytest.fixture(scope="module")
def backends():
    model_file = make_random_model(filters=64, blocks=4, upscale_blocks=1, scales=(2,), gain=0.5)
    generator = restore_generator(model_file)
    return [KerasBackend(generator, 2, "it", fast_path=fast) for fast in (True, False)]


@pytest.fixture
def chain_lengths(monkeypatch):
    """The length of each chain that runs."""
    lengths, forward = [], chains.forward
    monkeypatch.setattr(patching, "_MIN_PIXELS_PER_WEIGHT", 0)
    monkeypatch.setattr(
        chains,
        "forward",
        lambda x, layers, pool: lengths.append(len(layers)) or forward(x, layers, pool),
    )
    return lengths


def assert_matches_tensorflow(
    model, x, wrap=lambda function: tf.function(function, autograph=False)
):
    """Assert that `accelerate(model)` has the output and the gradients of `model` for `x`."""

    def compute_results(run):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = run(x, training=True)
            loss = tf.reduce_sum(y * y * tf.random.stateless_normal(y.shape, [0, 0])) + sum(
                model.losses
            )
        return [y, *tape.gradient(loss, [x, *model.trainable_weights])]

    fast, plain = wrap(lambda: compute_results(accelerate(model)))(), compute_results(model)
    for actual, expected in zip(fast, plain, strict=True):
        assert np.linalg.norm(actual - expected) <= 1e-3 * np.linalg.norm(expected)


def randomize_weights(model):
    rng = np.random.default_rng(0)
    model.set_weights(
        [rng.normal(0, 0.8 / np.prod(w.shape[:-1]) ** 0.5, w.shape) for w in model.weights]
    )
    return model


@settings(max_examples=10)
@given(st.integers(1, 130), st.integers(1, 130))
@example(1, 1)
@example(7, 101)
@example(97, 60)
def test_outputs_match_tensorflow_at_any_size(backends, height, width):
    fast, plain = backends
    lr = make_texture(height, width).astype(np.float32)
    assert 0 < get_max_abs_error(fast(lr), plain(lr)) < 0.01


@given(
    st.integers(1, 2),
    st.integers(1, 50),
    st.integers(1, 50),
    st.sampled_from([(32, 32), (64, 64), (32, 96), (128, 32), (24, 48), (3, 20), (96, 1)]),
    st.sampled_from([3, 5]),
    st.sampled_from([None, "relu", "tanh"]),
    st.booleans(),
)
@example(2, 48, 48, (64, 64), 3, "relu", True)
@example(2, 13, 20, (32, 3), 3, None, False)
def test_conv_gradients_match_tensorflow(
    chain_lengths, batch, height, width, channels, size, activation, bias
):
    conv = keras.layers.Conv2D(
        channels[1], size, padding="same", activation=activation, use_bias=bias
    )
    model = randomize_weights(keras.Sequential([keras.Input((None, None, channels[0])), conv]))
    chain_lengths.clear()
    x = tf.random.stateless_normal([batch, height, width, channels[0]], [1, 0])
    assert_matches_tensorflow(model, x, wrap=lambda function: function)
    assert chain_lengths == [1]


@settings(max_examples=6)
@given(st.integers(1, 4), st.integers(1, 30), st.integers(1, 30), st.integers(0, 2))
def test_generator_gradients_match_tensorflow(chain_lengths, batch, height, width, upscale_blocks):
    shape = {"blocks": 2, "head_blocks": 1, "upscale_blocks": upscale_blocks, "scales": (2,)}
    generator = restore_generator(make_random_model(filters=32, gain=0.8, **shape))
    chain_lengths.clear()
    assert_matches_tensorflow(
        generator, tf.constant([make_texture(height, width, i) for i in range(batch)], tf.float32)
    )
    assert chain_lengths == [1, 2, 5, *[2 * upscale_blocks + 1] * 4, 1]


def call_with_added_loss(self, x):
    y = x + self.conv2(self.conv1(x))
    self.add_loss(tf.reduce_sum(y))
    return y


def call_in_while_loop(self, x):
    body = lambda i, y: (i + 1, self.conv2(self.conv1(y)))  # noqa: E731
    return tf.while_loop(lambda i, _: i < 2, body, (0, x))[1]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (ResidualBlock.call, [6]),
        (lambda self, x: x + 0.1 * self.conv2(self.conv1(x)), [1] * 6),
        (lambda self, x: tf.nn.relu(self.conv2(self.conv1(x)) + x), [6]),
        (lambda self, x: x + tf.nn.relu(self.conv2(self.conv1(x))), [1] * 6),
        (lambda self, x: self.conv2(y := self.conv1(x)) + y, [6]),
        (lambda self, x: self.conv1(x) + self.conv2(x), [1] * 6),
        (lambda self, x: x + self.conv2(self.conv1(self.conv1(x))), [8]),
        (lambda self, x: x * tf.sigmoid(self.conv2(self.conv1(x))), [1] * 6),
        (call_with_added_loss, [1] * 6),
        (call_in_while_loop, [1, 1]),
    ],
)
def test_edited_block_matches_tensorflow(call, expected, chain_lengths, monkeypatch):
    monkeypatch.setattr(ResidualBlock, "call", call)
    model = randomize_weights(Compact(filters=16, blocks=2, scales=(2,)))
    assert_matches_tensorflow(model, tf.constant(make_texture(9, 11)[None], tf.float32))
    assert chain_lengths == expected


@pytest.mark.parametrize("use_bias", [True, False])
def test_large_dense_gradients_match_tensorflow(use_bias, monkeypatch):
    monkeypatch.setattr(dense, "_MIN_WEIGHT_COUNT", 1000)
    calls = []
    monkeypatch.setattr(
        patching, "call_dense", lambda layer, x: calls.append(layer) or dense.call_dense(layer, x)
    )
    hidden = keras.layers.Dense(9, "tanh", use_bias)
    layers = [keras.layers.Conv2D(16, 3, padding="same"), keras.layers.Flatten(), hidden]
    model = keras.Sequential([keras.Input((4, 5, 3)), *layers, keras.layers.Dense(1)])
    x = tf.random.stateless_normal([2, 4, 5, 3], [0, 0])
    assert_matches_tensorflow(randomize_weights(model), x)
    assert calls == [hidden]


def test_frozen_layers_propagate_input_gradient(chain_lengths):
    model = randomize_weights(Compact(filters=16, blocks=1))
    model.trainable = False
    assert_matches_tensorflow(model, tf.constant(make_texture(9, 11)[None], tf.float32))
    assert chain_lengths == [4]


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function])
def test_one_forward_pass_supports_two_gradients(wrap, chain_lengths):
    keras.utils.set_random_seed(0)  # An output within rounding of 0 would flip its ReLU.
    conv = keras.layers.Conv2D(32, 3, padding="same", activation="relu")
    model = keras.Sequential([keras.Input((None, None, 32)), conv])

    def compute_gradients(run, x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = run(x)
            squares, total = tf.reduce_sum(y * y), tf.reduce_sum(y)
        return tape.gradient(squares, x), tape.gradient(total, conv.kernel.value)

    fast = wrap(lambda x: compute_gradients(accelerate(model), x))
    for seed in range(2):
        x = tf.random.stateless_normal([2, 9, 7, 32], [seed, 0])
        for actual, expected in zip(fast(x), compute_gradients(model, x), strict=True):
            assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)
    assert chain_lengths == [1, 1]


def test_bundled_bitcode_is_current():
    expected = {native.get_bitcode_path(lanes) for lanes in target.SUPPORTED_LANES}
    assert set(native.BUNDLED_DIRECTORY.iterdir()) == expected, "Run python -m eusr_tf.program"


@pytest.mark.parametrize("name", ["simd", "matmul", "transforms", "kernels"])
def test_editing_kernel_source_invalidates_bitcode(name, monkeypatch):
    directory = Path(shutil.copytree(native._SOURCE_DIRECTORY, "copy"))
    monkeypatch.setattr(native, "_SOURCE_DIRECTORY", directory)
    assert native.get_bitcode_path(8).exists()
    with (directory / f"{name}.py").open("a") as file:
        file.write("EDITED = True\n")
    assert not native.get_bitcode_path(8).exists()


KERNEL_CHECK = """
import pathlib, sys
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from eusr_tf.winograd import native, target
target.LANES, is_bundled = int(sys.argv[1]), sys.argv[2] == "bundled"
if not is_bundled:
    native.BUNDLED_DIRECTORY = pathlib.Path("absent")
from eusr_tf.winograd import buffers, chains, convolution

rng, pool = np.random.default_rng(0), buffers.BufferPool(4)
for size, inputs, outputs in (3, 3, 48), (5, 40, 3), (3, 64, 64):
    shapes = (2, 31, 40, inputs), (size, size, inputs, outputs), outputs, (2, 31, 40, outputs)
    x, kernel, bias, dy = (rng.standard_normal(shape, np.float32) for shape in shapes)
    padding = [(0, 0), *[(size // 2,) * 2] * 2, (0, 0)]
    x_windows, dy_windows = (
        sliding_window_view(np.pad(image, padding), (size, size), (1, 2)) for image in (x, dy)
    )
    expected = [
        np.einsum("nhwcij,ijcd->nhwd", x_windows, kernel, optimize=True) + bias,
        np.einsum("nhwdij,ijcd->nhwc", dy_windows, kernel[::-1, ::-1], optimize=True),
        np.einsum("nhwcij,nhwd->ijcd", x_windows, dy, optimize=True),
        dy.sum((0, 1, 2)),
    ]
    layer = chains.ChainLayer(convolution.Kernel(kernel, bias), False, None)
    y, tape = chains.forward(x, [layer], pool)
    for actual, reference in zip([y, *chains.backward(tape, dy, pool)], expected, strict=True):
        assert np.linalg.norm(actual - reference) < 1e-4 * np.linalg.norm(reference)
assert ("numba" in sys.modules) != is_bundled
"""


def check_kernels(lanes, source, **environment):
    command = [sys.executable, "-c", KERNEL_CHECK, str(lanes), source]
    subprocess.run(command, env=os.environ | environment, check=True)


def test_generic_cpu_with_unwritable_cache_compiles_correct_kernels():
    Path("file").touch()
    environment = {"NUMBA_CPU_NAME": "generic", "NUMBA_NUM_THREADS": "3"}
    check_kernels(8, "compiled", NUMBA_CACHE_DIR="file/cache", **environment)


@pytest.mark.parametrize("lanes", target.SUPPORTED_LANES)
def test_bundled_bitcode_matches_direct_convolution(lanes):
    check_kernels(lanes, "bundled", NUMBA_CACHE_DIR="cache")


def test_truncated_machine_code_is_replaced(monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", "cache")
    object_code = native._load_object_code()
    (path,) = Path("cache").iterdir()
    content = path.read_bytes()
    path.write_bytes(content[:1000])
    assert native._load_object_code() == object_code
    assert path.read_bytes() == content


def test_unusable_llvm_logs_once_and_falls_back(monkeypatch, caplog, request):
    monkeypatch.setitem(sys.modules, "eusr_tf.winograd.native", None)
    monkeypatch.setattr(logging.getLogger("eusr_tf"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("eusr_tf"), "propagate", False)
    is_fast_path_available.cache_clear()
    request.addfinalizer(is_fast_path_available.cache_clear)
    model = Compact(filters=16, blocks=1)
    assert accelerate(model) is accelerate(model) is model
    assert eusr_tf.load(model)(make_texture(5, 6)).shape == (20, 24, 3)
    assert caplog.text.count("The fast path is off") == 1


def test_concurrent_calls_match_sequential_calls(backends):
    other = KerasBackend(randomize_weights(Compact(blocks=2)), 4, "other")
    lr = make_texture(40, 50).astype(np.float32)
    jobs = [backends[0], other] * 4
    expected = [backend(lr).copy() for backend in jobs]
    with ThreadPoolExecutor(4) as pool:
        assert all(
            map(np.array_equal, pool.map(lambda backend: backend(lr), jobs), expected, strict=True)
        )


def test_forward_raises_value_error_on_channel_mismatch():
    x, kernel = np.ones((1, 4, 4, 32), np.float32), np.ones((3, 3, 64, 32), np.float32)
    with pytest.raises(ValueError, match="Shape mismatch"):
        convolution.Kernel(kernel, kernel[0, 0, 0]).forward(x, x.copy())


def test_resume_is_exact_and_flag_disables_fast_path(photos, eusr, chain_lengths):
    command = "train --data=photos --blocks=1 --upscale_blocks=0 --scales=2 --patch_size=12"
    command += " --losses=c,d,dct"
    eusr(f"{command} --run_dir=plain --steps=1 --fast_path=false")
    assert not chain_lengths
    for run, steps in (("a", 6), ("b", 3), ("b", 6)):
        eusr(f"{command} --run_dir={run} --steps={steps}")
    assert chain_lengths
    assert_same_arrays("a/checkpoint.npz", "b/checkpoint.npz")
