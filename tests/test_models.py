"""The networks, against their papers and independent implementations."""

import dataclasses
import inspect
import os
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.signal import correlate
from support import get_max_abs_error, make_random_model, make_texture

import eusr_tf
from eusr_tf import losses, models
from eusr_tf.config import ModelConfig
from eusr_tf.images.resize import resize
from eusr_tf.losses.features import make_vgg19_features
from eusr_tf.model_io import keras_model
from eusr_tf.model_io.model_file import ModelFile
from eusr_tf.models import unet
from eusr_tf.models.backbones import VGG16
from eusr_tf.models.layers import upscale_bicubic
from eusr_tf.train_specs import LOSSES


@pytest.mark.parametrize(
    ("name", "count", "tolerance"),
    [
        ("eusr", 7_835_907, 0),
        ("srresnet", 1_550_000, 5000),
        ("d_dbpn", 10_400_000, 50_000),
        ("ms_lapsrn", 222_500, 500),
        ("srvgg", 1_213_296, 0),
        ("rrdb(blocks=1)", 16_697_987 - 22 * 719_424, 0),  # The published one has 23 blocks.
    ],
)
def test_parameter_count_matches_the_publication(name, count, tolerance):
    generator = keras_model.build_generator(
        ModelConfig.from_settings({"model": name, "scales": (4,)})
    )
    assert (
        abs(sum(np.prod(weight.shape) for weight in generator.trainable_weights) - count)
        <= tolerance
    )


def test_every_loss_name_has_an_implementation():
    assert LOSSES.keys() - losses.PIXEL_LOSSES.keys() == {
        "features",
        "perceptual",
        "vgg22",
        "vgg54",
    }
    assert losses.PIXEL_LOSSES.keys() <= LOSSES.keys()


