"""Downloads, from a loopback server."""

import csv
import functools
import hashlib
import io
import re
import threading
from pathlib import Path

import fetch_data
import huggingface_hub
import numpy as np
import pytest
from file_server import serve_files
from metric_inputs import REFERENCE
from PIL import Image
from safetensors.numpy import save, save_file
from support import make_texture, read_pixels, save_image

from eusr_tf import EusrError, evaluate, metrics
from eusr_tf.data import benchmarks, training_images
from eusr_tf.data.loading import load_pairs
from eusr_tf.storage import digests, downloads, pretrained

CONTENT = np.random.default_rng(0).bytes(8192)
DOWNLOAD = "download training_images --output=images"


@pytest.fixture
def server(monkeypatch):
    with serve_files(monkeypatch) as server:
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # The backoff between retries.
        yield server


def compute_blob_id(content):
    return hashlib.sha1(f"blob {len(content)}\0".encode() + content).hexdigest()


def fetch_content(server):
    expected_hash = f"sha256:{hashlib.sha256(CONTENT).hexdigest()}"
    return downloads.fetch_file(Path("a/file"), f"{server.url}/file", expected_hash).read_bytes()


def drop_connection(output, body):
    output.write(body[:3072])


def test_digests_have_the_values_of_sha256sum_and_git():
    Path("abc").write_text("abc")
    assert digests.compute_digest("abc", 16) == "ba7816bf8f01cfea"
    assert digests.compute_file_digest(Path("abc"), 16) == "ba7816bf8f01cfea"
    assert digests.compute_array_digest([np.uint8([98, 99])], "a") == "ba7816bf8f01cfea"
    assert digests.compute_git_blob_id(Path("abc")) == "f2ba8f84ab5c1bce84a7b441cb1959cfc7093b7f"


@pytest.mark.parametrize(
    ("files", "message"), [({"file": b"altered"}, "wrong hash"), ({}, "404 Not Found")]
)
def test_fetch_file_rejects_a_bad_download_and_then_recovers(files, message, server):
    server.files = files
    with pytest.raises(EusrError, match=rf"{message}.*Download http://127\.0\.0\.1"):
        fetch_content(server)
    assert not Path("a/file").exists()
    server.files = {"file": CONTENT}
    assert fetch_content(server) == CONTENT
    assert list(Path("a").iterdir()) == [Path("a/file")]


def test_fetch_file_retries_after_429_and_resumes_after_a_drop_or_a_stall(server, monkeypatch):
    def stall_connection(output, body):
        output.write(body[:1024])
        threading.Event().wait(2)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT", 0.5)
    server.files["file"], server.faults = CONTENT, [429, drop_connection, stall_connection]
    assert fetch_content(server) == CONTENT
    assert list(dict.fromkeys(offset for _, offset in server.requests)) == [0, 3072, 4096]


def test_fetch_file_resumes_in_the_next_call(server):
    server.files["file"], server.faults = CONTENT, [drop_connection, 500]
    with pytest.raises(EusrError, match="500"):
        fetch_content(server)
    assert fetch_content(server) == CONTENT
    assert server.requests[-1] == ("/file", 3072)
    Path("a/file").rename("a/.file.part")  # As if killed just before the final rename.
    assert fetch_content(server) == CONTENT


def test_offline_error_names_the_source_of_a_set(eusr):
    assert "SelfExSR" in eusr("evaluate --hr=Set5 --model=bicubic", status=2)


