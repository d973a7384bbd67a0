"""Recipes beyond the paper: specs, averaging, clipping, accumulation and transfer across scales."""

import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from support import BATCH, assert_same_arrays, make_random_model, read_arrays, read_history
from training_support import GAN

from eusr_tf import TrainConfig
from eusr_tf.cli.parsing import parse
from eusr_tf.cli.train import Options
from eusr_tf.model_io.model_file import read_model
from eusr_tf.train_specs import LOSSES, format_weighted, parse_weighted
from eusr_tf.training.builder import build_trainer
from eusr_tf.training.step_runner import StepRunner

pytest_plugins = ["training_support"]

COMPACT = {"model": "compact", "filters": 4, "blocks": 1, "scales": 2, "fast_path": False}
PLUGINS = """
import keras, numpy as np, tensorflow as tf

def Net(scale, width=2):
    layers = keras.layers
    convs = [layers.Conv2D(width, 3, padding="same"), layers.Conv2D(3 * scale**2, 1)]
    return keras.Sequential([*convs, layers.Lambda(lambda x: tf.nn.depth_to_space(x, scale))])

def power(hr, sr, exponent):
    return tf.abs(hr - sr) ** exponent

def degrade(hr, scale, rng, sigma):
    lr = hr[::scale, ::scale]
    return np.clip(lr + rng.normal(0, sigma, lr.shape), 0, 255).astype(np.uint8)
"""


def make_trainer(**settings):
    config = TrainConfig(**COMPACT | settings)
    return build_trainer(config, config.get_model_config())


def run_steps(trainer, batch_size, step_count=1, *, xla=False, accumulation_steps=1):
    """Train on seeded batches of 4 patches, and return the change of the generator's weights."""
    generator, rng = trainer.networks["generator"], np.random.default_rng(0)
    initial = np.concatenate([weight.ravel() for weight in generator.get_weights()])
    batches = (
        [tf.constant(rng.integers(0, 256, (4, size, size, 3), np.uint8)) for size in (6, 12)]
        for _ in range(step_count)
    )
    options = {"xla": xla, "accumulation_steps": accumulation_steps}
    runner = StepRunner(trainer, tf.distribute.get_strategy(), (2,), (batch_size, 6), **options)
    terms = runner(batches, 0, step_count)
    return np.concatenate([weight.ravel() for weight in generator.get_weights()]) - initial, terms


def test_a_run_with_every_option_is_killed_and_resumes_exactly(photos, write_module, eusr):
    write_module("recipe", PLUGINS)
    model = {"model": "recipe.Net(width=3)", "filters": 64, "blocks": 80, "upscale_blocks": 2}
    make_random_model(**model).write(Path("start.npz"))
    command = (
        f"{GAN} --model=recipe.Net --scales=2 --gan_loss=relativistic --run_dir=killed --steps=10 "
        "--discriminator=patch(widths=(4,4)):2,unet(filters=2) --discriminator_learning_rate=1e-4 "
        "--losses=charbonnier(epsilon=1),recipe.power(exponent=2):0.01 --ema_decay=0.8 "
        "--optimizer=keras.optimizers.Nadam(beta_2=0.9) --clip_norm=1 --accumulation_steps=2 "
        "--schedule=cosine --warmup_steps=2 --snapshot_every=5 --damage=recipe.degrade(sigma=3)"
    )
    die_in_second_checkpoint = (
        "import os, numpy; from eusr_tf.cli import main; import sys\n"
        "def savez(file, save=numpy.savez, **arrays):\n"
        '    if \'checkpoint", "version": 3, "step": 8\' in str(arrays[\'__header__\']):\n'
        "        file.write(b'half'), file.flush(), os.kill(os.getpid(), 9)\n"
        "    save(file, **arrays)\n"
        "numpy.savez = savez; main(sys.argv[1:])"
    )
    process = subprocess.run([sys.executable, "-c", die_in_second_checkpoint, *command.split()])
    assert process.returncode == -9
    assert "Resuming after step 4" in eusr("train --flagfile=killed/config.flags")
    eusr(command, "--run_dir=uninterrupted")
    for name in ("checkpoint", "generator", "snapshot_0000005", "snapshot_0000010"):
        assert_same_arrays(f"killed/{name}.npz", f"uninterrupted/{name}.npz")
    assert not list(Path("killed").glob(".eusr*"))
    assert [step for step, _ in read_history("killed", "loss/recipe.power")] == [2, 4, 6, 8, 10]
    assert read_model("killed", plugins=["recipe"]).config.model == "recipe.Net(width=3)"
    rate = read_history("killed", "discriminator_learning_rate")[2][1]
    assert rate == pytest.approx(0.5e-4)  # Step 6 follows half of the cosine.


