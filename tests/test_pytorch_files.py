"""PyTorch weights: converted to srvgg or rrdb without PyTorch, or else run by spandrel."""

import os
import pickle
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, get_max_abs_error, make_random_model, make_texture, read_arrays

import eusr_tf
from eusr_tf import EusrError, models
from eusr_tf.inference.backends import open_external_backend
from eusr_tf.inference.upscaler import Upscaler
from eusr_tf.model_io.loading import open_model
from eusr_tf.model_io.pytorch_layouts import from_state_dict, to_state_dict
from eusr_tf.model_io.state_dict import read_state_dict

# spandrel's networks with random weights, and their outputs in expected.npz. srvgg_x3 has pickle
# protocol 4, and rrdb_x2 a pixel unshuffle and the file format before PyTorch 1.6.
FIXTURES = ROOT / "tests/data/pytorch"
NAMES = ("srvgg_x3", "rrdb_x4", "rrdb_x2")


@pytest.fixture
def torch():
    pytest.importorskip("spandrel", reason="it needs the torch extra")
    return sys.modules["torch"]


def run_pytorch(torch, model, image):
    with torch.no_grad():
        sr = model(torch.tensor(image / 255).float().permute(2, 0, 1)[None])
    return sr[0].permute(1, 2, 0).clip(0, 1).numpy() * 255


@pytest.mark.parametrize("name", NAMES)
def test_converted_generator_matches_pytorch(name):
    expected, path = read_arrays(FIXTURES / "expected.npz"), FIXTURES / f"{name}.pth"
    sr = models.load_generator(path)(expected["lr"][None])[0]
    assert get_max_abs_error(sr, expected[name]) < 0.01
    upscale = eusr_tf.load(path, scale=int(name[-1]), preserve_tone=False)
    assert get_max_abs_error(upscale(expected["lr"]), expected[name].clip(0, 255)) < 0.52


@pytest.mark.parametrize("name", NAMES)
def test_state_dict_round_trip_keeps_the_weights(name):
    model_file = open_model(FIXTURES / f"{name}.pth")
    converted = from_state_dict(to_state_dict(model_file), name)
    assert converted.compute_digest() == model_file.compute_digest()


def test_unshuffling_rrdb_is_tiled_at_aligned_offsets():
    lr, options = make_texture(41, 53), {"scale": 2, "preserve_tone": False}
    outputs = [eusr_tf.load(FIXTURES / "rrdb_x2.pth", tile=t, **options)(lr) for t in (None, 21)]
    assert get_max_abs_error(*outputs) <= 1


def test_conversion_imports_neither_pytorch_nor_tensorflow():
    weights = read_state_dict(FIXTURES / "srvgg_x3.pth")
    prefixed = {f"module.{name}": w.astype(ml_dtypes.bfloat16) for name, w in weights.items()}
    safetensors.numpy.save_file(prefixed, "NET.SAFETENSORS")
    code = (
        "import sys; from eusr_tf.model_io.loading import open_model;"
        "assert all(open_model(path).config.name == 'srvgg' for path in sys.argv[1:]);"
        "assert not {'torch', 'tensorflow'} & sys.modules.keys()"
    )
    paths = ["NET.SAFETENSORS", FIXTURES / "srvgg_x3.pth"]
    subprocess.run([sys.executable, "-c", code, *paths], check=True)


def test_variant_with_extra_weights_is_left_to_spandrel(eusr):
    weights = read_state_dict(FIXTURES / "rrdb_x4.pth")
    weights["model.1.sub.0.RDB1.conv1x1.weight"] = np.zeros((2, 4, 1, 1), np.float32)
    safetensors.numpy.save_file(weights, "plus.safetensors")
    assert open_model("plus.safetensors") == Path("plus.safetensors")
    assert "RRDBNet" in eusr("train --init_from=plus.safetensors --dry_run", status=2)


def test_init_from_accepts_a_pth_file(eusr):
    settings = eusr("train --dry_run --init_from", FIXTURES / "rrdb_x2.pth")
    assert "rrdb(growth=2, unshuffle=2)" in settings


class CreatesDirectoryWhenUnpickled:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_pickled_code_and_torchscript_are_rejected():
    Path("legacy.pth").write_bytes(pickle.dumps(CreatesDirectoryWhenUnpickled(), protocol=2))
    for name, member in (("zip.pth", "data.pkl"), ("script.pt", "constants.pkl")):
        with zipfile.ZipFile(name, "w") as archive:
            archive.writestr(f"a/{member}", pickle.dumps(CreatesDirectoryWhenUnpickled()))
    for name in ("legacy.pth", "zip.pth", "script.pt"):
        with pytest.raises(EusrError, match=rf"{name} contains code.*(mkdir|TorchScript)"):
            open_model(name)
    assert not Path("ran").exists()


