import dataclasses
import hashlib
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from support import ROOT, get_max_abs_error, make_texture, read_code_blocks

import eusr_tf
from eusr_tf import EusrError, TrainConfig
from eusr_tf.data.augment import make_patch_sampler
from eusr_tf.data.degradations import DEGRADATIONS, Degradation
from eusr_tf.data.pairs import ImagePair
from eusr_tf.data.pipeline import PatchSampler, build_dataset
from eusr_tf.data.synthetic import render_synthetic_pairs
from eusr_tf.images.resize import downsample_bicubic


def make_blocky_pair(height=14, width=19):
    lr = make_texture(height, width)
    return ImagePair("a", lr.repeat(4, 0).repeat(4, 1), {4: lr, 2: lr.repeat(2, 0).repeat(2, 1)})


def draw_batch(pairs, count, seed=0, **options):
    sampler = make_patch_sampler(pairs, TrainConfig(**options))
    return next(build_dataset(sampler, (4,), count, seed).as_numpy_iterator())


@settings(max_examples=4)
@given(st.integers(0, 2**31 - 1), st.integers(4, 14))
def test_patches_are_aligned(seed, size):
    lr, hr = draw_batch([make_blocky_pair()], 16, seed, patch_size=size)
    assert lr.shape == (16, size, size, 3)
    assert np.array_equal(hr, lr.repeat(4, 1).repeat(4, 2))


def test_every_position_occurs_in_all_eight_orientations():
    pair = make_blocky_pair(7, 8)
    windows = [pair.lr[4][y : y + 6, x : x + 6] for y in range(2) for x in range(3)]
    expected = {np.rot90(x, k).tobytes() for w in windows for x in (w, w[::-1]) for k in range(4)}
    assert {lr.tobytes() for lr in draw_batch([pair], 600, patch_size=6)[0]} == expected


def test_batches_follow_from_the_step_however_they_are_sharded():
    def take_batches(count, **options):
        data = build_dataset(PatchSampler([make_blocky_pair()], 6), (2, 4), 4, **options)
        return [hr for _, hr in data.take(count).as_numpy_iterator()]

    batches = take_batches(5)
    assert [hr.shape[1] for hr in batches] == [12, 24, 12, 24, 12]
    assert all(map(np.array_equal, take_batches(2, start=3), batches[3:], strict=True))
    assert not np.array_equal(take_batches(1, seed=1)[0], batches[0])
    shards = [
        take_batches(2, start=3, input_context=tf.distribute.InputContext(2, i, 4))
        for i in range(2)
    ]
    assert sorted(x.tobytes() for shard in shards for x in shard) == sorted(
        x.tobytes() for x in batches[3]
    )


def test_the_public_dataset_feeds_keras(photos, monkeypatch):
    monkeypatch.setattr("eusr_tf.data.loading.log.warning", pytest.fail)
    data = eusr_tf.dataset("photos", scale=3, patch_size=8, batch_size=5)
    assert data.element_spec == (tf.TensorSpec([5, 8, 8, 3]), tf.TensorSpec([5, 24, 24, 3]))
    lr, hr = next(data.as_numpy_iterator())
    assert (
        get_max_abs_error(
            lr[0, 2:-2, 2:-2], downsample_bicubic(hr[0].astype(np.uint8), 3)[2:-2, 2:-2]
        )
        <= 1
    )
    with pytest.raises(EusrError, match="`batch_size=0`"):
        eusr_tf.dataset("photos", batch_size=0)


def test_zoom_makes_pairs_leaves_the_grid_and_downsamples_half_of_the_patches():
    ramp = np.broadcast_to(np.arange(240, dtype=np.uint8)[:, None, None], (240, 240, 3)).copy()
    lr, hr = draw_batch(
        [ImagePair("a", ramp, {4: downsample_bicubic(ramp, 4)})], 300, patch_size=8, zoom=2
    )
    assert (
        get_max_abs_error(lr, [downsample_bicubic(x, 4) for x in hr]) <= 1
    )  # A rotation changes what is rounded first.
    spans = np.ptp(hr, axis=(1, 2, 3)) + 1
    assert spans.min() == 32
    assert 58 < spans.max() <= 64
    assert np.mean(spans == 32) == pytest.approx(0.5, abs=0.1)
    assert {x.min() % 4 for x in hr[spans == 32]} == {0, 1, 2, 3}


