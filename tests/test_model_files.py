"""Model configs, generator files and .keras files."""

import dataclasses
import json
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, get_max_abs_error, make_random_model, make_texture, read_arrays

import eusr_tf
from eusr_tf import EusrError, models
from eusr_tf.config import ModelConfig
from eusr_tf.model_io import keras_model
from eusr_tf.model_io.loading import load_model_file
from eusr_tf.model_io.model_file import ModelFile, blend_models, read_model

# Version 0.7.0 wrote these files, and their outputs and digests in expected.npz.
VERSION_2 = ROOT / "tests/data/generators_v2"
PLUGIN_SOURCE = """
import keras

class Tiny(keras.Model):
    def __init__(self, scale=2, widths=(4,), **kwargs):
        super().__init__(**kwargs)
        self.convs = [keras.layers.Conv2D(width, 3, padding="same") for width in (*widths, 3)]
        self.upsampling = keras.layers.UpSampling2D(scale)

    def call(self, x):
        for conv in self.convs:
            x = conv(x)
        return self.upsampling(x)

def build(scale):
    return keras.Sequential([keras.layers.Conv2D(3, 1), keras.layers.UpSampling2D(scale)])
"""


@pytest.fixture
def plugin(monkeypatch):
    Path("file_nets.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(Path.cwd())
    yield __import__("file_nets")
    del sys.modules["file_nets"]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("rrdb(blocks=6, growth=32)", ModelConfig("rrdb", (4,), 64, 6)),
        ("rrdb( unshuffle=2,scales=2 )", ModelConfig("rrdb(unshuffle=2)", (2,), 64, 23)),
        ('eusr(initializer="he")', ModelConfig("eusr(initializer='he')")),
        ("a.B(z=[1], filters=2)", ModelConfig("a.B(filters=2, z=[1])", (4,))),
    ],
)
def test_model_arguments_are_canonicalized(model, expected):
    config = ModelConfig.from_settings({"model": model})
    assert (config, config.model) == (expected, expected.model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "compact(growth=2)"}, "no argument 'growth'"),
        ({"model": "rrdb(growth=0)"}, "Use 1 to 256"),
        ({"model": "rrdb(unshuffle=True)"}, "unshuffle=True is invalid"),
        ({"model": "eusr(initializer='x')"}, "'paper', 'he'"),
        ({"model": "srvgg(blocks=2.5)"}, "Expected int"),
        ({"model": "srvgg(blocks=2)", "blocks": 3}, "contradicts"),
        ({"model": "a.B(scale=2)"}, "set by `scales`"),
        ({"model": "a.B(x=open('f'))"}, "literal"),
        ({"model": "eusr", "scales": (1,)}, "not supported"),
        ({"model": "srvgg", "scales": (2, 4)}, "one scale"),
    ],
)
def test_invalid_model_settings_are_rejected(settings, message):
    with pytest.raises(EusrError, match=message):
        ModelConfig.from_settings(settings)


def test_every_config_field_is_stored():
    assert ModelConfig().to_header() == dataclasses.asdict(ModelConfig())


@pytest.mark.parametrize("name", ["eusr", "compact", "srresnet", "d_dbpn", "ms_lapsrn"])
def test_version_2_files_keep_their_outputs_and_digests(name):
    expected, model_file = (
        read_arrays(VERSION_2 / "expected.npz"),
        read_model(VERSION_2 / f"{name}.npz"),
    )
    assert model_file.compute_digest() == expected[f"{name}_digest"]
    sr = keras_model.restore_generator(model_file)(expected["lr"])
    assert get_max_abs_error(sr, expected[name]) < 0.01
    keras_file = load_model_file(VERSION_2 / f"{name}.keras", None)
    np.testing.assert_equal(keras_file.weights, model_file.weights)
    assert keras_file.config == dataclasses.replace(
        model_file.config, upscale_blocks=keras_file.config.upscale_blocks
    )


def test_nhwc_onnx_export_of_version_0_7_opens():
    expected = read_arrays(VERSION_2 / "expected.npz")
    upscale = eusr_tf.load(VERSION_2 / "compact.onnx", scale=3, preserve_tone=False)
    sr = upscale(expected["lr"][0].astype(np.uint8))
    assert get_max_abs_error(sr, expected["compact"][0].clip(0, 255)) < 0.51


def test_version_1_opens_and_a_later_version_asks_for_an_upgrade(monkeypatch):
    model_file = read_model(ROOT / "tests/data/run_v1")
    assert dataclasses.astuple(model_file.config) == ("eusr", (4,), 4, 1, 0, 2, False, 1, 0)
    assert eusr_tf.load(ROOT / "tests/data/run_v1")(make_texture(3, 5)).shape == (12, 20, 3)
    with monkeypatch.context() as patch:
        patch.setattr("eusr_tf.model_io.model_file.VERSION", 99)
        model_file.write(Path("m.npz"))
    with pytest.raises(EusrError, match="newer"):
        eusr_tf.load("m.npz")


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda weights: weights.pop("first/bias"), "first/bias is missing"),
        (lambda weights: weights.update({"x2_last/bias": np.zeros(3)}), "x2_last/bias is extra"),
        (lambda weights: weights.update({"first/bias": np.zeros(9)}), "has the shape"),
        (lambda weights: weights["first/bias"].fill(np.nan), "not finite"),
    ],
)
def test_mismatched_weights_are_rejected(modify, message):
    model_file = read_model(ROOT / "tests/data/run_v1")
    modify(model_file.weights)
    model_file.write(Path("m.npz"))
    with pytest.raises(EusrError, match=message):
        eusr_tf.load("m.npz")


