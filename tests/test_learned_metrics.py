"""LPIPS, DISTS and the backbones.

Expected values are from the `lpips` package, the DISTS authors' PyTorch code and torchvision.
"""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from metric_inputs import blur_image, make_seeded_weights, make_test_pattern
from safetensors.numpy import save_file

from eusr_tf import EusrError, metrics
from eusr_tf.images.reading import read_rgb
from eusr_tf.metrics import learned, vgg_distances
from eusr_tf.metrics.scorer import Scorer
from eusr_tf.models.backbones import VGG16, ResNet18
from eusr_tf.storage import pretrained

HR, SR = make_test_pattern()[:45, :51], blur_image(make_test_pattern())[:45, :51]


@pytest.fixture(scope="module")
def weights():
    return make_seeded_weights()


@pytest.fixture(scope="module")
def scorer(weights, tmp_path_factory):
    file = tmp_path_factory.mktemp("vgg") / "seeded.safetensors"
    save_file(weights[0], file)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(learned, "load_channel_weights", weights[1].get)
        return Scorer(["dists", "lpips_vgg"], vgg_weights=file)


@pytest.mark.parametrize("tile_values", [2**22, 2**13], ids=["whole", "in tiles"])
def test_seeded_weights_match_the_authors_code(tile_values, scorer, monkeypatch):
    monkeypatch.setattr(vgg_distances, "_TILE_VALUES", tile_values)
    monkeypatch.setattr(vgg_distances, "_SHARED_PIXELS", tile_values // 4)
    expected = {"lpips_vgg": 0.1485803, "dists": 0.0250928}
    assert scorer(HR, SR) == (pytest.approx(expected, abs=1e-5), [])


def test_flat_images_match_the_authors_code_in_float64(scorer):
    scores, _ = scorer(np.full((150, 140, 3), 200, np.uint8), np.full((150, 140), 190, np.uint8))
    assert scores == pytest.approx({"lpips_vgg": 0.0003575, "dists": 0.0080203}, abs=1e-5)


def test_uint16_images_score_as_their_uint8_equivalents(scorer):
    scores, _ = scorer(HR * np.uint16(257), SR)
    assert scores == pytest.approx({"lpips_vgg": 0.1485803, "dists": 0.0250928}, abs=1e-5)


def test_equal_images_score_zero_and_the_tf32_setting_is_restored(scorer):
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    assert scorer(HR, HR)[0] == pytest.approx({"lpips_vgg": 0, "dists": 0}, abs=1e-6)
    assert tf.config.experimental.tensor_float_32_execution_enabled() == was_enabled


def test_small_or_mismatched_images_are_rejected(scorer):
    scores, (note,) = scorer(HR[:15], SR[:15])
    assert scores == {"lpips_vgg": None, "dists": None}
    assert "16 pixels" in note
    with pytest.raises(EusrError, match="Shape mismatch"):
        scorer(HR, SR[1:])


def test_missing_weights_are_an_error_before_tensorflow_loads():
    with pytest.raises(EusrError, match="EUSR_OFFLINE"):
        Scorer(["psnr", "dists"])
    code = "import sys, eusr_tf.metrics.scorer; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_real_weights_give_the_published_values(hub, data):
    def read_images(*names):
        return [read_rgb(data / f"perceptual/{name}.png") for name in names]

    assert metrics.dists(*read_images("r0", "r1")) == pytest.approx(0.3347, abs=1e-4)
    assert metrics.lpips_vgg(*read_images("ex_ref", "ex_p0")) == pytest.approx(0.5686, abs=1e-4)
    assert metrics.lpips_vgg(*read_images("ex_ref", "ex_p1")) == pytest.approx(0.4217, abs=1e-4)


@pytest.mark.parametrize(
    ("network", "expected"),
    [
        (VGG16, {(22, 25, 128): 511.0974, (11, 12, 256): 55.1295, (5, 6, 512): 120.6555}),
        (
            ResNet18,
            {
                (23, 26, 64): 15.6051,
                (12, 13, 64): 20.8612,
                (6, 7, 128): -7.638,
                (3, 4, 256): -0.6453,
            },
        ),
    ],
)
def test_backbones_match_torchvision(network, expected, hub):
    model = network(pretrained.load_backbone_weights(network.__name__.lower()))
    maps = [np.asarray(batch[0]) for batch in model(HR[None].astype(np.float32))]
    # A sum with cosines as its weights changes if any value moves.
    checksums = {map_.shape: map_.ravel() @ np.cos(np.arange(map_.size)) for map_ in maps}
    assert checksums == pytest.approx(expected, abs=5e-3)
    assert model.trainable_weights == []


def test_vgg_is_built_to_its_last_tap_and_passes_gradients_in_bfloat16(weights):
    image, gradients = tf.constant(HR[None, :16, :16], tf.float32), []
    for policy, dtype in ("float32", tf.float32), ("mixed_bfloat16", tf.bfloat16):
        model = VGG16(weights[0], taps=("2_1", "1_1"), dtype=policy)
        with tf.GradientTape() as tape:
            tape.watch(image)
            deep_features, shallow_features = model(image)
        assert (deep_features.shape, shallow_features.shape, deep_features.dtype) == (
            (1, 8, 8, 128),
            (1, 16, 16, 64),
            dtype,
        )
        assert len(model.weights) == 6
        gradients.append(np.ravel(tape.gradient(deep_features, image)))
    assert np.corrcoef(gradients)[0, 1] > 0.95
    with pytest.raises(ValueError, match="5_3"):
        VGG16(weights[0], taps=["5_4"])
