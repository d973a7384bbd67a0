"""`denoise`, `preserve_tone` and alpha. The measures use SciPy, and not the product's filters."""

import dataclasses
import functools
import io

import numpy as np
import pytest
from fake_backend import SmoothingBackend
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import gaussian_filter, uniform_filter
from skimage import data as samples
from support import get_max_abs_error, make_texture, read_pixels

import eusr_tf
from eusr_tf.images.resize import quantize, resize
from eusr_tf.inference import filters, preview
from eusr_tf.inference.upscaler import Upscaler, resolve_denoise
from eusr_tf.model_io.model_file import BUNDLED

LUMA = np.array([0.299, 0.587, 0.114])
CROPS = {
    "wood": lambda: samples.coffee()[220:380, 420:580],
    "fur": lambda: samples.chelsea()[60:220, 130:290],
}
load = functools.cache(eusr_tf.load)
upscale_auto = Upscaler(SmoothingBackend(), 2, denoise="auto")


def compress_jpeg(image, quality):
    Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=quality)
    return read_pixels(file)


def measure_texture_loss(lr, sr):
    """Return the fraction of the textured pixels of `lr` that lose half of their contrast."""

    def compute_contrast(image):
        luma = image @ LUMA
        return np.sqrt(uniform_filter((luma - gaussian_filter(luma, 1.2)) ** 2, 9).clip(0))

    before, after = compute_contrast(lr), compute_contrast(resize(sr.astype(float), lr.shape[:2]))
    return np.mean((after < before / 2)[before > 2])


def measure_noise_ratio(lr, sr, hr):
    """Return the noise in `sr` over that of bicubic upscaling."""
    return np.std(sr - hr.astype(float)) / np.std(resize(lr, hr.shape[:2]) - hr.astype(float))


def measure_tone_error(lr, sr):
    residual = lr - resize(sr.astype(float), lr.shape[:2])
    return np.abs(gaussian_filter(residual, 3, axes=(0, 1))).max()


def measure_edge_width(coverage):
    """Return the mean width of a disk's outline, from 10% to 90% of `coverage`, in pixels."""
    perimeter = 2 * np.sqrt(np.pi * np.sum(coverage > 0.5))
    return np.sum((coverage > 0.1) & (coverage < 0.9)) / perimeter


def make_halftone(gray, size=24):
    return np.asarray(Image.new("L", (size, size), gray).convert("1").convert("L"))


def make_disk(size=40):
    """Return the alpha of an antialiased disk."""
    y, x = np.indices((8 * size, 8 * size)) / (8 * size) - 0.5
    return quantize(255 * (np.hypot(x, y) < 0.35).reshape(size, 8, size, 8).mean((1, 3)))


def make_noisy_image(clean, sigma):
    return quantize(clean + sigma * np.random.default_rng(0).normal(size=clean.shape))


@given(st.tuples(*[st.integers(1, 70)] * 4), st.sampled_from([1, 3]))
def test_float32_filters_match_references(lengths, channel_count):
    image = make_texture(*lengths[:2])[..., :channel_count].astype(np.float32)
    assert (
        get_max_abs_error(filters.resize_float32(image, lengths[2:]), resize(image, lengths[2:]))
        < 1e-3
    )
    expected = gaussian_filter(image, 2, radius=5, axes=(0, 1))
    assert get_max_abs_error(filters.blur_gaussian(image, 2), expected) < 1e-3


def test_threaded_filters_match_reference(monkeypatch):
    monkeypatch.setattr(filters, "THREADS", 3)
    image, target = make_texture(300, 300).astype(np.float32), np.ones((1200, 1200, 3), np.float32)
    filters.combine_upsampled(target, image)
    assert get_max_abs_error(target, resize(image, 4) + 1) < 1e-3


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((None,), "auto"),
        ((None, "Photo"), "auto"),
        ((None, "./photo"), 1),
        ((None, "sharp"), 1),
        ((None, None, 0.5), 1),
        (("0.5", "photo"), 0.5),
        (("AUTO", "pcl"), "auto"),
    ],
)
def test_only_photo_defaults_to_auto(arguments, expected):
    assert resolve_denoise(*arguments) == expected


@pytest.mark.parametrize("name", CROPS)
def test_default_model_keeps_texture(name):
    lr = compress_jpeg(CROPS[name](), 92)
    assert measure_texture_loss(lr, load()(lr)) <= 0.1


@pytest.mark.parametrize("index", range(3))
def test_default_model_removes_sky_noise(index, data):
    lr, hr = (read_pixels(data / f"sky/{role}/{index}.png") for role in ("LR", "HR"))
    assert measure_noise_ratio(lr, load()(lr), hr) <= 0.5


def test_auto_restores_texture_above_noise_floor():
    clean = np.full((96, 128, 3), 120.0)
    clean[:, 64:] += np.random.default_rng(1).normal(0, 10, (96, 64, 1))
    lr = make_noisy_image(clean, 3)
    auto, smoothed = upscale_auto(lr), Upscaler(SmoothingBackend(), 2)(lr)
    assert get_max_abs_error(auto[:, :100], smoothed[:, :100]) <= 1
    assert measure_texture_loss(lr[:, 72:], auto[:, 144:]) == 0
    assert measure_texture_loss(lr[:, 72:], smoothed[:, 144:]) > 0.9