def test_the_saved_generator_is_the_moving_average(photos, eusr):
    command = f"train --data=photos --model=compact(filters=4,blocks=1) {BATCH} --snapshot_every=1"
    command += " --scales=1 --damage=wide --steps=3"
    eusr(f"{command} --run_dir=plain")
    eusr(f"{command} --run_dir=averaged --ema_decay=0.75")
    steps = [read_model(f"plain/snapshot_000000{step}.npz").weights for step in (1, 2, 3)]
    checkpoint = read_arrays("averaged/checkpoint.npz")
    for name, actual in read_model("averaged").weights.items():
        expected = 0.75 * (0.75 * steps[0][name] + 0.25 * steps[1][name]) + 0.25 * steps[2][name]
        np.testing.assert_allclose(actual, expected, atol=1e-6)
        assert np.array_equal(checkpoint[f"generator/{name}"], steps[2][name])
    plain, averaged = (read_history(run, "validation/rmse") for run in ("plain", "averaged"))
    assert plain[0] == averaged[0]
    assert plain[-1] != averaged[-1]


def test_accumulation_equals_a_larger_batch_and_clipping_bounds_the_update():
    settings = {"optimizer": "keras.optimizers.SGD", "learning_rate": 0.1}
    expected, terms = run_steps(make_trainer(**settings), 4)
    norm = terms["gradient_norm/generator"][0]
    assert np.linalg.norm(expected) == pytest.approx(0.1 * norm, rel=1e-3)
    clipped = make_trainer(**settings, clip_norm=norm / 3)
    actual, accumulated_terms = run_steps(clipped, 1, accumulation_steps=4)
    assert np.linalg.norm(actual - expected / 3) < 1e-3 * np.linalg.norm(actual)
    for name in ("loss/c", "gradient_norm/generator"):
        assert accumulated_terms[name] == pytest.approx(terms[name], rel=1e-4)


def test_soap_refreshes_its_bases_outside_xla(monkeypatch):
    contexts, eigh = [], tf.linalg.eigh

    def record_context(matrix):
        contexts.append(tf.__internal__.get_enclosing_xla_context())
        return eigh(matrix)

    settings = {"optimizer": "soap", "learning_rate": 1e-3}
    expected, _ = run_steps(make_trainer(**settings), 4, 21)
    monkeypatch.setattr(tf.linalg, "eigh", record_context)
    actual, _ = run_steps(make_trainer(**settings), 4, 21, xla=True)
    assert set(contexts) == {None}
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)


def test_init_from_loads_the_shared_weights_across_scales(photos, start_model, eusr):
    command = f"train --data=photos --init_from=start.npz --scales=2 --run_dir=r {BATCH} --steps=1"
    fresh_names = eusr(command).partition("start fresh: ")[2].splitlines()[0]
    source, start = read_model("start.npz").weights, read_model("r/start.npz").weights
    assert set(fresh_names.rstrip(".").split(", ")) == start.keys() - source.keys() != set()
    shared_names = [name for name in source if not name.startswith("x4_")]
    assert all(np.array_equal(start[name], source[name]) for name in shared_names)
    eusr(f"{command} --dry_run")  # It is recognized as the same start.


