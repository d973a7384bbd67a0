import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from metric_inputs import make_seeded_weights
from scipy.fft import dctn
from support import make_texture

from eusr_tf import losses
from eusr_tf.losses.features import SharedFeatures, make_vgg16_features, perceptual_loss
from eusr_tf.models.backbones import VGG16

shapes = st.tuples(st.integers(1, 2), st.integers(1, 19), st.integers(1, 19), st.just(3))


def make_pair(shape):
    return np.random.default_rng(0).uniform(0, 255, (2, *shape)).astype(np.float32)


@given(shapes)
def test_equations_1_to_3_match_numpy_and_scipy(shape):
    hr, sr = make_pair(shape)
    edges = sum(np.abs(np.diff(hr, axis=a) - np.diff(sr, axis=a)).sum() for a in (1, 2))
    spectra = [dctn(x.astype(float), axes=(1, 2), norm="ortho") for x in (hr, sr)]
    assert float(losses.content_loss(hr, sr)) == pytest.approx(np.abs(hr - sr).mean(), rel=1e-5)
    assert float(losses.differential_loss(hr, sr)) == pytest.approx(edges / hr.size, rel=1e-5)
    assert float(losses.dct_loss(hr, sr)) == pytest.approx(
        np.mean((spectra[0] - spectra[1]) ** 2), rel=1e-4
    )


def test_equation_3_has_the_gradient_of_the_pixel_mse():
    hr, sr = map(tf.constant, make_pair((2, 7, 10, 3)))
    with tf.GradientTape() as tape:
        tape.watch(sr)
        loss = losses.dct_loss(hr, sr)
    np.testing.assert_allclose(tape.gradient(loss, sr), 2 * (sr - hr) / 420, atol=1e-5)


def test_a_constant_offset_in_uint8():
    hr, sr = np.full((1, 4, 6, 3), 10, np.uint8), np.full((1, 4, 6, 3), 7, np.uint8)
    expected = {"c": 3, "d": 0, "dct": 9, "mse": 9, "charbonnier": np.hypot(3, 0.255), "tv": 0}
    assert {name: float(losses.PIXEL_LOSSES[name](hr, sr)) for name in expected} == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.parametrize(
    ("logit", "expected"), [(0.0, np.log(2)), (100.0, 0), (-100.0, 100), (1.0, 0.3132617)]
)
def test_adversarial_losses_stay_finite(logit, expected):
    logits = tf.fill([2, 1], logit)
    assert float(losses.adversarial_loss(logits)) == pytest.approx(expected, abs=1e-6)
    assert float(losses.discriminator_loss(logits, -logits)) == pytest.approx(
        2 * expected, abs=1e-6
    )


def test_band_loss_matches_a_scipy_version():
    def compute_log_energy(image):
        luma = (image @ [0.299, 0.587, 0.114])[:24, :24]
        power = dctn(luma.reshape(3, 8, 3, 8).swapaxes(1, 2), axes=(2, 3), norm="ortho") ** 2
        bands = power.reshape(3, 3, 4, 2, 4, 2).mean((3, 5)).reshape(3, 3, 16)[..., 1:]
        pooled = (bands[1:, 1:] + bands[:-1, 1:] + bands[1:, :-1] + bands[:-1, :-1]) / 4
        return np.log(pooled + 0.5) / 2

    hr, sr = make_texture(30, 30, 1), make_texture(30, 30, 2)
    expected = [
        np.abs(compute_log_energy(hr[y:, x:]) - compute_log_energy(sr[y:, x:])).mean()
        for y, x in ((0, 0), (1, 6), (6, 3), (3, 5))
    ]
    assert float(losses.band_loss(hr[None], sr[None])) == pytest.approx(np.mean(expected), rel=1e-4)


def test_the_band_loss_prefers_other_noise_to_no_noise_and_equation_3_does_not():
    hr, other = 128 + np.random.default_rng(0).normal(0, 10, (2, 1, 48, 48, 3))
    flat = np.full_like(hr, 128)
    assert losses.band_loss(hr, other) < losses.band_loss(hr, flat) / 4
    assert losses.dct_loss(hr, other) > losses.dct_loss(hr, flat)


def test_several_heads_divide_the_adversarial_loss():
    heads = [(0.75, tf.zeros([2, 3, 3, 1])), (0.25, tf.fill([2, 1], -100.0))]
    assert float(losses.adversarial_loss(heads)) == pytest.approx(0.75 * np.log(2) + 25)


def test_the_feature_loss_compares_unit_vectors_of_one_shifted_window():
    windows, step = [], tf.Variable(0)

    def record_window(image):
        windows.append(image.numpy())
        return [image, image[:, ::2, ::2, :2]]

    def normalize(x):
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-4)

    features, shifts = SharedFeatures(record_window, 0, lambda: step), set()
    for _ in range(12):
        hr, sr = map(tf.constant, make_pair((1, 12, 14, 3)))
        loss = losses.feature_loss(features)(hr, sr)
        features(sr)  # As the discriminator would.
        a, b = windows
        ((top, left),) = [
            (y, x)
            for y in range(4)
            for x in range(4)
            if np.array_equal(a, hr[:, y : y + 8, x : x + 10])
        ]
        assert np.array_equal(b, sr[:, top : top + 8, left : left + 10])
        expected = [
            np.mean((normalize(a[s]) - normalize(b[s])) ** 2) for s in (..., np.s_[:, ::2, ::2, :2])
        ]
        assert float(loss) == pytest.approx(np.mean(expected), rel=1e-4)
        shifts.add((top, left))
        windows.clear()
        step.assign_add(1)
    assert len(shifts) > 4


def test_total_variation_sums_both_directions_of_the_output_only():
    hr, sr = make_pair((1, 2, 3, 1))
    sr[0, :, :, 0] = [[0, 1, 4], [2, 2, 0]]
    expected = ((1 + 3 + 0 + 2) + (2 + 1 + 4)) / 6
    assert float(losses.total_variation_loss(hr, sr)) == pytest.approx(expected)


def test_the_vgg16_losses_match_a_hand_written_network():
    weights = make_seeded_weights()[0]

    def compute_maps(image):
        """Return the outputs of the layers 1_1, 1_2, 2_1 and 2_2, before their ReLUs."""
        x, maps = (image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], []
        for index in (0, 2, 5, 7):
            x = tf.nn.max_pool2d(x, 2, 2, "VALID") if index == 5 else tf.cast(x, tf.float32)
            kernel = weights[f"features.{index}.weight"].transpose(2, 3, 1, 0)
            maps.append(tf.nn.conv2d(x, kernel, 1, "SAME") + weights[f"features.{index}.bias"])
            x = tf.nn.relu(maps[-1])
        return maps

    hr, sr = make_pair((1, 8, 8, 3))
    hr_maps, sr_maps = compute_maps(hr), compute_maps(sr)
    layers = {"1_2": 0.1, "2_2": 2}
    extractor = VGG16(weights, list(layers), before_relu=True)
    for distance, power in (("l1", 1), ("l2", 2)):
        errors = [np.mean(np.abs(hr_maps[index] - sr_maps[index]) ** power) for index in (1, 3)]
        actual = perceptual_loss(extractor, layers, distance)(hr, sr)
        assert float(actual) == pytest.approx(0.1 * errors[0] + 2 * errors[1], rel=1e-4)
    expected = np.mean((np.maximum(hr_maps[3], 0) - np.maximum(sr_maps[3], 0)) ** 2) / 16**2
    actual = losses.feature_loss(make_vgg16_features("vgg22", weights))(hr, sr)
    assert float(actual) == pytest.approx(expected, rel=1e-4)