def test_eusr_matches_figure_1_written_in_scipy():
    model_file = make_random_model(gain=0.7, blocks=2, upscale_blocks=1)

    def apply_conv(x, name):
        kernel = model_file.weights[f"{name}/kernel"]
        padded = np.pad(x, [(len(kernel) // 2,) * 2] * 2 + [(0, 0)])
        planes = [correlate(padded, kernel[..., k], "valid") for k in range(kernel.shape[3])]
        return np.dstack(planes) + model_file.weights[f"{name}/bias"]

    def apply_blocks(x, name, count):
        for i in range(count):
            x = x + apply_conv(
                apply_conv(x, f"{name}_block{i}_conv1").clip(0), f"{name}_block{i}_conv2"
            )
        return x

    def apply_module(x, name, count):
        return x + apply_conv(apply_blocks(x, name, count), f"{name}_conv")

    lr, mean = make_texture(5, 6), 255 * np.array([0.4488, 0.4371, 0.4040])
    x = apply_module(apply_blocks(apply_conv(lr - mean, "first"), "x4_head", 2), "shared", 2)
    for up in range(2):
        upscaled = np.zeros((2 * x.shape[0], 2 * x.shape[1], 4))
        for i in range(4):
            upscaled[i // 2 :: 2, i % 2 :: 2] = x = apply_module(x, f"x4_up{up}_module{i}", 1)
        x = upscaled
    np.testing.assert_allclose(
        keras_model.restore_generator(model_file)(lr[None])[0],
        apply_conv(x, "x4_last") + mean,
        atol=0.02,
    )


@pytest.mark.parametrize("size", [(1, 1), (2, 9), (12, 7)])
def test_mirror_matches_numpy_symmetric_padding_only_at_inference(size):
    unpadded, mirroring = (
        keras_model.restore_generator(make_random_model(mirror=padding, scales=(4,)))
        for padding in (0, 3)
    )
    lr = make_texture(*size)[None].astype(np.float32)
    padded = np.pad(lr, [(0, 0), (3, 3), (3, 3), (0, 0)], "symmetric")
    assert get_max_abs_error(mirroring(lr), unpadded(padded)[:, 12:-12, 12:-12]) < 1e-3
    assert (
        get_max_abs_error(mirroring(lr, training=True), unpadded(lr))
        == 0
        < get_max_abs_error(mirroring(lr), unpadded(lr))
    )


def test_discriminator_has_the_papers_layers():
    discriminator = models.Discriminator()
    assert [conv.kernel.shape[3] for conv in discriminator.convs] == [
        32,
        32,
        64,
        64,
        128,
        128,
        256,
        256,
        512,
        512,
    ]
    assert (len(discriminator.norms), tuple(discriminator.hidden.kernel.shape)) == (
        9,
        (6 * 6 * 512, 1024),
    )
    assert discriminator(np.zeros((2, 192, 192, 3), np.float32)).shape == (2, 1)


@pytest.mark.parametrize("scale", [2, 3, 4, 8])
def test_upscale_bicubic_matches_resize(scale):
    lr = make_texture(7, 9).astype(np.float32)
    inner = (slice(scale, -scale),) * 2
    assert (
        get_max_abs_error(upscale_bicubic(lr[None], scale)[0][inner], resize(lr, scale)[inner])
        < 1e-3
    )


def test_vgg_losses_are_scaled_features_of_the_given_weights():
    keras.utils.set_random_seed(0)
    vgg = keras.applications.VGG19(include_top=False, weights=None)
    hr, sr = (make_texture(32, 32, seed)[None].astype(np.float32) for seed in (1, 2))

    def compute_features(x, depth):
        x = x[..., ::-1] - np.array([103.939, 116.779, 123.68], np.float32)
        for layer in vgg.layers[1 : depth + 1]:
            x = layer(x)
        return x.numpy()

    for name, depth in (("vgg22", 5), ("vgg54", 20)):
        expected = (
            np.mean((compute_features(hr, depth) - compute_features(sr, depth)) ** 2) / 12.75**2
        )
        assert float(losses.feature_loss(make_vgg19_features(name, vgg))(hr, sr)) == pytest.approx(
            expected, rel=1e-3
        )


def test_srgan_preset_requires_vgg_weights(photos, eusr):
    make_random_model(model="srresnet").write(Path("start.npz"))
    command = "train --preset=srgan --init_from=start.npz --data=photos"
    command += " --batch_size=2 --patch_size=8 --steps=1"
    assert "--vgg_weights" in eusr(command, status=2)
    keras.applications.VGG19(include_top=False, weights=None).save_weights("vgg.weights.h5")
    assert "vgg54" in eusr(command, "--vgg_weights=vgg.weights.h5")


def test_flops_count_two_for_each_use_of_a_weight():
    network = eusr_tf.load(models.Compact()).network
    kernels = 9 * (3 * 64 + 16 * 64 * 64 + 64 * 48)
    assert network.parameters == kernels + 17 * 64 + 48
    assert network.flops == 2 * (kernels + 25 * 3 * 48) <= 1.3e6  # With the bicubic skip.


def test_forked_process_raises_instead_of_hanging(monkeypatch):
    upscale = eusr_tf.load(models.Compact(filters=4, blocks=1), fast_path=False)
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(eusr_tf.EusrError, match="spawn"):
        upscale(make_texture(4, 4))


@pytest.mark.parametrize("model", ["eusr", "eusr(initializer='he')", "eusr(skip=True)"])
def test_eusr_initial_weight_variances(model):
    keras.utils.set_random_seed(0)
    config = ModelConfig(model, (2,), filters=32, blocks=5, upscale_blocks=0, head_blocks=0)
    variables = keras_model.get_named_variables(keras_model.build_generator(config))
    weights, fan_in, is_paper = keras_model.get_weight_arrays(variables), 9 * 32, model == "eusr"
    expected_variances = {
        "first": 2 / (27 + fan_in),
        "shared_block0_conv1": (1e-4 / 5 if is_paper else 2) / fan_in,
        "shared_block4_conv2": 1e-4 / 5 / fan_in,
        "shared_conv": (1 if is_paper else 0.01) / fan_in,
        "x2_last": (1 if is_paper else 0.01) * 2 / (27 + fan_in),
    }
    for name, variance in expected_variances.items():
        assert weights[f"{name}/kernel"].var() == pytest.approx(variance, rel=0.1)
        assert not weights[f"{name}/bias"].any()


def test_he_initializer_does_not_add_the_bicubic_skip():
    model_file, lr = make_random_model(), make_texture(5, 6)[None]
    he_file = ModelFile(
        dataclasses.replace(model_file.config, model="eusr(initializer='he')"), model_file.weights
    )
    outputs = [keras_model.restore_generator(file)(lr) for file in (model_file, he_file)]
    assert np.array_equal(*outputs)


@pytest.mark.parametrize("name", ["compact", "srvgg"])
def test_scale_1_with_zero_residual_is_the_identity(name):
    model_file, lr = make_random_model(model=name, scales=(1,)), make_texture(5, 6)[None]
    model_file.weights["trunk_last/kernel" if name == "compact" else "last/kernel"].fill(0)
    model_file.weights["trunk_last/bias" if name == "compact" else "last/bias"].fill(0)
    assert np.array_equal(keras_model.restore_generator(model_file)(lr), lr)


def test_compact_depth_is_not_limited_by_recursion():
    recursion_limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 120)
    try:
        generator = models.Compact(filters=1, blocks=40)
    finally:
        sys.setrecursionlimit(recursion_limit)
    assert generator(make_texture(2, 3)[None]).shape == (1, 8, 12, 3)


def test_upsample_bilinear_matches_tensorflow():
    x = make_texture(5, 4)[None].astype(np.float32)
    assert get_max_abs_error(unet.upsample_bilinear(x), tf.image.resize(x, (10, 8))) < 1e-3


def test_spectral_conv_divides_by_the_largest_singular_value():
    keras.utils.set_random_seed(0)
    layer, x = unet.SpectralConv(3, 3, 1, "conv"), make_texture(5, 4)[None] / np.float32(255)
    layer(x)
    initial_vector, kernel = layer.singular_vector.numpy(), layer.conv.kernel.numpy()
    layer(x)
    assert np.array_equal(layer.singular_vector, initial_vector)
    for _ in range(60):
        layer(x, training=True)
    with tf.GradientTape(persistent=True) as tape:
        actual = layer(x, training=True)
        matrix = tf.reshape(layer.conv.kernel, [-1, 3])
        expected = tf.nn.conv2d(x, layer.conv.kernel / tf.linalg.svd(matrix)[0][0], 1, "SAME")
    assert np.array_equal(layer.conv.kernel, kernel)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    gradients = [tape.gradient(y, layer.conv.kernel) for y in (actual, expected)]
    np.testing.assert_allclose(*gradients, rtol=0.01, atol=0.02)


def test_unet_discriminator_has_the_size_of_real_esrgans():
    discriminator = models.UNetDiscriminator()
    assert sum(np.prod(weight.shape) for weight in discriminator.trainable_weights) == 4_376_897
    assert discriminator(make_texture(13, 18)[None]).shape == (1, 13, 18, 1)


def test_vgg16_taps_before_relu():
    rng, weights = np.random.default_rng(0), {}
    for index in (0, 2, 5, 7):
        weights[f"features.{index}.weight"] = rng.normal(0, 0.3, (3, 3, 3, 3)).astype(np.float32)
        weights[f"features.{index}.bias"] = np.zeros(3, np.float32)
    networks = [VGG16(weights, ("1_1", "2_2"), before_relu) for before_relu in (True, False)]
    for size in (8, 6):
        image = make_texture(size, size)[None]
        for linear, rectified in zip(*(network(image) for network in networks), strict=True):
            assert np.min(linear) < 0
            np.testing.assert_allclose(np.maximum(linear, 0), rectified, atol=1e-5)
