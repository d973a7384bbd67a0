"""What `evaluate` computes. test_evaluate_outputs.py covers the files that it writes."""

import json
import shutil
import sys
import types
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from metric_inputs import REFERENCE
from skimage.metrics import peak_signal_noise_ratio
from support import make_random_model, make_texture, read_pixels, save_image, write_photos

from eusr_tf import EusrError, evaluate, load, metrics
from eusr_tf.evaluation import jobs, methods
from eusr_tf.images.resize import downsample_bicubic
from eusr_tf.metrics.scorer import Scorer

REFERENCE_SETS = json.loads((REFERENCE / "reference.json").read_text())["sets"]
NO_FOREST_METRICS = "rmse,psnr,ssim,niqe"
PLUGIN = """
import numpy as np

def mae(hr, sr, power=1):
    sr[:] = np.maximum(hr, sr) - np.minimum(hr, sr)  # It modifies its input.
    return np.mean(sr.astype(float) ** power)

mae.higher_is_better = False

class Brightness:
    def __init__(self, offset):
        self.offset = offset

    def __call__(self, sr):
        return sr.mean() + self.offset

def undefined(hr, sr):
    return float("nan")

def difference(hr, sr):
    return hr - sr
"""


@pytest.fixture
def plugin(monkeypatch):
    Path("my_metrics.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("my_metrics", None)


def repeat_pixels(lr, scale=4):
    return lr.repeat(scale, 0).repeat(scale, 1)


@pytest.mark.parametrize("name", ["Set5", "Set14", "BSD100"])
def test_sets_match_the_original_code(name, data):
    expected = REFERENCE_SETS[name]
    scores = evaluate(name, model="bicubic", metrics=NO_FOREST_METRICS)
    for metric, key in {"rmse": "rmse", "psnr": "psnr", "ssim": "ssim_same"}.items():
        assert scores["mean"][metric] == pytest.approx(expected["bicubic"][key], abs=1e-9)
    assert scores["mean"]["niqe"] == pytest.approx(expected["bicubic"]["niqe"], abs=1e-6)
    images, per_image = scores["images"].values(), expected["per_image"]
    assert [x["niqe"] for x in images] == pytest.approx(per_image["bicubic_niqe"], abs=1e-6)
    assert [x["rmse"] ** 2 for x in images] == pytest.approx(per_image["bicubic_mse"], abs=1e-9)
    if name == "BSD100":  # The paper's Table 1.
        assert scores["mean"]["rmse"] == pytest.approx(14.5413, abs=0.002)
        assert scores["mean"]["psnr"] == pytest.approx(25.9566, abs=0.001)
        assert scores["mean"]["ssim"] == pytest.approx(0.6693, abs=0.0005)


@pytest.mark.parametrize("name", ["Set5", "Set14", "BSD100"])
def test_hr_images_match_the_original_niqe_and_the_papers_pi(name, data):
    expected = REFERENCE_SETS[name]
    requested = "niqe,pi" if name == "BSD100" else "niqe"
    scores = evaluate(sr=name, metrics=requested)
    values = [image["niqe"] for image in scores["images"].values()]
    assert values == pytest.approx(expected["per_image"]["hr_niqe"], abs=1e-6)
    if name == "BSD100":  # The paper's Table 1, to its last digit.
        assert scores["count"]["pi"] == 100
        assert scores["mean"]["pi"] == pytest.approx(2.2974, abs=5e-5)


@pytest.mark.parametrize(
    ("directory", "expected"),
    [
        ("Set5/SRGAN-VGG54", (9.2132, 29.4103, 0.8338, 4.6509)),
        ("Set5/SRResNet-MSE", (6.8888, 32.0576, 0.8919, 7.1884)),
        ("Set14/SRGAN-VGG54", (14.5572, 26.1138, 0.6957, 3.8742)),
        ("Set14/SRResNet-MSE", (11.1368, 28.5900, 0.7819, 6.0731)),
    ],
)
def test_published_images_match_the_original_code(directory, expected, data):
    sr = data / "published" / directory
    scores = evaluate(sr.parent / "HR", sr=sr, metrics=NO_FOREST_METRICS)
    assert list(scores["mean"].values()) == pytest.approx(expected, abs=1e-4)


def test_hr_is_cropped_to_the_scale_and_other_size_mismatches_are_errors(eusr):
    hr = make_texture(81, 121)
    save_image("hr/a.png", hr)
    save_image("sr/a_x4.png", hr[:80, :120] ^ 1)
    assert evaluate("hr", sr="sr")["mean"]["rmse"] <= 1
    save_image("sr/a_x4.png", hr[:76, :120])
    printed = eusr("evaluate --hr=hr --sr=sr", status=2)
    assert "a_x4.png: it is 120x76, but hr/a.png is 121x81" in printed


def test_files_are_matched_by_name_and_not_by_position():
    sr_names = {"a": "A_srgan", "a_b": "a_b_SRGAN", "a1": "a1x4", "z_HR": "z_out"}
    for hr_name, sr_name in sr_names.items():
        image = make_texture(24, 24, seed=sum(hr_name.encode()))
        save_image(f"hr/{hr_name}.png", image)
        save_image(f"sr/{sr_name}.BMP", image)
    assert evaluate("hr", sr="sr")["mean"]["rmse"] == 0


def test_one_directory_may_contain_hr_lr_and_sr_images():
    hr = make_texture(40, 40)
    save_image("set/a_HR.png", hr)
    save_image("set/a_SRGAN.png", hr)
    save_image("set/a_LR.png", np.zeros_like(downsample_bicubic(hr, 4)))
    assert evaluate("set", sr="set")["mean"]["rmse"] == 0
    assert evaluate("set", model="bicubic")["mean"]["rmse"] > 50  # The black LR file was used.


def test_missing_and_ambiguous_matches_are_listed_together(photos):
    for name in ("0_a", "0_b", "1", "2"):
        save_image(f"sr/{name}.png", make_texture(72, 80))
    with pytest.raises(EusrError, match=r"(?s)0_a.png, 0_b.png.*3.png.*no matching file"):
        evaluate(photos, sr="sr")


def test_missing_scores_are_explained_and_the_others_are_kept(data, eusr, monkeypatch):
    shutil.copytree(data / "assets/niqe", "niqe_only/niqe", copy_function=shutil.copyfile)
    monkeypatch.setenv("EUSR_ASSETS", str(Path("niqe_only").absolute()))
    for name, size, noise in (("small", 40, 3), ("equal", 208, 0), ("typical", 208, 3)):
        save_image(f"hr/{name}.png", make_texture(size, size))
        save_image(f"sr/{name}.png", make_texture(size, size) ^ noise)
    printed = eusr("evaluate --hr=hr --sr=sr --output=s.json")
    scores = json.loads(Path("s.json").read_text(), parse_constant=pytest.fail)
    assert scores["count"] == {"rmse": 3, "psnr": 2, "ssim": 3, "niqe": 2, "ma": 0, "pi": 0}
    assert scores["mean"]["ma"] is scores["mean"]["pi"] is None
    assert "small: too small for NIQE" in printed
    assert "equal: equal to its HR" in printed
    assert "Ma is unavailable" in printed
    assert "sr-metric" in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hr=photos", "either --model"),
        ("--model=bicubic", "--hr is missing"),
        ("--hr=nowhere --model=bicubic", "--hr: nowhere"),
        ("--hr=photos --model=nothing", "--model"),
        ("--sr=photos --metrics=psnr", "needs --hr"),
        ("--hr=photos --sr=photos --denoise=0", "require --model"),
        ("--hr=photos --model=bicubic --denoise=2", "--denoise=2"),
        ("--hr=photos --model=pcl --perception=0.5,0.5", "twice"),
        ("--hr=photos --model=bicubic --metrics=lpips", "--metrics=lpips is unknown"),
        ("--hr=photos --model=bicubic --metrics=absent.f", "absent"),
        ("--hr=photos --model=bicubic --save_dir=photos --overwrite", "--save_dir"),
        ("--hr=photos --model=bicubic --save_dir=-", "Give a directory"),
        ("--hr=photos --model=bicubic --output=photos/0.png", "not a score file"),
        ("--hr=photos --model=bicubic --output=photos", "is a directory"),
        ("--hr=photos --model=bicubic --output=photos/0.png --overwrite", "not a score file"),
        ("--hr=photos --model=bicubic,psnr --output=s.json", "Give a directory"),
        ("--hr=photos --model=bicubic,psnr --output=-", "Give a directory"),
        ("--hr=photos --model=bicubic,nothing --output=scores", "nothing"),
        ("--hr=photos --hr=photos --model=bicubic", "photos is given twice"),
        ("--hr=photos --model=bicubic,psnr --name=a,b,c", "3 names for 2"),
        ("--hr=photos --model=pcl --scale=16", "largest scale of pcl"),
        ("--hr=photos --model=bicubic --protocol=other", "--protocol"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_file_changes(flags, message, photos, eusr):
    def read_files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    contents = read_files()
    assert message in eusr(f"evaluate {flags}", status=2)
    assert read_files() == contents


def test_the_protocol_and_the_scale_reach_the_metrics(photos):
    scores = evaluate(photos, model="bicubic", metrics="psnr, ssim", scale=2, protocol="basicsr")
    hr = make_texture(72, 80)
    sr = load("bicubic", scale=2)(downsample_bicubic(hr, 2))
    assert scores["images"]["0"]["ssim"] == metrics.ssim(hr, sr, metrics.Protocol("basicsr", 2))
    assert "2-pixel border" in scores["protocol"]


def test_denoising_at_scale_1_gives_plain_psnr(eusr):
    for name, hr in {"color": make_texture(31, 33), "gray": make_texture(31, 33)[..., 0]}.items():
        save_image(f"clean/{name}.png", hr)
        save_image(
            f"noisy/{name}.png", hr ^ np.random.default_rng(0).integers(0, 9, hr.shape, "u1")
        )
    command = "evaluate --hr=clean --scale=1 --protocol=rgb --metrics=psnr --output=scores/"
    eusr(command, "--model=bicubic", "--lr=noisy")
    eusr(command, "--sr=noisy")
    expected = {
        path.stem: peak_signal_noise_ratio(read_pixels(path), read_pixels(f"noisy/{path.name}"))
        for path in Path("clean").iterdir()
    }
    for method in ("bicubic", "noisy"):
        images = json.loads(Path(f"scores/{method}_clean.json").read_text())["images"]
        assert {name: images[name]["psnr"] for name in images} == pytest.approx(expected)
    eusr("compare scores --output=report")
    assert Path("report/crops_clean_color.png").exists()


def test_16_bit_files_are_scored_and_saved_at_16_bits(eusr):
    hr = make_texture(40, 40) * np.uint16(257)
    for directory, image in {"hr": hr, "sr": hr + np.uint16(58)}.items():
        Path(directory).mkdir()
        Path(directory, "a.png").write_bytes(imagecodecs.png_encode(image))
    scores = evaluate("hr", sr="sr", metrics="psnr", protocol="rgb")
    assert scores["mean"]["psnr"] == pytest.approx(20 * np.log10(65535 / 58))
    assert "16 bits" in eusr("evaluate --hr=hr --model=bicubic --save_dir=out --output=s.json")
    saved = imagecodecs.png_decode(Path("out/a.png").read_bytes())
    assert saved.dtype == np.uint16
    assert (saved % 257).any()
    eusr("compare s.json --output=report")
    assert list(Path("report").glob("crops_*_a.png"))


def test_plugin_metrics_take_arguments_and_cannot_change_other_scores(photos, plugin, eusr):
    save_image("sr/a.png", np.full((16, 16, 3), 13, np.uint8))
    save_image("hr/a.png", np.full((16, 16, 3), 10, np.uint8))
    specs = "my_metrics.mae(power=2),my_metrics.Brightness(offset=1),my_metrics.undefined,rmse"
    printed = eusr(f"evaluate --hr=hr --sr=sr --protocol=rgb --output=s.json --metrics={specs}")
    scores = json.loads(Path("s.json").read_text())
    assert scores["mean"] == {
        "rmse": 3,
        "my_metrics.mae(power=2)": 9,
        "my_metrics.Brightness(offset=1)": 14,
        "my_metrics.undefined": None,
    }
    assert scores["better"] == {"rmse": "lower", "my_metrics.mae(power=2)": "lower"}
    assert "my_metrics.undefined returned nan" in printed
    (mean,) = evaluate(sr="sr", metrics=[lambda sr: sr.max()])["mean"].values()
    assert mean == 13


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hr": "photos", "metrics": "my_metrics.mae(exponent=2)"}, "exponent"),
        ({"hr": "photos", "metrics": "my_metrics.Brightness"}, "offset"),
        ({"hr": "photos", "metrics": "my_metrics.difference"}, "not one number"),
        ({"hr": "photos", "metrics": [lambda sr: 0, lambda sr: 1]}, "two functions"),
        ({"metrics": "my_metrics.mae"}, "needs `hr`"),
    ],
)
def test_invalid_plugin_metrics_are_rejected(arguments, message, photos, plugin):
    with pytest.raises(EusrError, match=message):
        evaluate(sr=photos, **arguments)


