"""What every generator must do. A new entry in GENERATORS is tested with no change here."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import BATCH, assert_same_arrays, get_max_abs_error, make_random_model, make_texture

import eusr_tf
from eusr_tf.config import GENERATORS
from eusr_tf.inference.backends.keras_backend import KerasBackend
from eusr_tf.model_io.keras_model import restore_generator

MODELS = {"rrdb": "rrdb(growth=2)"}  # Arguments that make a network smaller.
pytestmark = pytest.mark.parametrize("name", GENERATORS)


@pytest.fixture
def model_file(name):
    model = make_random_model(
        model=MODELS.get(name, name), blocks=3 if name == "d_dbpn" else 1, skip=name == "eusr"
    )
    model.write(Path("m.npz"))
    return model


def test_odd_sizes_after_saving_and_loading(model_file):
    generator, upscale = restore_generator(model_file), eusr_tf.load("m.npz", preserve_tone=False)
    for size in ((1, 1), (7, 3), (2, 13)):
        lr = make_texture(*size)
        assert (
            get_max_abs_error(upscale(lr), generator(lr[None], scale=4)[0].numpy().clip(0, 255))
            < 0.51
        )


def test_every_weight_has_a_gradient(model_file):
    generator = restore_generator(model_file)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(generator(make_texture(8, 8)[None], scale=4, training=True) ** 2)
    gradients = tape.gradient(loss, generator.trainable_weights)
    assert all(gradient is not None and np.isfinite(gradient).all() for gradient in gradients)


@pytest.mark.parametrize("scale", [2, 4])
def test_input_has_no_effect_beyond_the_receptive_radius(name, scale):
    generator = restore_generator(
        make_random_model(model=name, blocks=1 if name == "rrdb" else 2, scales=(scale,))
    )
    network = KerasBackend(generator, scale, name, fast_path=False)  # Its tiles share rounding.
    lr = make_texture(6, network.receptive_radius + 9).astype(np.float32)
    changed = lr.copy()
    changed[:, 0] = 1e6
    outside = np.s_[:, (network.receptive_radius + 1) * scale :]
    assert np.array_equal(network(lr)[outside], network(changed)[outside])


def test_tiled_output_matches_untiled(model_file):
    lr = make_texture(57, 83)
    assert get_max_abs_error(eusr_tf.load("m.npz", tile=24)(lr), eusr_tf.load("m.npz")(lr)) <= 1


def test_training_with_the_papers_losses_resumes_exactly(model_file, photos, eusr):
    for run, steps in (("a", 4), ("b", 2), ("b", 4)):
        eusr(
            f"train --data=photos --init_from=m.npz --losses=c,d,dct {BATCH} --run_dir={run} "
            f"--steps={steps}"
        )
    assert_same_arrays("a/checkpoint.npz", "b/checkpoint.npz")


def test_keras_file_is_accepted_by_model_and_init_from(model_file, photos, eusr):
    generator, lr = restore_generator(model_file), make_texture(9, 7)
    generator.save("m.keras")
    expected = eusr_tf.load("m.npz")(lr)
    assert np.array_equal(eusr_tf.load("m.keras")(lr), expected)
    assert np.array_equal(eusr_tf.load(generator)(lr), expected)
    assert f"--model={model_file.config.model}" in eusr("train --init_from=m.keras --dry_run")


def test_min_weight_count_is_a_lower_bound(model_file):
    weight_count = sum(value.size for value in model_file.weights.values())
    assert 0 < model_file.config.get_min_weight_count() <= weight_count


def test_stored_model_ignores_global_keras_settings(model_file):
    lr = make_texture(5, 6)[None]
    expected = restore_generator(model_file)(lr)
    keras.config.set_image_data_format("channels_first")
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        assert np.array_equal(eusr_tf.models.load_generator("m.npz")(lr), expected)
        assert keras.config.image_data_format() == "channels_first"
        assert keras.config.dtype_policy().name == "mixed_bfloat16"
    finally:
        keras.config.set_image_data_format("channels_last")
        keras.config.set_dtype_policy("float32")
