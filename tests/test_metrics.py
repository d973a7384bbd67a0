"""The classical metrics against reference implementations. Only the photographs need test data."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from metric_inputs import REFERENCE, blur_image, make_test_pattern
from PIL import Image
from scipy.io import loadmat, savemat
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from support import make_texture, read_pixels
from threadpoolctl import threadpool_info, threadpool_limits

from eusr_tf import EusrError, metrics
from eusr_tf.images.reading import read_rgb
from eusr_tf.images.resize import downsample_bicubic, resize
from eusr_tf.metrics import naturalness
from eusr_tf.metrics.distortion import mse
from eusr_tf.metrics.ma_forests import MaModel
from eusr_tf.metrics.protocol import prepare_luma, to_luma
from eusr_tf.metrics.scorer import Scorer

OCTAVE = json.loads((REFERENCE / "reference.json").read_text())
TOY_FOREST = REFERENCE / "toy_forest.mat"
WANG = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 255}


@pytest.fixture
def synthetic_niqe_model(monkeypatch):
    """A substitute for the authors' model, which is not distributed with the tests."""
    k = np.arange(36)
    model = k % 5 / 4, 0.05 * 0.5 ** abs(k - k[:, None])
    monkeypatch.setattr(naturalness, "_read_model", lambda directory: model)


def hash_image(image):
    return hashlib.sha256(image.astype(np.uint8).tobytes()).hexdigest()


