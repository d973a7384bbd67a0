"""Third-party ncnn and ONNX models. The small ones are written here, and checked against NumPy."""

import hashlib
import http.server
import os
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import uniform_filter1d
from scipy.signal import correlate
from support import ROOT, get_max_abs_error, make_texture

from eusr_tf import EusrError
from eusr_tf.inference import backends
from eusr_tf.inference.backends import ncnn_backend, onnx_backend
from eusr_tf.inference.backends.base import Backend
from eusr_tf.inference.model_spec import resolve_model
from eusr_tf.inference.upscaler import Upscaler
from eusr_tf.model_io.external_files import list_model_files

KERNEL = np.random.default_rng(0).uniform(0, 2 / 27, (27, 3, 3, 3)).astype(np.float32)


def compute_expected(lr):
    """A convolution with KERNEL, and a x3 pixel shuffle in PyTorch's order."""
    padded = np.pad(lr.transpose(2, 0, 1).astype(float), [(0, 0), (1, 1), (1, 1)])
    planes = np.array([correlate(padded, kernel, "valid", "direct")[0] for kernel in KERNEL])
    height, width, _ = lr.shape
    return planes.reshape(3, 3, 3, height, width).transpose(3, 1, 4, 2, 0).reshape(-1, 3 * width, 3)


def write_ncnn(name="net", strided=False):
    """With `strided`, the image is first halved and doubled again, as in a U-Net."""
    resampling = ["Pooling down 1 1 in0 a 0=1 1=2 2=2", "Interp up 1 1 a b 0=1 1=2.0 2=2.0"]
    layers = [
        "Input start 0 1 in0",
        *(resampling if strided else []),
        f"Convolution conv 1 1 {'b' if strided else 'in0'} c 0=27 1=3 4=1 6={KERNEL.size}",
        "PixelShuffle shuffle 1 1 c out0 0=3",
    ]
    Path(f"{name}.bin").write_bytes(bytes(4) + KERNEL.tobytes())  # Zero tags float32.
    Path(f"{name}.param").write_text(
        "\n".join(["7767517", f"{len(layers)} {len(layers)}", *layers])
    )
    return Path(f"{name}.param")