def test_timing_excludes_the_first_call_and_scoring(monkeypatch):
    write_photos(Path("many"), 20, (16, 16))
    clock, calls, active_scorers = [0], [], []
    compute_scores = Scorer.__call__

    def compute_scores_slowly(*arguments):
        active_scorers.append(None)
        clock[0] += 1000
        result = compute_scores(*arguments)
        active_scorers.pop()
        return result

    def upscale_image(lr):
        clock[0] += 2 if calls else 100
        calls.append(len(active_scorers))
        return repeat_pixels(lr)

    monkeypatch.setattr(Scorer, "__call__", compute_scores_slowly)
    monkeypatch.setattr(jobs, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    scores = evaluate("many", model=upscale_image, metrics="psnr")
    assert calls == [0] * 20
    assert scores["seconds_per_image"] == 2
    assert scores["parameters"] is scores["flops_per_lr_pixel"] is None


def test_a_keras_model_is_scored_with_its_own_scale_and_costs(photos):
    import keras

    initializer = keras.initializers.Constant(np.eye(3)[None, None])
    identity = keras.layers.Conv2D(3, 1, kernel_initializer=initializer)
    model = keras.Sequential([keras.Input((None, None, 3)), identity, keras.layers.UpSampling2D(2)])
    scores = evaluate(photos, model=model, metrics="psnr")
    nearest = evaluate(photos, model=lambda lr: repeat_pixels(lr, 2), metrics="psnr", scale=2)
    assert scores["images"] == nearest["images"]
    # Nine weights and three biases. Each weight multiplies and adds once.
    assert (scores["parameters"], scores["flops_per_lr_pixel"]) == (12, 18)


@pytest.mark.parametrize(
    ("flags", "denoise"), [("--model=photo", "auto"), ("--model=photo --denoise=0.5", 0.5)]
)
def test_evaluate_scores_the_image_that_upscale_writes(flags, denoise, eusr):
    save_image("lr/a.png", make_texture(24, 28))
    eusr(f"upscale lr/a.png --output=upscaled.png {flags}")
    eusr(f"evaluate --lr=lr --save_dir=out --output=s.json {flags}")
    assert np.array_equal(read_pixels("out/a.png"), read_pixels("upscaled.png"))
    assert json.loads(Path("s.json").read_text())["recipe"]["denoise"] == denoise


def test_each_model_is_resolved_once_for_all_sets(photos, monkeypatch):
    write_photos(Path("more"), 1, (40, 48))
    make_random_model(skip=True).write(Path("m.npz"))
    resolved, resolve_model = [], methods.resolve_model

    def record_model(model, **options):
        resolved.append(model)
        return resolve_model(model, **options)

    monkeypatch.setattr(methods, "resolve_model", record_model)
    assert len(evaluate([photos, "more"], model=["m.npz", "bicubic"], metrics="psnr")) == 4
    assert resolved == ["m.npz", "bicubic"]