def test_a_set_and_both_metric_models_are_fetched_on_first_use(data, server, monkeypatch, tmp_path):
    monkeypatch.setenv("EUSR_ASSETS", str(tmp_path / "fresh"))
    for path in (*data.glob("assets/Set5/*/*.png"), data / "assets/niqe/modelparameters.mat"):
        server.files[path.name] = path.read_bytes()
    server.files["model.mat"] = toy_forest = (REFERENCE / "toy_forest.mat").read_bytes()
    with pytest.raises(EusrError, match="wrong hash"):  # No substitute may pass for Ma's forests.
        metrics.ma(make_texture(100, 100))

    source = "model.mat", f"git:{compute_blob_id(toy_forest)}"
    monkeypatch.setitem(pretrained.METRIC_FILES, "ma/model.mat", source)
    scores = evaluate("Set5", model="bicubic")
    first, mean = scores["images"]["img_001_SRF_4_HR"], scores["mean"]
    assert first["ma"] == pytest.approx(2.985665722340345)
    assert first["pi"] == pytest.approx((10 - 2.985665722340345 + 7.496046389412687) / 2)
    assert mean["pi"] == pytest.approx((10 - mean["ma"] + mean["niqe"]) / 2)
    server.files.clear()
    assert evaluate("set5", model="bicubic", metrics=["psnr"])["mean"]["psnr"] == mean["psnr"]


@pytest.mark.parametrize(
    ("name", "image_count"), [("Set5", 5), ("Set14", 14), ("BSD100", 100), ("Urban100", 100)]
)
def test_fetch_benchmark_requests_every_pair(name, image_count, monkeypatch):
    urls = {}
    monkeypatch.setattr(
        downloads, "fetch_file", lambda path, url, *_, **__: urls.update({path: url})
    )
    directory = benchmarks.fetch_benchmark(name)
    assert len(urls) == 2 * image_count
    file_name = f"img_{image_count:03}_SRF_4_LR.png"
    assert urls[directory / "LR" / file_name].endswith(f"/data/{name}/image_SRF_4/{file_name}")


@pytest.fixture
def listed_images(server, monkeypatch):
    """Three served images, whose original names would pair as HR and LR, by output path."""
    rows, originals = ["source,commit,path,blob,width,height,licence"], {}
    for seed, (path, mode) in enumerate(
        {"a.png": "RGBA", "a_lr.png": "L", "b #1.png": "RGB"}.items()
    ):
        image, buffer = Image.fromarray(make_texture(64, 96, seed)).convert(mode), io.BytesIO()
        image.save(buffer, "PNG")
        server.files[f"owner/name/c0ffee/{path}"] = buffer.getvalue()
        blob_id = compute_blob_id(buffer.getvalue())
        rows.append(f"owner/name,c0ffee,{path},{blob_id},48,32,CC0")
        originals[Path(f"images/{blob_id[:12]}.png")] = image
    Path("list.csv").write_text("\n".join(rows))
    monkeypatch.setattr(training_images, "MANIFEST", Path("list.csv"))
    return originals


def test_download_converts_the_images_and_resumes(listed_images, server, eusr):
    path = "owner/name/c0ffee/a.png"
    content, server.files[path] = server.files[path], server.files["owner/name/c0ffee/a_lr.png"]
    assert re.search("lacks 1 image.*wrong hash", eusr(DOWNLOAD, status=2), re.DOTALL)
    server.files[path] = content
    server.requests.clear()
    eusr(DOWNLOAD)
    assert server.requests == [(f"/{path}", 0)]
    assert set(Path("images").iterdir()) == listed_images.keys()
    for output_path, original in listed_images.items():
        expected = original.convert("RGB").resize((48, 32), Image.Resampling.LANCZOS)
        assert np.array_equal(read_pixels(output_path), expected)
    assert len(load_pairs("images", (4,), 8, 0)[0]) == 3


def test_download_rejects_invalid_input_before_any_request(
    listed_images, server, eusr, monkeypatch
):
    assert "--output" in eusr("download training_images", status=2)
    assert "training_images" in eusr("download photos --output=images", status=2)
    monkeypatch.setenv("EUSR_OFFLINE", "1")
    assert "EUSR_OFFLINE" in eusr(DOWNLOAD, status=2)
    monkeypatch.setenv("EUSR_OFFLINE", "0")
    users_file = save_image(min(listed_images), make_texture(8, 8))
    assert str(users_file) in eusr(DOWNLOAD, status=2)
    assert server.requests == []