def test_built_in_arguments_reach_the_networks_from_a_flagfile(vgg_file):
    Path("my.flags").write_text(
        "--discriminator=patch(widths=(64,64,128,128,256)):2,features(width=128)\n"
        "--optimizer=adamw(weight_decay=0.2)\n--phase=gan\n--backbone=vgg16\n--patch_size=6\n"
    )
    arguments = ["--flagfile=my.flags", "--model=compact(blocks=1)", f"--vgg_weights={vgg_file}"]
    config = parse(Options, [*arguments, "--nofast_path"], takes_paths=False)[0].resolved()
    trainer = build_trainer(config, config.get_model_config())
    ensemble = trainer.networks["discriminator"]
    assert (ensemble.members[0].widths, ensemble.members[1].width) == ((64, 64, 128, 128, 256), 128)
    assert ensemble.fractions == pytest.approx([2 / 3, 1 / 3])
    assert trainer.optimizers["discriminator"].weight_decay == 0.2


@pytest.mark.parametrize("preset", ["esrgan", "real_esrgan"])
def test_the_esrgan_presets_take_a_step(preset, vgg_file):
    arguments = [f"--preset={preset}", "--model=rrdb(filters=4,blocks=1,growth=2)", "--nofast_path"]
    arguments += ["--patch_size=4", f"--vgg_weights={vgg_file}"]
    config, _ = parse(Options, arguments, takes_paths=False)
    trainer = build_trainer(config, config.get_model_config())
    hr = keras.random.uniform((2, 16, 16, 3), 0, 255, seed=0)
    terms, gradients = trainer.compute_gradients(hr[:, ::4, ::4], hr)
    assert float(terms["loss/perceptual"]) > 0
    assert all(0 < float(tf.linalg.global_norm(values)) < np.inf for values in gradients.values())


@given(st.permutations(["c:2", "dct", "my.loss(b='x:y,z', a=[1]):0.5", "charbonnier(epsilon=1)"]))
def test_every_order_of_terms_has_one_canonical_form(terms):
    canonical = format_weighted(parse_weighted(terms, LOSSES, "losses"), LOSSES)
    assert canonical == ["c:2", "dct", "charbonnier(epsilon=1)", "my.loss(a=[1], b='x:y,z'):0.5"]


def test_arguments_change_the_default_run_directory():
    specs = ("my.Net", "my.Net(depth=2)", "my.Net( depth = 2 )", "my.Net(depth=3)")
    directories = [TrainConfig(model=spec).resolved().run_dir for spec in specs]
    assert directories[0] == Path("runs/my.Net-pretrain")
    assert directories[1] == directories[2] != directories[3]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lr=1e-4", "--learning_rate=1e-4"),
        ("--discriminator=patch(width=3)", "no argument 'width'. It takes widths"),
        ("--discriminator=patch(widths=(0,))", "widths=(0,) is invalid"),
        ("--discriminator=patch(widths=exit())", "cannot parse"),
        ("--losses=perceptual(layers={'9_9':1})", "weights by VGG-16 layer"),
        ("--losses=c,c:2", "'c' is repeated"),
        ("--optimizer=sgd", "'sgd' is unknown"),
        ("--optimizer=keras.optimizers.SGD(use_ema=True)", "set --ema_decay"),
        ("--optimizer=keras.optimizers.Lion --beta2=0.9", "--beta2=0.9 has no effect"),
        ("--gan_loss=hinge", "no effect without --phase=gan"),
        ("--schedule=cosine --milestones=5", "--milestones=5 has no effect"),
        ("--milestones=9,3", "increasing"),
        ("--clip_norm=0", "positive"),
        ("--damage=severe", "severe is unknown"),
        ("--damage=nowhere.degrade", "no module 'nowhere'"),
        ("--init_from=psnr --model=compact", "--model=compact does not fit"),
    ],
)
def test_an_invalid_recipe_is_rejected_by_a_dry_run(flags, message, eusr):
    assert message in eusr(f"train --dry_run {flags}", status=2)