@pytest.mark.parametrize("kind", ["clipped", "flat", "gradient", "transparent"])
def test_noiseless_area_does_not_lower_noise_floor(kind):
    lr = make_noisy_image(np.full((96, 160, 3), 120.0), 6)
    if kind == "clipped":
        lr[:, 70:] = make_noisy_image(np.full((96, 90, 3), 262.0), 6)
    elif kind == "flat":
        lr[:, 70:] = 110
    elif kind == "gradient":
        lr[:, 70:] = np.linspace(100, 127, 90).round()[:, None]
    else:
        lr = np.dstack([lr, np.full((96, 160), 255, np.uint8)])
        lr[:, 70:] = make_noisy_image(np.full((96, 90, 4), 120.0), 1) * [1, 1, 1, 0]
    smoothed = Upscaler(SmoothingBackend(), 2)(lr)
    assert upscale_auto(lr)[:, :120, :3].std() < 1.05 * smoothed[:, :120, :3].std()


def test_noise_that_grows_with_brightness_is_removed():
    clean = np.broadcast_to(np.linspace(15, 235, 160)[:, None], (120, 160, 3))
    lr, hr = make_noisy_image(clean, np.sqrt(clean) / 2), resize(clean, 2)
    smoothed = Upscaler(SmoothingBackend(), 2)(lr)
    assert np.std(upscale_auto(lr) - hr) < 1.05 * np.std(smoothed - hr)


def test_auto_restores_no_noise_beside_strong_edges():
    hr = np.tile(np.repeat([60.0, 190.0], 96), (192, 1))
    ideal_denoiser = SmoothingBackend()
    ideal_denoiser.run = lambda lr: np.dstack([hr] * 3).astype(np.float32)
    lr = make_noisy_image(resize(hr, 1 / 2), 4)
    assert get_max_abs_error(Upscaler(ideal_denoiser, 2, tile=96, denoise="auto")(lr), hr) <= 1


def test_preview_uses_noise_floor_of_full_image():
    sigma = np.where(np.arange(200) < 100, 1, 8)
    lr = make_noisy_image(np.full((64, 200), 120.0), sigma)
    panel = preview.render_panel(lr, preview.Region(151, 11, 30, 30), upscale_auto)
    assert get_max_abs_error(panel.convert("L"), upscale_auto(lr)[22:82, 302:362]) <= 1


def test_denoise_0_keeps_noise_and_strong_edges():
    noisy = make_noisy_image(np.full((60, 60), 100.0), 6)
    upscalers = [Upscaler(SmoothingBackend(), 2, denoise=value) for value in (0, 0.5, 1)]
    noise = [upscale(noisy).std() for upscale in upscalers]
    assert noise[0] == pytest.approx(resize(noisy, 2).std(), rel=0.1)
    assert noise[0] > noise[1] > noise[2] == pytest.approx(6 / 3, rel=0.1)  # The mean of nine.
    edge = np.tile(np.repeat(np.uint8([20, 235]), 10), (8, 1))
    assert get_max_abs_error(upscalers[0](edge), upscalers[2](edge)) < 12


@pytest.mark.parametrize("name", BUNDLED)
def test_bundled_models_keep_halftone_tone(name):
    lr = np.hstack([make_halftone(222), make_halftone(40)])
    assert measure_tone_error(lr, load(name)(lr)) <= 3


@given(st.floats(0.7, 1.6), st.floats(-30, 30), st.sampled_from([0, 1, "auto"]), st.booleans())
def test_tone_is_kept_for_biased_network(gain, bias, denoise, is_halftone):
    lr = make_halftone(222, 41) if is_halftone else make_texture(37, 41)
    network = SmoothingBackend(lambda values: gain * (values - 128) + 128 + bias)
    assert (
        measure_tone_error(lr, Upscaler(network, 2, denoise=denoise, preserve_tone=True)(lr)) <= 3
    )


def test_tone_correction_restores_no_noise():
    lr = make_noisy_image(np.full((64, 64), 120.0), 6)
    raw = Upscaler(SmoothingBackend(lambda values: values + 12), 2)
    corrected = dataclasses.replace(raw, preserve_tone=True)(lr)
    assert abs(corrected.mean() - 120) < 3 < abs(raw(lr).mean() - 120)
    assert corrected.std() < 1.1 * raw(lr).std()


def test_tone_correction_leaves_accurate_output_unchanged():
    lr = make_noisy_image(np.broadcast_to(np.linspace(60, 180, 50), (40, 50)), 4)
    raw = Upscaler(SmoothingBackend(), 2)
    assert np.array_equal(dataclasses.replace(raw, preserve_tone=True)(lr), raw(lr))


def test_logo_outline_is_as_sharp_as_flattened():
    alpha = make_disk()
    output = load()(np.dstack([np.full((*alpha.shape, 3), (20, 60, 160), np.uint8), alpha]))
    width = measure_edge_width(output[..., 3] / 255)
    assert width <= measure_edge_width(1 - load()(255 - alpha) / 255) + 0.3
    assert width < 0.6 * measure_edge_width(resize(alpha, 4) / 255)
    assert (output[60:100, 60:100, 3] == 255).all()
    assert not output[:12, :, 3].any()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_uniform_alpha_areas_stay_exact(dtype):
    lr, opaque = np.full((12, 30, 2), 201, dtype), np.iinfo(dtype).max
    lr[..., 1] = np.repeat([0, 77, opaque], 10)
    alpha = Upscaler(SmoothingBackend(lambda values: 0.9 * values + 9), 2)(lr)[..., 1]
    assert [np.unique(alpha[:, x : x + 14]).tolist() for x in (2, 22, 44)] == [[0], [77], [opaque]]


def test_separate_alpha_keeps_colors_under_transparent_pixels():
    colors = make_texture(40, 40)
    lr = np.dstack([colors, make_disk()])
    separate = dataclasses.replace(upscale_auto, alpha="separate")(lr)
    assert np.array_equal(separate[..., :3], upscale_auto(colors))
    assert np.array_equal(separate[..., 3], upscale_auto(lr)[..., 3])
    assert get_max_abs_error(upscale_auto(lr)[:4, :4, :3], separate[:4, :4, :3]) > 10
