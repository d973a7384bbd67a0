"""A user's own networks and losses, as docs/extending.md shows them."""

import importlib
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from support import (
    ROOT,
    assert_same_arrays,
    make_texture,
    read_code_blocks,
    read_history,
    read_pixels,
    save_image,
    write_photos,
)

import eusr_tf
from eusr_tf.model_io.keras_model import get_named_variables
from eusr_tf.model_io.model_file import read_model
from eusr_tf.models.eusr import ResidualBlock
from eusr_tf.plugins import check_module

pytest_plugins = ["training_support"]

PAGE = ROOT / "docs/extending.md"


@pytest.fixture(autouse=True)
def example_files(write_module):
    for block in read_code_blocks(PAGE, "python"):
        if name := re.match(r"# (\w+)\.py", block):
            write_module(name[1], block)
    Path("paper.flags").write_text(read_code_blocks(PAGE, "text")[0])


def expand_commands(script):
    """Return the arguments of each `eusr` and `python` command that the shell `script` runs."""
    stubs = [f'{name}() {{ printf "%s\\t" {name} "$@"; echo; }}' for name in ("eusr", "python")]
    output = subprocess.check_output(["sh", "-ec", "\n".join([*stubs, script])], text=True)
    return [line.split("\t")[:-1] for line in output.splitlines()]


def test_the_small_paper_runs_resumes_exactly_and_imports_only_what_is_named(eusr):
    write_photos(Path("photos"))
    for index in range(3):
        save_image(f"test_photos/{index}.png", make_texture(49, 48, 10 + index))
    save_image("photo.jpg", make_texture(12, 16))
    commands = expand_commands("".join(read_code_blocks(PAGE, "sh")))
    for program, *arguments in commands:
        if program == "python":
            runpy.run_path(arguments[0], run_name="__main__")
        elif arguments[0] != "train":
            eusr(*arguments)
        elif "--phase=gan" in arguments:
            gan_command = [*arguments, "--decay_steps=0,4", "--checkpoint_every=2"]
            eusr(*gan_command, "--steps=4")
        else:
            eusr(*arguments, "--steps=150", "--ema_decay=0.9")
    scores = {path.stem: json.loads(path.read_text()) for path in Path("scores").iterdir()}
    table = Path("report/table.md").read_text()
    for name, depth in (("depth1", 1), ("depth4", 4)):
        assert scores[name]["mean"]["psnr"] > scores["bicubic"]["mean"]["psnr"] + 1
        assert re.search(rf"{name} .*{scores[name]['mean']['psnr']:.4f}", table)
        model_file = read_model(f"runs/{name}", plugins=["my_nets"])
        assert len(model_file.weights) == 2 * (depth + 1)
    assert read_pixels("photo_x2.jpg").shape == (24, 32, 3)
    assert read_history("runs/gan", "weighted/my_nets.fft_loss")[0][1] > 0

    for steps in (2, 4):  # The discriminator has dropout.
        eusr(*gan_command, "--run_dir=stopped", f"--steps={steps}")
    assert_same_arrays("stopped/checkpoint.npz", "runs/gan/checkpoint.npz")

    del sys.modules["my_nets"]
    for command in ("upscale photo.jpg --model=runs/gan", "train --init_from=runs/gan"):
        assert "--plugin=my_nets" in eusr(command, "--plugin=my_data", status=2)
    assert "my_nets" not in sys.modules


def test_init_from_takes_a_keras_file_of_a_plugin_at_another_scale(photos, eusr):
    check_module("my_nets.Tiny", "model")
    network = importlib.import_module("my_nets").Tiny(scale=2, depth=1, width=5)
    network(np.zeros((1, 4, 4, 3), np.float32))
    network.save("mine.keras")
    command = "train --data=photos --init_from=mine.keras --scales=3 --patch_size=8 --steps=1"
    assert "--plugin=my_nets" in eusr(command, status=2)
    command += " --plugin=my_nets.Tiny(scale=2,depth=1,width=5) --run_dir=r"
    assert "Loaded 2 of 4 weights" in eusr(command)
    eusr("train --flagfile=r/config.flags --dry_run")
    start = read_model("r/start.npz", plugins=["my_nets"])
    assert np.array_equal(start.weights["0/kernel"], network.hidden[0].kernel)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model=odd.Missing", "no class or function 'Missing'"),
        ("--model=odd.Fixed", "by 2"),
        ("--model=odd.NoScale", "must be possible to call odd.NoScale(scale=4)"),
        ("--model=odd.Text", "must give a keras.Model"),
        ("--model=my_nets.Tiny --filters=8", "--model='my_nets.Tiny(filters=8)'"),
        ("--losses=my_nets.fft_loss(gain=2)", "call my_nets.fft_loss(hr, sr, gain=2)"),
        ("--optimizer=odd.Adam", "must give a keras.Optimizer"),
    ],
)
def test_an_invalid_plugin_is_rejected(flags, message, photos, write_module, eusr):
    write_module(
        "odd",
        "from my_nets import Tiny\n"
        "Fixed, NoScale, Text = lambda scale: Tiny(2), lambda: Tiny(), lambda scale: 'a'\n"
        "Adam = lambda learning_rate: 3",
    )
    assert message in eusr(f"train --data=photos --patch_size=8 --model=compact {flags}", status=2)


def test_a_model_that_was_compiled_with_our_loss_resumes_from_its_keras_file(photos):
    generator, data = eusr_tf.models.Compact(4, 1), eusr_tf.dataset("photos", 4, 8, 2)
    generator.compile("adam", eusr_tf.losses.content_loss)
    generator.fit(data, steps_per_epoch=2, verbose=0)
    generator.save("m.keras")
    loaded = keras.saving.load_model("m.keras")
    loaded.fit(data, steps_per_epoch=1, verbose=0)
    assert int(loaded.optimizer.iterations) == 3


def test_a_keras_file_of_another_class_is_not_opened():
    model = keras.Sequential([keras.Input((None, None, 3)), keras.layers.UpSampling2D(3)])
    model.save("other.keras")
    with pytest.raises(eusr_tf.EusrError, match="Give the one call that builds it"):
        eusr_tf.load("other.keras")
    lr = make_texture(5, 4)
    assert np.array_equal(eusr_tf.load(model)(lr), lr.repeat(3, 0).repeat(3, 1))


def test_a_layer_that_an_edit_adds_has_the_same_name_in_every_process(monkeypatch):
    def initialize_with_gate(self, *args, initialize=ResidualBlock.__init__):
        initialize(self, *args)
        self.gate = keras.layers.Dense(4, "sigmoid")

    monkeypatch.setattr(ResidualBlock, "__init__", initialize_with_gate)
    monkeypatch.setattr(
        ResidualBlock, "call", lambda self, x: x + self.gate(x) * self.conv2(self.conv1(x))
    )
    first, second = (eusr_tf.models.EUSR(4, 2, 0, 1, (2,)) for _ in range(2))
    assert list(get_named_variables(first)) == list(get_named_variables(second))
    assert "x2_head_block0_dense/kernel" in get_named_variables(first)


def test_a_regularizer_joins_the_loss():
    regularized = keras.layers.Conv2D(
        3, 1, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L2(2)
    )
    generator = keras.Sequential(
        [keras.Input((None, None, 3)), regularized, keras.layers.UpSampling2D()]
    )
    trainer = eusr_tf.Trainer(generator, {"c": (eusr_tf.losses.content_loss, 1)})
    terms = trainer.step(np.zeros((1, 4, 4, 3)), np.ones((1, 8, 8, 3)))
    assert float(terms["loss/generator"]) == pytest.approx(1 + 2 * 9)