def test_options_shift_the_mix_of_patches():
    plain = ImagePair(
        "b", np.full((48, 48, 3), 9, np.uint8), {4: np.full((12, 12, 3), 9, np.uint8)}
    )

    def measure_flat_fraction(pairs, **options):
        return np.mean(
            np.ptp(draw_batch(pairs, 400, patch_size=8, **options)[1], (1, 2)).max(1) == 0
        )

    assert measure_flat_fraction([make_blocky_pair(), plain]) == pytest.approx(0.5, abs=0.08)
    assert measure_flat_fraction([make_blocky_pair(), plain], min_detail=0.5) == pytest.approx(
        0.15 / 1.15, abs=0.06
    )
    assert measure_flat_fraction([make_blocky_pair()], flat_share=0.3) == pytest.approx(
        0.3, abs=0.08
    )
    lr, hr = draw_batch([make_blocky_pair()], 200, patch_size=8, degrade=0.5, damage="wide")
    assert np.mean((lr == hr[:, ::4, ::4]).all((1, 2, 3))) == pytest.approx(0.5, abs=0.1)


def test_sharpening_is_an_unsharp_mask_on_the_target_alone():
    (lr, hr), (same, sharp) = (
        draw_batch([make_blocky_pair()], 2, patch_size=10, flat_share=1e-9, sharpen=s)
        for s in (0, 0.5)
    )
    expected = (1.5 * hr - 0.5 * gaussian_filter(hr * 1.0, (0, 2, 2, 0))).clip(0, 255)
    assert np.array_equal(lr, same)
    assert get_max_abs_error(sharp[:, 8:-8, 8:-8], expected[:, 8:-8, 8:-8]) < 0.6


@pytest.mark.parametrize("name", DEGRADATIONS)
def test_degradation_keeps_the_color_and_the_alignment(name):
    """A shift or a cast would teach the network to undo it in every photo."""
    hr = gaussian_filter(make_texture(96, 96), (6, 6, 0))
    lr = downsample_bicubic(hr, 4)
    mean = np.mean([DEGRADATIONS[name](lr, hr, np.random.default_rng(i)) for i in range(300)], 0)
    error = (mean - lr)[3:-3, 3:-3]
    assert np.abs(error.mean((0, 1))).max() < 0.5
    for axis in (0, 1):
        slope = np.gradient(lr * 1.0, axis=axis)[3:-3, 3:-3]
        assert abs(np.sum(error * slope) / np.sum(slope**2)) < 0.05  # In LR pixels.


def test_drawings_are_the_same_every_time_and_fit_a_patch():
    first, second = render_synthetic_pairs(3, (4,), 500), render_synthetic_pairs(4, (4,), 500)
    assert all(np.array_equal(a.hr, b.hr) for a, b in zip(first, second, strict=False))
    assert [(pair.lr[4].shape, pair.hr.std() > 10) for pair in first] == [((125, 125, 3), True)] * 3


def hash_arrays(arrays):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


@pytest.mark.parametrize(
    ("options", "expected_digest"),
    [
        ({}, "1c66ee244e0d74b9"),
        (
            {"zoom": 1.5, "min_detail": 9, "flat_share": 0.1, "degrade": 0.5, "damage": "mild"},
            "650096dfcfb7045f",
        ),
        ({"degrade": 0.75, "damage": "wide"}, "146a6e92477c16a9"),
    ],
)
def test_8_bit_batches_are_those_of_version_0_7(options, expected_digest):
    """A stored run resumes exactly only if its batches stay the same."""
    images = [make_texture(72, 80, seed) for seed in range(3)]
    pairs = [ImagePair("", hr, {s: downsample_bicubic(hr, s) for s in (2, 4)}) for hr in images]
    sampler = make_patch_sampler(pairs, TrainConfig(patch_size=8, **options))
    batches = build_dataset(sampler, (2, 4), 32, 7).take(2).as_numpy_iterator()
    assert hash_arrays(images for batch in batches for images in batch) == expected_digest