def check_ma_features(image, expected):
    assert hash_image(image) == expected["rgb_sha256"]
    assert hash_image(prepare_luma(image)) == expected["y_sha256"]
    for features, key, tolerance in zip(
        metrics.ma_features(image), ("ma_f1", "ma_f2", "ma_f3"), (1e-6, 1e-8, 1e-8), strict=True
    ):
        np.testing.assert_allclose(features, expected[key], rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", OCTAVE["images"])
def test_photographs_match_the_original_code(name, data):
    expected, (directory, stem) = OCTAVE["images"][name], name.split("/")
    hr, lr = (
        read_rgb(data / f"assets/{directory}/{role}/{stem}_{role}.png") for role in ("HR", "LR")
    )
    sr = resize(lr, 4)
    for image, role in (hr, "hr"), (sr, "bicubic"):
        check_ma_features(image, expected[role])
        assert metrics.niqe(image) == pytest.approx(expected[role]["niqe"], abs=1e-6)
    for key, metric in {
        "mse": mse,
        "rmse": metrics.rmse,
        "psnr": metrics.psnr,
        "ssim_same": metrics.ssim,
    }.items():
        assert metric(hr, sr) == pytest.approx(expected["bicubic"][key], abs=1e-9)


def test_ma_features_of_a_test_pattern_match_the_original_code():
    check_ma_features(make_test_pattern(), OCTAVE["synthetic"])


def test_forests_match_the_original_code():
    model = MaModel(TOY_FOREST)
    cases = [case for image in OCTAVE["images"].values() for case in image.values()]
    cases = [case for case in cases if "toy_forest" in case]
    assert len(cases) >= 10
    for case in cases:
        features = tuple(np.array(case[f"ma_f{group}"]) for group in (1, 2, 3))
        values = [forest(group) for forest, group in zip(model.forests, features, strict=True)]
        assert values == pytest.approx(case["toy_forest"]["s"], abs=1e-9)
        assert model(features) == pytest.approx(case["toy_forest"]["score"], abs=1e-9)


def test_niqe_with_a_synthetic_model_matches_the_original_code(synthetic_niqe_model):
    # From PIRM2018's computequality.m under Octave 7.3, given the same model.
    assert metrics.niqe(make_test_pattern()) == pytest.approx(30.405058092187, abs=1e-6)
    assert metrics.niqe(blur_image(make_test_pattern())) == pytest.approx(27.179018669671, abs=1e-6)


def test_niqe_of_a_test_pattern_matches_the_original_code_and_basicsr(data):
    assert metrics.niqe(make_test_pattern()) == pytest.approx(OCTAVE["synthetic"]["niqe"], abs=1e-6)
    scores, _ = Scorer(["niqe"], protocol="basicsr", scale=2)(None, blur_image(make_test_pattern()))
    assert scores["niqe"] == pytest.approx(7.809155, abs=1e-3)  # BasicSR works in float32.


def test_psnr_and_rmse_match_octave():
    pair = make_test_pattern(), blur_image(make_test_pattern())
    assert metrics.psnr(*pair) == pytest.approx(28.997882248275, abs=1e-9)
    assert metrics.rmse(*pair) ** 2 == pytest.approx(81.901552849391, abs=1e-9)


@given(st.integers(9, 70), st.integers(9, 70))
def test_ssim_matches_scikit_image_with_the_edge_repeated(height, width):
    pair = make_texture(height, width, 1), make_texture(height, width, 2)
    padded = (np.pad(prepare_luma(image), 5, "edge") for image in pair)
    assert metrics.ssim(*pair) == pytest.approx(structural_similarity(*padded, **WANG), abs=1e-9)


@pytest.mark.parametrize(
    ("scale", "psnr", "ssim"),
    [(2, 29.0153004, 0.63502761), (3, 29.0140211, 0.63455437), (8, 29.0194126, 0.63129677)],
)
def test_the_basicsr_protocol_matches_basicsr(scale, psnr, ssim):
    # From its calculate_psnr and calculate_ssim, with crop_border=scale and test_y_channel=True.
    scorer = Scorer(["psnr", "ssim"], protocol="basicsr", scale=scale)
    scores, _ = scorer(make_test_pattern(), blur_image(make_test_pattern()))
    assert scores == pytest.approx({"psnr": psnr, "ssim": ssim}, abs=1e-6)
    assert f"{scale}-pixel border" in scorer.protocol


@pytest.mark.parametrize(("scale", "border"), [(1, 0), (2, 2), (4, 4)])
@pytest.mark.parametrize("channels", [np.s_[:], 0], ids=["RGB", "gray"])
def test_the_rgb_protocol_matches_scikit_image(scale, border, channels):
    pair = [make_texture(40, 44, seed)[..., channels] for seed in (1, 2)]
    cropped = [np.atleast_3d(x[border : 40 - border, border : 44 - border]) for x in pair]
    protocol = metrics.Protocol("rgb", scale)
    assert metrics.psnr(*pair, protocol) == pytest.approx(peak_signal_noise_ratio(*cropped))
    expected_ssim = structural_similarity(*cropped, channel_axis=2, **WANG)
    assert metrics.ssim(*pair, protocol) == pytest.approx(expected_ssim, abs=1e-9)


def test_the_papers_protocol_keeps_the_text_that_stored_scores_have():
    stored = json.loads((REFERENCE.parent / "scores_v1.json").read_text())["protocol"]
    assert stored == f"x4, {Scorer([], scale=2).protocol}"
    with pytest.raises(EusrError, match="paper, basicsr, rgb"):
        Scorer([], protocol="matlab")


def test_basicsr_has_no_ssim_for_an_image_smaller_than_its_window():
    scores, notes = Scorer(["ssim"], protocol="basicsr")(
        make_texture(18, 40), make_texture(18, 40, 1)
    )
    assert scores == {"ssim": None}
    assert notes == ["too small for SSIM, which needs sides of 19 pixels"]


@pytest.mark.parametrize("scale", [0.25, 0.5, 3, 4])
def test_resizing_matches_pillow_away_from_the_edge(scale):
    image = make_test_pattern()[:64, :80, 0].astype(np.float32)
    size = int(80 * scale), int(64 * scale)
    expected = np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BICUBIC))
    edge = int(2 * max(scale, 1))
    inner = np.s_[edge:-edge, edge:-edge]
    np.testing.assert_allclose(resize(image, scale)[inner], expected[inner], rtol=0, atol=1e-4)


def test_concurrent_metrics_restore_the_blas_thread_count():
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(4) as pool:
        thread_info = threadpool_info()
        list(pool.map(metrics.ssim, [make_test_pattern()] * 12, [make_test_pattern()] * 12))
        assert threadpool_info() == thread_info