def write_onnx(strided=False, sizes="1,3,h,w", dtype="float", shuffle="DepthToSpace"):
    first = "s = SpaceToDepth <blocksize=2> (x)  b = DepthToSpace <blocksize=2> (s)"
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 15]>
        net ({dtype}[{sizes}] x) => ({dtype}[1,3,H,W] y) {{
            {first if strided else "b = Identity (x)"}
            c = Conv <pads=[1,1,1,1]> (b, kernel)
            y = {shuffle} <blocksize=3, mode="CRD"> (c)
        }}""")
    kernel = KERNEL.astype(np.float16 if dtype == "float16" else np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(kernel, "kernel"))
    onnx.save(model, "net.onnx")
    return Path("net.onnx")


def get_error_message(path):
    with pytest.raises(EusrError) as caught:
        backends.open_external_backend(path)
    assert Path(path).stem in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("write", [write_ncnn, write_onnx, lambda: write_onnx(dtype="float16")])
def test_output_matches_numpy_at_any_size_and_in_threads(write):
    network = backends.open_external_backend(write())
    assert network.scale == 3
    images = [
        make_texture(*size).astype(np.float32) for size in [(1, 1), (2, 9), (23, 17), (8, 40)] * 3
    ]
    with ThreadPoolExecutor(4) as pool:
        for image, result in zip(images, pool.map(network, images), strict=True):
            assert get_max_abs_error(result, compute_expected(image)) < 0.5


@pytest.mark.parametrize("write", [write_ncnn, write_onnx])
def test_strided_network_accepts_odd_sizes_and_tiles(write):
    network, image = backends.open_external_backend(write(strided=True)), make_texture(45, 61)
    assert network.size_multiple == 2
    untiled = Upscaler(network, 3)(image)
    assert untiled.shape == (135, 183, 3)
    assert get_max_abs_error(Upscaler(network, 3, tile=15)(image), untiled) <= 1


def test_ncnn_files_may_have_any_suffix_case_bom_and_crlf():
    text = write_ncnn().read_text()
    Path("modèle.v2.PARAM").write_text(text + "\n\n", encoding="utf-8-sig", newline="\r\n")
    Path("net.bin").rename("modèle.v2.Bin")
    assert backends.open_external_backend("modèle.v2.PARAM").scale == 3
    assert list_model_files("modèle.v2.Bin") == (
        Path("modèle.v2.PARAM"),
        Path("modèle.v2.Bin"),
    )
    assert "Put net.bin beside it" in get_error_message("net.param")
    assert "no file" in get_error_message("absent.param")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("net.bin", lambda content: content[:-4], "truncated"),
        ("net.bin", lambda content: content + bytes(4), "another model"),
        ("net.bin", lambda content: b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("net.param", lambda content: b"\n<!DOCTYPE html>", "web page"),
        ("net.param", lambda content: content[:60], "truncated"),
        ("net.param", lambda content: b"\xff\xd8", "not an ncnn"),
        ("net.param", lambda content: content.replace(b"PixelSh", b"Sh"), "unknown architecture"),
        ("net.param", lambda content: content.replace(b"4=1", b"4=0"), "integer factor"),
        ("net.onnx", lambda content: content[:-99], "corrupt"),
        ("net.onnx", lambda content: b"", "empty"),
    ],
)
def test_invalid_file_error_names_the_cause(name, change, message):
    write_ncnn(), write_onnx()
    Path(name).write_bytes(change(Path(name).read_bytes()))
    assert message in get_error_message(name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": "1,3,24,32"}, "only 32x24"),
        ({"sizes": "1,1,h,w"}, "3 channels"),
        ({"shuffle": "Novelty"}, "unknown architecture"),
    ],
)
def test_unsupported_onnx_model_is_not_reported_as_corrupt(options, message):
    error_message = get_error_message(write_onnx(**options))
    assert message in error_message
    assert "corrupt" not in error_message


@pytest.mark.parametrize(
    ("module", "extra", "name"),
    [
        ("ncnn", "ncnn", "net.param"),
        ("onnxruntime", "onnx", "net.onnx"),
        ("spandrel", "torch", "a.pth"),
    ],
)
def test_missing_extra_error_has_the_install_command(module, extra, name, monkeypatch):
    write_ncnn(), write_onnx(), Path("a.pth").write_bytes(b"PK")
    monkeypatch.setitem(sys.modules, module, None)
    assert f'pip install ".[{extra}]"' in get_error_message(name)


BACKEND_CLIENT = """
import os, sys
from eusr_tf.inference.backends import open_external_backend

def check_telemetry(event, arguments):
    if event == "import" and arguments[0].startswith("onnxruntime."):
        telemetry_settings.add(os.environ.get("ORT_DISABLE_TELEMETRY"))

telemetry_settings = set()
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
sys.addaudithook(check_telemetry)
for path in sys.argv[1:]:
    open_external_backend(path).overlap
assert "tensorflow" not in sys.modules
assert telemetry_settings == {"1"}
"""


def test_backends_start_without_tensorflow_or_telemetry():
    subprocess.run([sys.executable, "-c", BACKEND_CLIENT, write_ncnn(), write_onnx()], check=True)


@pytest.mark.parametrize("name", ["RealESRGAN_General_x4_v3", "4xSPANkendata"])
def test_tiled_released_model_is_within_1_of_ncnn(name, data):
    import ncnn

    net, image = ncnn.Net(), make_texture(90, 100)
    net.opt.use_fp16_storage = net.opt.use_bf16_storage = False
    net.load_param(str(data / f"peers/{name}.param"))
    net.load_model(str(data / f"peers/{name}.bin"))
    planes = np.ascontiguousarray(image.transpose(2, 0, 1) / 255, np.float32)
    with net.create_extractor() as extractor:
        extractor.input("data", ncnn.Mat(planes))
        expected = np.array(extractor.extract("output")[1]).transpose(1, 2, 0).clip(0, 1) * 255
    network = backends.open_external_backend(data / f"peers/{name}.param")
    assert get_max_abs_error(Upscaler(network, 4, tile=50)(image), expected) <= 1


class Blur(Backend):
    """Averages rows over `distance` each way, and adds `mean_weight` times the image's mean."""

    scale, source, tile_size = 1, "blur", 64

    def __init__(self, distance, mean_weight=0.0):
        self.distance, self.mean_weight, self.pixels = distance, mean_weight, 0

    def run(self, lr):
        self.pixels += lr[..., 0].size
        blurred = uniform_filter1d(lr, 2 * self.distance + 1, axis=1, mode="constant")
        return blurred + self.mean_weight * lr.mean()