def test_every_training_image_has_a_pinned_url_and_its_own_name():
    images = training_images.read_manifest()
    assert len({image.file_name for image in images}) == len(images) == 787
    pattern = r"https://raw\.githubusercontent\.com/[^/]+/[^/]+/[0-9a-f]{40}/\S+"
    assert [image for image in images if not re.fullmatch(pattern, image.url)] == []


def test_fetch_data_reproduces_the_test_data(data, server, monkeypatch):
    with fetch_data.MANIFEST.open() as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        server.files["{source}/{commit}/{path}".format(**row)] = (data / row["name"]).read_bytes()
    # Without the two large sets and Ma's forests, which take the same code path.
    monkeypatch.setattr(fetch_data, "BENCHMARKS", ["Set5"])
    monkeypatch.delitem(pretrained.METRIC_FILES, "ma/model.mat")
    assets = [
        *data.glob("assets/Set5/*/*.png"),
        *(data / "assets" / n for n in pretrained.METRIC_FILES),
    ]
    server.files |= {path.name: path.read_bytes() for path in assets}
    fetch_data.main(["copy"])
    expected = {Path(row["name"]) for row in rows} | {path.relative_to(data) for path in assets}
    assert {
        path.relative_to("copy") for path in Path("copy").rglob("*") if path.is_file()
    } == expected


@pytest.fixture
def tiny_backbone(server, monkeypatch, tmp_path):
    """A VGG-16 of six parameters on the loopback server, and an empty hub cache."""
    content = save({"features.0.bias": np.arange(6, dtype="f2"), "head.fc.bias": np.ones(9, "f4")})
    backbone = pretrained.BACKBONES["vgg16"]._replace(
        sha256=hashlib.sha256(content).hexdigest(), parameter_count=6
    )
    monkeypatch.setitem(pretrained.BACKBONES, "vgg16", backbone)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    download = functools.partial(huggingface_hub.hf_hub_download, endpoint=server.url, token=False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    server.files["model.safetensors"] = content


def test_a_backbone_is_announced_fetched_and_then_works_offline(tiny_backbone, monkeypatch):
    warnings = []
    monkeypatch.setattr(pretrained.log, "warning", lambda text, *args: warnings.append(text % args))
    monkeypatch.setenv("EUSR_OFFLINE", "1")
    with pytest.raises(EusrError, match=r"553 MB.*EUSR_OFFLINE.*hf download timm/vgg16"):
        pretrained.load_backbone_weights("vgg16")
    monkeypatch.setenv("EUSR_OFFLINE", "0")
    pretrained.load_backbone_weights("vgg16")
    assert "553 MB" in warnings[0]
    monkeypatch.setenv("EUSR_OFFLINE", "1")
    ((name, array),) = pretrained.load_backbone_weights("vgg16").items()
    assert (name, array.dtype, array.tolist()) == ("features.0.bias", "f4", [0, 1, 2, 3, 4, 5])


@pytest.mark.parametrize(
    ("content", "message"), [(None, "not be downloaded"), (b"?", "hash differs")]
)
def test_a_bad_backbone_download_is_rejected(content, message, tiny_backbone, server):
    server.files["model.safetensors"] = content
    with pytest.raises(EusrError, match=message):
        pretrained.load_backbone_weights("vgg16")


def test_a_users_backbone_file_is_checked(tiny_backbone):
    save_file({"features.0.bias": np.ones(6, "f4")}, "user.safetensors")
    weights = pretrained.load_backbone_weights("vgg16", "user.safetensors")
    assert weights["features.0.bias"].sum() == 6
    Path("vgg.pth").write_bytes(b"PK\3\4")
    for name, file, message in (
        ("resnet18", "user.safetensors", "does not contain torchvision's ResNet-18"),
        ("vgg16", "vgg.pth", "cannot be read as safetensors"),
        ("vgg16", "absent", "no file absent"),
    ):
        with pytest.raises(EusrError, match=message):
            pretrained.load_backbone_weights(name, file)