@given(st.sampled_from(NAMES), st.floats(0.01, 0.9999))
def test_truncated_file_is_reported_as_corrupt(name, fraction):
    content = (FIXTURES / f"{name}.pth").read_bytes()
    Path("net.pth").write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(EusrError, match="corrupt"):
        open_model("net.pth")


@pytest.mark.parametrize("is_zip", [True, False])
def test_reader_keeps_dtypes_and_views(torch, is_zip):
    grid = torch.arange(24.0).reshape(4, 6)
    tensors = {
        "view": grid.T[1:, ::2],
        "parameter": torch.nn.Parameter(grid),
        "half": grid.half(),
        "bfloat16": grid.bfloat16(),
        "count": torch.tensor(7),
        "mask": grid > 9,
        "empty": torch.zeros(0, 3),
    }
    checkpoint = {"params": tensors, "shape": grid.shape, "device": grid.device, "tags": {b"a"}}
    torch.save(checkpoint, "net.pth", _use_new_zipfile_serialization=is_zip)
    actual = {name: torch.from_numpy(a) for name, a in read_state_dict(Path("net.pth")).items()}
    torch.testing.assert_close(actual, tensors | {"bfloat16": grid}, rtol=0, atol=0)


@pytest.mark.parametrize(("scale", "unshuffle"), [(1, 1), (2, 1), (8, 1), (1, 4), (2, 2)])
def test_rrdb_matches_spandrel_in_every_key_layout(torch, scale, unshuffle):
    import spandrel

    model_file = make_random_model(model=f"rrdb(unshuffle={unshuffle})", scales=(scale,))
    rng = np.random.default_rng(0)
    for value in model_file.weights.values():
        value[...] = rng.normal(0.01, 1 / np.sqrt(value.size / value.shape[-1] + 30), value.shape)
    real_esrgan = to_state_dict(model_file)
    bsrgan = {
        re.sub(r"body\.(\d+)\.rdb", r"RRDB_trunk.\1.RDB", name)
        .replace("conv_body", "trunk_conv")
        .replace("conv_up", "upconv")
        .replace("conv_hr", "HRconv"): value
        for name, value in real_esrgan.items()
    }
    safetensors.numpy.save_file(bsrgan, "bsrgan.safetensors")
    model, lr = spandrel.ModelLoader().load_from_file("bsrgan.safetensors"), make_texture(9, 14)
    torch.save(model.model.state_dict(), "esrgan.pth")
    for path in ("bsrgan.safetensors", "esrgan.pth"):
        np.testing.assert_equal(open_model(path).weights, model_file.weights)
    sr = models.load_generator("esrgan.pth")(lr[None])[0].numpy().clip(0, 255)
    assert sr.std() > 3
    assert get_max_abs_error(sr, run_pytorch(torch, model, lr)) < 0.01


def test_other_architectures_run_through_spandrel(torch):
    from spandrel.architectures.ESRGAN import ESRGAN

    torch.manual_seed(0)
    model, lr = ESRGAN(num_filters=4, num_blocks=1, scale=2, plus=True), make_texture(21, 34)
    torch.save({"params_ema": model.state_dict()}, "plus.pth", pickle_protocol=4)
    upscale = eusr_tf.load("plus.pth", scale=2, preserve_tone=False)
    assert get_max_abs_error(upscale(lr), run_pytorch(torch, model, lr)) <= 1


def test_spandrel_backend_counts_parameters_and_flops(torch):
    backend, expected = (
        open_external_backend(FIXTURES / "srvgg_x3.pth"),
        read_arrays(FIXTURES / "expected.npz"),
    )
    sr = Upscaler(backend, 3, tile=8)(expected["lr"])
    assert get_max_abs_error(sr, expected["srvgg_x3"].clip(0, 255)) <= 1
    kernel_size = 9 * (3 * 4 + 2 * 4 * 4 + 4 * 27)
    assert (backend.parameters, backend.flops) == (kernel_size + 39 + 12, 2 * kernel_size)


def test_unknown_and_grayscale_networks_are_rejected(torch):
    from spandrel.architectures.Compact import Compact

    torch.save(torch.nn.Conv2d(3, 3, 3).state_dict(), "unknown.pth")
    torch.save(Compact(num_in_ch=1, num_out_ch=1, num_conv=1).state_dict(), "gray.pth")
    for name, message in (("unknown.pth", "unknown architecture"), ("gray.pth", "1 channels")):
        with pytest.raises(EusrError, match=message):
            eusr_tf.load(name)