@given(st.integers(1, 170))
def test_overlap_covers_an_unknown_receptive_field_at_proportional_cost(distance):
    network = Blur(distance)
    assert distance <= network.overlap <= 1.1 * distance + 2
    assert network.pixels <= 256 * max(48, 5 * distance)


def test_global_attention_gets_a_local_overlap_and_a_warning(caplog):
    assert 10 <= Blur(10, mean_weight=0.1).overlap <= 13
    assert "looks far across the image" in caplog.text


def test_runtimes_use_the_process_core_count(monkeypatch):
    for module in (ncnn_backend, onnx_backend):
        monkeypatch.setattr(module, "CORES", 3)
    assert backends.open_external_backend(write_ncnn())._net.opt.num_threads == 3
    session = backends.open_external_backend(write_onnx())._session
    assert session.get_session_options().intra_op_num_threads == 3


def write_onnx_with_external_data(gain, location="net.onnx.data"):
    model = onnx.load(write_onnx())
    model.graph.initializer[0].raw_data = (KERNEL * np.float32(gain)).tobytes()
    Path(location).unlink(missing_ok=True)
    onnx.save(model, "net.onnx", save_as_external_data=True, location=location)


def test_onnx_external_data_is_part_of_the_digest():
    graphs, digests, lr = set(), set(), make_texture(4, 5).astype(np.float32)
    for gain in (1, 0.5):
        write_onnx_with_external_data(gain)
        model_spec = resolve_model("net.onnx")
        assert get_max_abs_error(model_spec.open(3)(lr), gain * compute_expected(lr)) < 0.01
        graphs.add(Path("net.onnx").read_bytes())
        digests.add(model_spec.digest)
    assert (len(graphs), len(digests)) == (1, 2)
    Path("net.onnx.data").unlink()
    assert "stores its weights in net.onnx.data" in get_error_message("net.onnx")


def test_onnx_external_data_outside_the_directory_is_rejected():
    write_onnx_with_external_data(1, "abcdata")
    Path("net.onnx").write_bytes(Path("net.onnx").read_bytes().replace(b"abcdata", b"../data"))
    assert "outside its directory" in get_error_message("net.onnx")


@pytest.fixture
def hub_url():
    """The URL of a loopback server whose repository me/models has the working directory's files."""
    directory = Path.cwd()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            match = re.fullmatch(r"/me/models/resolve/(?:main|v1)/x3/([\w.]+)", self.path)
            if not match or not (directory / match[1]).is_file():
                return self.send_error(404)
            content = (directory / match[1]).read_bytes()
            self.send_response(200)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


HUB_CLIENT = """
import os, sys
from eusr_tf import EusrError
from eusr_tf.inference.model_spec import resolve_model

for argument in sys.argv[1:]:
    os.environ["EUSR_OFFLINE"], uri = argument.split()
    try:
        model_spec = resolve_model(uri)
        print(model_spec.digest, model_spec.scales)
    except EusrError as error:
        print(error)
"""


def test_hub_models_are_downloaded_with_their_companion_files(hub_url):
    write_ncnn(), write_onnx_with_external_data(1)
    shutil.copy(ROOT / "tests/data/pytorch/srvgg_x3.pth", "net.pth")
    expected_lines = {
        f"{offline} hf://me/models{revision}/x3/{name}": f"{resolve_model(name).digest} (3,)"
        for offline, revision in ((0, ""), (1, ""), (0, "@v1"))
        for name in ("net.param", "net.onnx", "net.pth")
    }
    expected_lines["0 hf://me/models/x3/absent.pth"] = "cannot fetch x3/absent.pth from me/models"
    expected_lines["1 hf://me/models/x3/new.pth"] = "EUSR_OFFLINE is set"
    expected_lines["0 hf://me/models"] = "Write hf://OWNER/REPOSITORY/FILE"
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {"HF_ENDPOINT": hub_url, "HF_HOME": "hub", "no_proxy": "127.0.0.1"}
    command = [sys.executable, "-c", HUB_CLIENT, *expected_lines]
    output = subprocess.check_output(command, env=environment, text=True)
    for line, expected in zip(output.splitlines(), expected_lines.values(), strict=True):
        assert expected in line
