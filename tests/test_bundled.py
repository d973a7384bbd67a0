import dataclasses
import functools
import io
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import ROOT, get_max_abs_error, make_texture, read_pixels

import eusr_tf
from eusr_tf import metrics
from eusr_tf.images.resize import downsample_bicubic, quantize, resize
from eusr_tf.model_io.model_file import BUNDLED, find_model

load = functools.cache(eusr_tf.load)
each_model = pytest.mark.parametrize("name", BUNDLED)


@each_model
def test_network_output_matches_onnx_runtime(name):
    upscale = load(name, denoise=1, preserve_tone=False)
    sr = upscale(make_texture(16, 20))
    assert get_max_abs_error(sr, read_pixels(ROOT / f"tests/data/{name}.png")) <= 1
    assert np.array_equal(sr, upscale(make_texture(16, 20)))
    assert find_model(name).stat().st_size < 5e6


@each_model
@pytest.mark.parametrize(
    "color",
    [
        (64,) * 3,
        (128,) * 3,
        (192,) * 3,
        (135, 190, 235),
        (225, 170, 140),
        *itertools.product((0, 255), repeat=3),
    ],
    ids=str,
)
def test_flat_colors_stay_flat_up_to_the_borders(name, color):
    assert get_max_abs_error(load(name)(np.full((48, 40, 3), color, np.uint8)), color) <= 3, color


@each_model
def test_tiled_output_matches_untiled_output(name):
    lr = make_texture(157, 203)
    assert get_max_abs_error(dataclasses.replace(load(name), tile=64)(lr), load(name)(lr)) <= 1


@pytest.fixture(scope="module")
def from_jpeg():
    """An HR photo, and the outputs of the default model and of bicubic for its JPEG LR image."""
    from skimage.data import coffee

    hr, file = coffee(), io.BytesIO()
    Image.fromarray(downsample_bicubic(hr, 4)).save(file, "JPEG", quality=75)
    lr = np.asarray(Image.open(file))
    return hr, load("photo")(lr), resize(lr, 4)


def test_the_default_model_does_not_sharpen_jpegs_blocks(from_jpeg):
    def measure_blockiness(image):
        steps = np.abs(np.diff(image.astype(float), axis=1)).mean(axis=(0, 2))
        return steps[31::32].mean() / steps[15::32].mean()

    _, sr, bicubic = from_jpeg
    assert measure_blockiness(sr) < measure_blockiness(bicubic)


def test_the_default_model_beats_bicubics_psnr_on_clean_input():
    from skimage.data import coffee

    hr = coffee()
    lr = downsample_bicubic(hr, 4)
    assert metrics.psnr(hr, load("photo")(lr)) > metrics.psnr(hr, resize(lr, 4)) + 0.5


@pytest.mark.parametrize("distance", [metrics.lpips_vgg, metrics.dists])
def test_the_default_model_looks_closer_than_bicubic_on_jpeg(distance, from_jpeg, hub):
    """It invents texture, so its PSNR and SSIM there are no better (docs/models.md)."""
    hr, sr, bicubic = from_jpeg
    assert distance(hr, sr) < distance(hr, bicubic)


@each_model
@given(st.tuples(*[st.integers(0, 255)] * 3), st.integers(1, 40), st.integers(1, 40))
def test_any_flat_color_is_kept(name, color, height, width):
    assert get_max_abs_error(load(name)(np.full((height, width, 3), color, np.uint8)), color) <= 3


@pytest.mark.parametrize("name", ["pcl", "sharp"])
def test_psnr_falls_as_perception_rises(name):
    """A blend of weights is valid only if the second model was trained from the first."""
    from skimage.data import coffee

    hr = coffee()[80:320, 160:400]
    models = load("psnr"), load(name, perception=0.5), load(name)
    start, middle, end = (metrics.psnr(hr, model(downsample_bicubic(hr, 4))) for model in models)
    assert start > middle > end


def test_the_default_model_removes_noise_from_a_sky():
    sky = np.broadcast_to(np.linspace((90, 140, 220), (190, 210, 240), 256)[:, None], (256, 256, 3))
    noise = np.random.default_rng(0).normal(0, 4, (64, 64, 3))
    lr = quantize(resize(sky, 1 / 4) + noise)
    assert np.std(load("photo")(lr) - sky) < 0.5 * np.std(resize(lr, 4) - sky)