def make_inverted_pair():
    """Return a pair whose LR file cannot be derived from its HR image by any degradation."""
    hr = gaussian_filter(make_texture(120, 120), (3, 3, 0))
    return ImagePair("a", hr, {4: 255 - downsample_bicubic(hr, 4)}, lr_file_scales=frozenset({4}))


def test_zoom_resizes_aligned_windows_of_the_lr_and_hr_files():
    pair = make_inverted_pair()
    lr, hr = draw_batch([pair], 64, patch_size=12, zoom=2)
    expected = 255.0 - np.array([downsample_bicubic(patch, 4) for patch in hr])
    errors = (lr - expected)[:, 2:-2, 2:-2]
    assert np.abs(errors).mean() < 1
    for axis in (1, 2):
        slopes = np.gradient(expected, axis=axis)[:, 2:-2, 2:-2]
        shifts = np.sum(errors * slopes, (1, 2, 3)) / np.sum(slopes**2, (1, 2, 3))
        assert np.abs(shifts).max() < 0.1  # In LR pixels.
    windows = np.lib.stride_tricks.sliding_window_view(pair.lr[4], (12, 12, 3))
    histograms = {np.sort(window).tobytes() for window in windows.reshape(-1, 12 * 12 * 3)}
    is_unzoomed = [np.sort(patch, None).tobytes() in histograms for patch in lr]
    assert np.mean(is_unzoomed) == pytest.approx(0.56, abs=0.15)


@pytest.mark.parametrize("name", DEGRADATIONS)
def test_degradation_applies_on_top_of_an_lr_file(name):
    pair, rng = make_inverted_pair(), np.random.default_rng(0)
    results = [Degradation(name)(pair.lr[4], pair.hr, rng, is_lr_file=True) for _ in range(60)]
    errors = np.abs(np.array(results, float) - pair.lr[4]).mean((1, 2, 3))
    assert errors.mean() > 1
    assert errors.max() < np.abs(255.0 - 2.0 * pair.lr[4]).mean() / 2  # Half the way to HR's.


@pytest.mark.parametrize("options", [{}, {"zoom": 2, "sharpen": 0.1}, {"degrade": 1}])
def test_16_bit_targets_keep_their_precision(options):
    dim = make_texture(64, 64).astype(np.uint16) * 2  # Under 2 of the 255 levels of 8 bits.
    pair = ImagePair("a", dim, {4: downsample_bicubic(dim, 4)})
    lr, hr = draw_batch([pair], 8, patch_size=8, **options)
    assert lr.dtype == hr.dtype == np.float32
    assert hr.mean() == pytest.approx(dim.mean() / 257, rel=0.2)
    assert min(len(np.unique(patch)) for patch in hr) > 50
    if "degrade" not in options:
        assert min(len(np.unique(patch)) for patch in lr) > 30
    if not options:
        assert set(np.round(hr * 257, 2).flat) <= set(dim.flat)


def test_8_and_16_bit_images_share_one_range():
    pairs = [
        ImagePair("a", np.full((32, 32, 3), value), {4: np.full((8, 8, 3), value)})
        for value in (np.uint8(200), np.uint16(200 * 257))
    ]
    assert {*np.concat(draw_batch(pairs, 16, patch_size=8), axis=None)} == {200}
    degraded = Degradation("mild")(pairs[1].lr[4], pairs[1].hr, np.random.default_rng(0))
    assert degraded.mean() == pytest.approx(200 * 257, rel=0.01)