def test_downsampling_gives_the_official_div2k_file(data):
    hr = read_rgb(data / "div2k_sample/DIV2K_valid_HR/0803.png")
    assert np.array_equal(
        downsample_bicubic(hr, 4),
        read_pixels(data / "div2k_sample/DIV2K_valid_LR_bicubic/X4/0803x4.png"),
    )


def test_luma_of_black_white_and_red():
    colors = np.array([[0, 0, 0], [255, 255, 255], [255, 0, 0]], np.uint8)
    assert to_luma(colors).tolist() == [16, 235, 81]
    # MATLAB's rgb2ycbcr rounds uint16 input to 16 bits: 257 * (16 + 65.481) = 20940.6 for red.
    assert 257 * to_luma(colors * np.uint16(257)) == pytest.approx([4112, 60395, 20941])


def test_uint16_images_are_scored_at_their_own_precision():
    hr = make_test_pattern() * np.uint16(256)
    sr = hr + np.uint16(50)  # Less than half of an 8-bit step.
    # Luma spans 219 of 255 steps.
    expected = 20 * np.log10(65535 / (50 * 219 / 255))
    assert metrics.psnr(hr, sr, metrics.Protocol("basicsr")) == pytest.approx(expected, abs=1e-6)
    assert metrics.psnr(hr, sr) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("metric", [metrics.psnr, metrics.ssim])
def test_mixed_bit_depths_use_one_intensity_scale(metric):
    hr, sr, protocol = (
        make_test_pattern(),
        blur_image(make_test_pattern()),
        metrics.Protocol("basicsr"),
    )
    assert metric(hr * np.uint16(257), sr, protocol) == pytest.approx(metric(hr, sr, protocol))


@given(
    st.integers(1, 30),
    st.integers(1, 30),
    st.sampled_from([0.125, 0.25, 0.5, 2, 3, 4]),
    st.integers(0, 255),
)
def test_resizing_keeps_a_flat_color(height, width, scale, value):
    result = resize(np.full((height, width, 3), value, np.uint8), scale)
    assert result.shape == (np.ceil(height * scale), np.ceil(width * scale), 3)
    assert (result == value).all()


@given(st.integers(9, 70), st.integers(9, 70))
def test_ssim_is_symmetric_and_one_for_equal_images(height, width):
    a, b = make_texture(height, width, 1), make_texture(height, width, 2)
    assert metrics.ssim(a, a) == pytest.approx(1)
    assert metrics.ssim(a, b) == pytest.approx(metrics.ssim(b, a))


@pytest.mark.parametrize("metric", [metrics.niqe, metrics.ma_features])
def test_small_and_flat_images_are_unscorable(metric, synthetic_niqe_model):
    with pytest.raises(metrics.Unscorable, match="too small"):
        metric(make_texture(90, 300))
    with pytest.raises(metrics.Unscorable, match="too flat"):
        metric(np.full((210, 210), 90, np.uint8))


def test_float_images_are_rejected():
    with pytest.raises(EusrError, match="uint8"):
        metrics.psnr(np.zeros((20, 20, 3)), np.zeros((20, 20, 3)))


@pytest.mark.parametrize(("field", "value"), [("lDau", 1), ("mbest", 19), ("rDau", 10**6)])
def test_forests_of_another_layout_are_rejected(field, value, tmp_path):
    model = loadmat(TOY_FOREST, simplify_cells=True, chars_as_strings=False)["model"]
    keys = ("lDau", "rDau", "mbest", "upper", "avnode", "ndtree", "ntree", "nrnodes", "coef")
    model["rf"] = [{key: forest[key] for key in keys} for forest in model["rf"]]
    savemat("good.mat", {"model": model})
    assert len(MaModel(tmp_path / "good.mat").forests) == 3
    model["rf"][0][field][0, 0] = value
    savemat("bad.mat", {"model": model})
    with pytest.raises(EusrError, match="layout"):
        MaModel(tmp_path / "bad.mat")
