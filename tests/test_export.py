"""Each export is run by its runtime's own API, and compared with Keras."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from support import ROOT, get_max_abs_error, make_random_model, make_texture

import eusr_tf
from eusr_tf.config import GENERATORS
from eusr_tf.export import converters
from eusr_tf.model_io.keras_model import restore_generator

SRVGG_PATH = ROOT / "tests/data/pytorch/srvgg_x3.pth"
PLUGIN_SOURCE = """
import keras, tensorflow as tf

ACTIVATIONS = {"Erfc": "gelu", "BesselI0e": tf.math.bessel_i0e}

def build(scale, activation):
    conv = keras.layers.Conv2D(3, 1, activation=ACTIVATIONS[activation])
    return keras.Sequential([conv, keras.layers.UpSampling2D(scale)])
"""


def run_ncnn(stem, lr):
    import ncnn

    net = ncnn.Net()
    net.opt.use_fp16_storage = net.opt.use_bf16_storage = False
    assert net.load_param(f"{stem}.param") == net.load_model(f"{stem}.bin") == 0
    planes = np.ascontiguousarray(lr[0].transpose(2, 0, 1) / 255, np.float32)
    with net.create_extractor() as extractor:
        extractor.input("data", ncnn.Mat(planes))
        return np.array(extractor.extract("output")[1]).transpose(1, 2, 0)[None].clip(0, 1) * 255


def run_onnx(path, lr):
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (sr,) = session.run(["sr"], {"lr": lr.transpose(0, 3, 1, 2) / 255})
    return sr.transpose(0, 2, 3, 1) * 255


def run_litert(path, lr):
    from ai_edge_litert.interpreter import Interpreter

    (sr,) = Interpreter(path).get_signature_runner()(lr=lr).values()
    return sr


def run_saved_model(path, lr):
    loaded = tf.saved_model.load(path)
    return loaded.serve(lr)


RUNNERS = {"saved_model": run_saved_model, "litert": run_litert, "onnx": run_onnx, "ncnn": run_ncnn}


def check_export(eusr, format_name, sizes, **settings):
    model_file = make_random_model(**settings)
    model_file.write(Path("m.npz"))
    eusr(f"export --model=m.npz --format={format_name} --output={format_name}")
    generator = restore_generator(model_file)
    for size in sizes:
        lr = make_texture(*size)[None].astype(np.float32)
        expected = generator(lr).numpy().clip(0, 255)
        assert get_max_abs_error(RUNNERS[format_name](format_name, lr), expected) < 0.05


# LiteRT is converted from a SavedModel, so it also tests that format for every generator.
@pytest.mark.parametrize("format_name", ["litert", "onnx"])
@pytest.mark.parametrize("name", GENERATORS)
def test_export_runs_at_a_new_size(name, format_name, eusr):
    model = "rrdb(growth=2, unshuffle=2)" if name == "rrdb" else name
    blocks = 3 if name == "d_dbpn" else 1
    check_export(eusr, format_name, [(5, 11)], model=model, blocks=blocks, skip=name == "eusr")


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "compact", "scales": (3,)},
        {"model": "compact", "scales": (1,)},
        {"model": "eusr"},
        {"model": "eusr", "skip": True, "mirror": 3, "pixel_scale": 64.0},
        {"model": "srvgg"},
        {"model": "rrdb(growth=2)"},
    ],
)
def test_ncnn_export_matches_keras_at_any_size(settings, eusr):
    check_export(eusr, "ncnn", [(5, 11), (1, 2)], **settings)


def test_ncnn_export_of_an_unshuffling_rrdb(eusr):
    check_export(eusr, "ncnn", [(8, 12)], model="rrdb(growth=2, unshuffle=2)", scales=(2,))


def test_saved_model_export_runs_and_is_never_replaced(eusr):
    check_export(eusr, "saved_model", [(5, 11)])
    assert "already exists" in eusr("export --output=saved_model --overwrite", status=2)


def test_suffix_selects_the_format_and_exports_open_as_models(eusr):
    lr, options = make_texture(9, 7), {"scale": 3, "preserve_tone": False}
    expected = eusr_tf.load(SRVGG_PATH, **options)(lr)
    for name in ("a.onnx", "a.param", "a.safetensors"):
        eusr(f"export --output={name} --model", SRVGG_PATH)
        assert get_max_abs_error(eusr_tf.load(name, **options)(lr), expected) <= 1
    assert safetensors.numpy.load_file("a.safetensors")["body.6.weight"].shape == (27, 4, 3, 3)


def test_existing_files_are_replaced_only_with_overwrite(eusr):
    Path("a.bin").write_text("mine")
    assert "a.bin already exists" in eusr("export --output=a.param --model", SRVGG_PATH, status=2)
    assert (Path("a.bin").read_text(), Path("a.param").exists()) == ("mine", False)
    for _ in range(2):
        eusr("export --output=a.safetensors --overwrite --model", SRVGG_PATH)
    command = "export --model=a.safetensors --output=a.safetensors --overwrite"
    assert "is an input" in eusr(command, status=2)


@pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX permissions")
def test_export_is_as_private_as_its_source(eusr):
    Path("m.pth").write_bytes(SRVGG_PATH.read_bytes())
    os.chmod("m.pth", 0o600)
    eusr("export --model=m.pth --output=a.param")
    assert {os.stat(name).st_mode & 0o777 for name in ("a.param", "a.bin")} == {0o600}


def test_unconvertible_operation_is_named(eusr):
    Path("export_nets.py").write_text(PLUGIN_SOURCE)
    command = "export --model=m.npz --plugin=export_nets --output=out/a"
    for format_name, name in (("onnx", "Erfc"), ("litert", "BesselI0e")):
        make_random_model(model=f"export_nets.build(activation='{name}')").write(Path("m.npz"))
        assert f"operation {name}" in eusr(command, f"--format={format_name}", status=2)
    assert "--format=ncnn cannot convert" in eusr(command, "--format=ncnn", status=2)
    assert "is for srvgg" in eusr(command, "--format=safetensors", status=2)
    assert not list(Path("out").iterdir())


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (tf.errors.ResourceExhaustedError(None, None, "No space"), "Cannot write out/a: No space"),
        (None, "differs from Keras"),
    ],
)
def test_failed_export_leaves_no_files(error, message, eusr, monkeypatch):
    def write_invalid_model(network, path):
        path.mkdir()
        if error:
            raise error
        return lambda lr: network.serve(lr).numpy() + 0.2

    monkeypatch.setitem(converters.WRITERS, "saved_model", write_invalid_model)
    assert message in eusr("export --output=out/a --model", SRVGG_PATH, status=2)
    assert not list(Path("out").iterdir())


def test_real_esrgan_weights_match_ncnn_and_export_back(data, eusr):
    """The .bin file has each layer's float16 kernel, then its float32 bias and slopes."""
    stem, state_dict = data / "peers/RealESRGAN_General_x4_v3", {}
    with open(f"{stem}.bin", "rb") as file:
        for index, (outputs, inputs) in enumerate([(64, 3), *[(64, 64)] * 32, (48, 64)]):
            dtype = np.float16 if np.fromfile(file, np.uint32, 1) else np.float32
            kernel = np.fromfile(file, dtype, outputs * inputs * 9).reshape(outputs, inputs, 3, 3)
            state_dict[f"body.{2 * index}.weight"] = kernel
            state_dict[f"body.{2 * index}.bias"] = np.fromfile(file, np.float32, outputs)
            if outputs == 64:
                state_dict[f"body.{2 * index + 1}.weight"] = np.fromfile(file, np.float32, 64)
    safetensors.numpy.save_file(state_dict, "general.safetensors")
    lr = make_texture(30, 41)
    expected = run_ncnn(stem, lr[None])[0]
    sr = eusr_tf.load("general.safetensors", preserve_tone=False)(lr)
    assert get_max_abs_error(sr, expected) <= 1
    eusr("export --model=general.safetensors --output=copy.param")
    assert get_max_abs_error(run_ncnn("copy", lr[None])[0], expected) < 0.05