@pytest.mark.parametrize("name", DEGRADATIONS)
@given(st.integers(0, 2**31), st.integers(4, 20), st.integers(4, 20), st.sampled_from([1, 2, 3, 8]))
def test_degradation_returns_a_uint8_lr_patch_of_any_shape(name, seed, height, width, scale):
    hr = make_texture(height * scale, width * scale)
    lr = Degradation(name)(hr[::scale, ::scale], hr, np.random.default_rng(seed))
    assert (lr.dtype, lr.shape) == (np.uint8, (height, width, 3))


def test_realistic_leaves_a_tenth_of_the_patches_clean():
    hr = make_texture(32, 32)
    lr, rng = hr[::4, ::4], np.random.default_rng(0)
    is_clean = [np.array_equal(DEGRADATIONS["realistic"](lr, hr, rng), lr) for _ in range(500)]
    assert np.mean(is_clean) == pytest.approx(0.1, abs=0.035)


@pytest.fixture
def plugin(monkeypatch):
    Path("my_degradations.py").write_text("""
def add(hr, scale, rng, offset=0):
    hr //= 2  # In place, which must not change the target.
    return hr[::scale, ::scale] + offset
def return_float(hr, scale, rng):
    return hr[::scale, ::scale] / 255
def return_hr(hr, scale, rng):
    return hr
def return_none(hr, scale, rng):
    pass
def take_one(hr):
    return hr
""")
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("my_degradations", None)


@pytest.mark.parametrize("lr_file_scales", [set(), {4}])
def test_a_plugin_degrades_the_hr_patch_or_else_the_lr_file(lr_file_scales, plugin):
    pair = make_blocky_pair()
    pair = dataclasses.replace(pair, lr={4: 255 - pair.lr[4]}, lr_file_scales=lr_file_scales)
    lr, hr = draw_batch([pair], 4, patch_size=8, degrade=1, damage="my_degradations.add(offset=3)")
    source = 255 - hr if lr_file_scales else hr
    assert np.array_equal(lr, source[:, ::4, ::4] // 2 + 3)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("my_degradations.return_float", "float64 array.*must return a uint8"),
        ("my_degradations.return_hr", r"\(32, 32, 3\).*of shape \(8, 8, 3\)"),
        ("my_degradations.return_none", "NoneType"),
        ("my_degradations.take_one", r"take_one\(hr, scale, rng\)"),
        ("my_degradations.add(sigma=1)", "sigma"),
        ("harsh", "mild, wide, realistic"),
        ("mild(sigma=1)", "no arguments"),
    ],
)
def test_an_invalid_degradation_is_rejected(damage, message, plugin):
    with pytest.raises(EusrError, match=f"`damage`.*{message}"):
        Degradation(damage).validate(8, (4,))


def test_the_sampler_keeps_the_error_of_a_plugin(plugin):
    config = TrainConfig(patch_size=8, degrade=1, damage="my_degradations.return_hr")
    sampler = make_patch_sampler([make_blocky_pair()], config)
    with pytest.raises(tf.errors.OpError):
        next(iter(build_dataset(sampler, (4,), 1)))
    assert isinstance(sampler.error, EusrError)


def test_at_scale_1_the_clean_lr_patch_is_the_hr_patch(photos):
    lr, hr = next(eusr_tf.dataset("photos", scale=1, patch_size=8).as_numpy_iterator())
    assert lr.shape == (16, 8, 8, 3)
    assert np.array_equal(lr, hr)


def test_the_documented_plugin_adds_its_noise(plugin):
    Path("my_degradations.py").write_text(read_code_blocks(ROOT / "docs/data.md", "python")[0])
    degradation = Degradation("my_degradations.add_noise(sigma=25)")
    degradation.validate(8, (1, 3))
    hr = np.full((64, 64, 3), 128, np.uint8)
    assert degradation(hr, hr, np.random.default_rng(0)).std() == pytest.approx(25, abs=1)
