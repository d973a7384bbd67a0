"""The Keras backend, the choice of a device, and the tiles of each kind of backend."""

import os
import subprocess
import sys
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from support import get_max_abs_error, make_random_model, make_texture

import eusr_tf
from eusr_tf import startup
from eusr_tf.inference import model_spec
from eusr_tf.inference.backends import keras_backend, program_backend
from eusr_tf.inference.backends.keras_backend import KerasBackend
from eusr_tf.inference.flops import count_flops
from eusr_tf.inference.tiles import plan_tiles
from eusr_tf.model_io.keras_model import restore_generator


def make_sequential(activation):
    convs = [keras.layers.Conv2D(n, 3, padding="same", activation=activation) for n in (16, 3)]
    return keras.Sequential([keras.Input((None, None, 3)), *convs])


@pytest.mark.parametrize("activation", ["relu", "softplus"])  # Only the first has a program.
@pytest.mark.parametrize("fast_path", [True, False])
def test_loaded_keras_model_keeps_weights_from_load_time(activation, fast_path):
    model, lr = make_sequential(activation), make_texture(9, 9).astype(np.float32)
    expected = model(lr[None])[0]
    spec = model_spec.resolve_model(model, fast_path=fast_path)
    first_backend = spec.open(1)
    model.set_weights([weight + 1 for weight in model.get_weights()])
    for backend in (first_backend, spec.open(1)):
        assert get_max_abs_error(backend(lr), expected) < 0.01


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: tf.einsum("bik,bjk->bij", x, x), 2 * 2 * 5 * 5 * 7),
        (lambda x: tf.einsum("...ik,...il->...kl", x, x), 2 * 2 * 7 * 7 * 5),
        (lambda x: tf.matmul(x, x, transpose_a=True), 2 * 2 * 7 * 7 * 5),
        (lambda x: tf.matmul(x[0], x[0], transpose_a=True), 2 * 7 * 7 * 5),
        (tf.function(lambda x: tf.matmul(x, x, transpose_b=True)), None),
    ],
)
def test_count_flops_counts_products_or_returns_none(function, expected):
    traced = tf.function(lambda x: function(x), autograph=False)
    assert count_flops(traced.get_concrete_function(tf.TensorSpec([2, 5, 7])).graph) == expected


def test_flops_include_attention():
    image = keras.Input((None, None, 3))
    attention = keras.layers.MultiHeadAttention(2, 4, attention_axes=(1, 2))(image, image)
    backend = KerasBackend(keras.Model(image, attention), 1, "attention", fast_path=False)
    projections, products = 4 * 3 * 8, 2 * 8 * 24**2
    assert backend.flops == 2 * (projections + products)


@pytest.fixture
def fake_gpu(monkeypatch):
    """A GPU that TensorFlow reports once `model_spec` has asked for one."""
    state = types.SimpleNamespace(is_found=False)

    def find_gpu():
        state.is_found = True
        return True

    monkeypatch.setattr(model_spec, "may_have_gpu", find_gpu)
    for module in (model_spec, keras_backend, startup):
        monkeypatch.setattr(module, "has_gpu", lambda: state.is_found)
    return state


def test_large_job_moves_to_gpu(fake_gpu, monkeypatch):
    generator = restore_generator(make_random_model(model="compact"))
    upscale, lr = eusr_tf.load(generator), make_texture(20, 20)
    backend = upscale.network
    monkeypatch.setattr(program_backend, "_MIN_GPU_FLOPS", 1000 * backend.flops)
    expected = upscale(lr)
    assert not fake_gpu.is_found
    for _ in range(2):
        assert get_max_abs_error(upscale(lr), expected) <= 1
    assert fake_gpu.is_found
    assert backend.select_for(1).needs_uniform_tiles
    assert isinstance(eusr_tf.load(generator).network, KerasBackend)


def test_large_job_without_gpu_keeps_program():
    backend = eusr_tf.load(make_sequential("relu")).network
    assert backend.select_for(10**15) is backend


@given(st.integers(1, 3000), st.integers(1, 3000), st.integers(0, 90), st.sampled_from([1, 4, 16]))
def test_gpu_tiles_have_one_shape_and_contain_overlap(height, width, overlap, grid):
    backend = types.SimpleNamespace(
        tile_size=360,
        receptive_radius=200,
        overlap=overlap,
        grid=grid,
        is_parallel=True,
        needs_uniform_tiles=True,
    )
    for spans in plan_tiles(backend, (height, width), (4 * height, 4 * width), None, 0):
        assert len({span.read.stop - span.read.start for span in spans}) == 1
        assert len(spans) <= -(-spans[0].length // 360)
        for span in spans:
            assert span.read.start % grid == 0
            assert 0 <= span.read.start <= max(span.write.start // 4 - overlap, 0)
            assert min(span.write.stop // 4 + overlap, span.length) <= span.read.stop <= span.length


@pytest.mark.parametrize(
    ("error_type", "message", "expected_type"),
    [
        (tf.errors.ResourceExhaustedError, "OOM", eusr_tf.EusrError),
        (tf.errors.NotFoundError, "No algorithm worked!", eusr_tf.EusrError),
        (tf.errors.InternalError, "Dst tensor is not initialized.", eusr_tf.EusrError),
        (tf.errors.InternalError, "Another cause", tf.errors.InternalError),
    ],
)
def test_full_gpu_gives_hint(error_type, message, expected_type, fake_gpu):
    def raise_error(lr):
        raise error_type(None, None, message)

    fake_gpu.is_found = True
    backend = KerasBackend(make_sequential("relu"), 1, "test", fast_path=False)
    backend._idle_functions = [raise_error]
    with pytest.raises(expected_type, match=r"CUDA_VISIBLE_DEVICES|Another cause"):
        backend(np.zeros((4, 4, 3), np.float32))


def test_tf32_stays_disabled_until_last_block_ends():
    is_enabled = tf.config.experimental.tensor_float_32_execution_enabled
    first, second = startup.disable_tf32(), startup.disable_tf32()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert not is_enabled()
    second.__exit__(None, None, None)
    assert is_enabled()


def test_load_without_gpu_prints_nothing():
    environment = {k: v for k, v in os.environ.items() if k != "TF_CPP_MIN_LOG_LEVEL"}
    program = "import eusr_tf; eusr_tf.load(fast_path=False)"
    process = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert (process.returncode, process.stderr) == (0, b"")