class CreatesFileWhenUnpickled:
    def __reduce__(self):
        return Path("ran").touch, ()


def test_loading_runs_no_code():
    np.savez("a.npz", __header__=np.array(CreatesFileWhenUnpickled()))
    Path("b.npz").write_bytes(pickle.dumps(CreatesFileWhenUnpickled()))
    for name in ("a.npz", "b.npz"):
        with pytest.raises(EusrError, match="is not a generator file"):
            eusr_tf.load(name)
    assert not Path("ran").exists()


def write_modified_keras_file(**arguments):
    with zipfile.ZipFile(VERSION_2 / "compact.keras") as source:
        header = json.loads(source.read("config.json"))
        header["config"] |= arguments
        with zipfile.ZipFile("m.keras", "w") as archive:
            archive.writestr("config.json", json.dumps(header))
            archive.writestr("model.weights.h5", source.read("model.weights.h5"))


def test_oversized_config_is_rejected_before_the_network_is_built(monkeypatch):
    monkeypatch.setattr(models, "Compact", None)
    write_modified_keras_file(filters=1024, blocks=40)
    weights = read_model(VERSION_2 / "compact.npz").weights
    ModelFile(ModelConfig("compact", (3,), 1024, 40), weights).write(Path("m.npz"))
    for name in ("m.npz", "m.keras"):
        with pytest.raises(EusrError, match="too few weights"):
            eusr_tf.load(name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"filters": 3}, "does not match compact"),
        ({"scales": [1000]}, "no supported generator"),
        ({"blocks": {"class_name": "Lambda", "config": {}}}, "no supported generator"),
    ],
)
def test_invalid_keras_config_is_rejected(arguments, message):
    write_modified_keras_file(**arguments)
    with pytest.raises(EusrError, match=message):
        eusr_tf.load("m.keras")


def test_keras_file_with_unsorted_scales_keeps_its_branches():
    generator, lr = models.EUSR(2, 1, 0, 0, scales=(4, 2)), make_texture(3, 4)[None]
    generator.save("m.keras")
    assert np.array_equal(models.load_generator("m.keras")(lr, scale=2), generator(lr, scale=2))


def test_generator_file_stores_plugin_arguments(plugin):
    config = ModelConfig("file_nets.Tiny(widths=(5, 6))", (1,))
    generator, lr = keras_model.build_generator(config), make_texture(3, 4)[None] / 1
    weights = keras_model.get_weight_arrays(keras_model.get_named_variables(generator))
    ModelFile(config, weights).write(Path("m.npz"))
    with pytest.raises(EusrError, match="`plugins=file_nets`"):
        models.load_generator("m.npz")
    loaded = models.load_generator("m.npz", ["file_nets"])
    assert [conv.filters for conv in loaded.convs] == [5, 6, 3]
    assert np.array_equal(loaded(lr), generator(lr))
    loaded.save("m.keras")
    assert np.array_equal(models.load_generator("m.keras", ["file_nets"])(lr), generator(lr))


@pytest.mark.parametrize(
    ("name", "arguments", "plugin_name", "message"),
    [
        ("Tiny", {"scale": 3}, "file_nets.Tiny(scale=3)", "`plugins=file_nets`"),
        ("Tiny", {}, "file_nets", "`plugins=file_nets`"),
        ("build", {"scale": 3}, "file_nets.build(scale=3)", "the one call that builds it"),
    ],
)
def test_plugin_keras_file_opens_only_with_its_plugin(
    plugin, name, arguments, plugin_name, message
):
    generator, lr = getattr(plugin, name)(**arguments), make_texture(3, 4)[None] / 1
    expected = generator(lr)
    generator.save("m.keras")
    with pytest.raises(EusrError, match=message):
        eusr_tf.load("m.keras")
    load_model_file("m.keras", None, [plugin_name]).write(Path("m.npz"))
    for path in ("m.keras", "m.npz"):
        assert np.array_equal(models.load_generator(path, [plugin_name])(lr), expected)


def test_blend_ignores_the_initializer_and_rejects_other_differences():
    start, end = make_random_model(model="eusr(initializer='he')"), make_random_model(seed=1)
    expected = 0.75 * start.weights["first/kernel"] + 0.25 * end.weights["first/kernel"]
    np.testing.assert_allclose(blend_models(start, end, 0.25).weights["first/kernel"], expected)
    skip_file = ModelFile(dataclasses.replace(end.config, skip=True), end.weights)
    with pytest.raises(EusrError, match="cannot be blended"):
        blend_models(start, skip_file, 0.5)
