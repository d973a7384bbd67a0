"""`eusr train`: the paper's two phases, validation, failures and devices."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from support import (
    BATCH,
    TINY,
    assert_same_arrays,
    make_random_model,
    make_texture,
    read_arrays,
    read_history,
    save_image,
    write_photos,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_support import GAN

import eusr_tf
from eusr_tf.data.synthetic import render_synthetic_pairs
from eusr_tf.model_io.model_file import read_model
from eusr_tf.training import builder, checkpoint_manager, loop
from eusr_tf.training.step_runner import StepRunner
from eusr_tf.training.summaries import SummaryLogger
from eusr_tf.training.validation import Validator, is_better

pytest_plugins = ["training_support"]

SMALLEST = f"train {TINY} --head_blocks=0"


def test_the_papers_two_commands(eusr):
    write_photos(Path("photos"), size=(208, 208))
    eusr(
        f"train --phase=pretrain {TINY} --scales=2,4,8 --steps=30 --checkpoint_every=30 "
        "--report_every=15"
    )
    (_, early_loss), (_, late_loss) = read_history("runs/eusr-pretrain", "loss/c")
    assert late_loss < 0.8 * early_loss
    for scale in (2, 4, 8):
        assert len(eusr_tf.load("runs/eusr-pretrain", scale=scale)(make_texture(5, 7))) == 5 * scale

    # The data is that of the first run.
    command = f"train --phase=gan --losses=c,d,dct {BATCH} --rmse_cap=9 --best_by=ssim"
    eusr(f"{command} --steps=2")
    run = Path("runs/eusr-gan-c-d-dct")
    assert not [name for name in read_model(run).weights if name.startswith(("x2", "x8"))]
    best_scores = read_model(run / "best.npz").notes["validation"]
    assert best_scores["ssim"] == read_history(run, "validation/ssim")[-1][1]
    terms, roles = ("c", "d", "dct", "adversarial"), ("generator", "discriminator")
    expected = {f"{group}/{name}" for group in ("loss", "weighted") for name in terms}
    expected |= {f"{group}/{role}" for group in ("loss", "gradient_norm") for role in roles}
    expected |= {f"{g}/{n}" for g in ("validation", "validation_bicubic") for n in ("psnr", "ssim")}
    expected |= {"learning_rate", "discriminator/real", "discriminator/generated"}
    last = {name: read_history(run, name)[-1][1] for name in expected}
    assert last["weighted/d"] == pytest.approx(0.1 * last["loss/d"])
    assert last["loss/generator"] == pytest.approx(sum(last[f"weighted/{name}"] for name in terms))
    tags = EventAccumulator(str(run / "tensorboard")).Reload().Tags()["tensors"]
    assert expected | {"settings", "bicubic_output_hr/0"} <= set(tags)

    # Both networks, batch statistics and both optimizers resume.
    eusr(f"{command} --steps=4 --run_dir=uninterrupted")
    shutil.rmtree("runs/eusr-pretrain")
    assert "Resuming after step 2" in eusr(f"{command} --steps=4")
    assert_same_arrays(run / "checkpoint.npz", "uninterrupted/checkpoint.npz")


def test_augmentations_resume_exactly_across_a_decay(photos, start_model, eusr):
    command = (
        f"{GAN} --losses=c,band --optimizer=muon --halve_every=4 "
        "--warmup_steps=2 --decay_steps=6,8 --patch_size=10 "
        "--degrade=0.5 --flat_share=0.2 --min_detail=3 --zoom=2 --blend=0.5 --precision=float16 "
        "--damage=wide --sharpen=0.3 --drawings=3"
    )
    eusr(f"{command} --run_dir=a --steps=8")
    eusr(f"{command} --run_dir=b --steps=4")
    eusr("train --flagfile=b/config.flags --steps=8")
    assert_same_arrays("a/checkpoint.npz", "b/checkpoint.npz")
    rates = dict(read_history("b", "learning_rate"))
    assert rates == pytest.approx({2: 1e-3, 4: 1e-3, 6: 5e-4, 8: 2.5e-4})

    # `blend` changes the generator file, and not the training.
    eusr("train --flagfile=b/config.flags --blend=0.25")
    assert_same_arrays("a/checkpoint.npz", "b/checkpoint.npz")
    initial = read_arrays("start.npz")["first/kernel"]
    change = read_arrays("b/checkpoint.npz")["generator/first/kernel"] - initial
    assert np.abs(change).max() > 1e-4
    for run, fraction in (("a", 0.5), ("b", 0.25)):
        blended = read_model(run).weights["first/kernel"]
        np.testing.assert_allclose(blended - initial, fraction * change, atol=1e-7)
    assert "Pass --init_from" in eusr(f"{SMALLEST} --blend=0.5", status=2)


def test_a_non_finite_term_stops_the_run_and_is_named(photos, eusr, monkeypatch):
    call_count = tf.Variable(0.0)
    losses = {"c": eusr_tf.losses.content_loss, "d": lambda *_: 1 / (5 - call_count.assign_add(1))}
    monkeypatch.setattr(builder, "_build_loss", lambda spec, *_: losses[spec.name])
    printed = eusr(f"{SMALLEST} --losses=c,d --run_dir=r --steps=9", status=2)
    assert "At step 5, loss/d stopped being finite" in printed
    assert "checkpoint, of step 4, is in r" in printed
    assert read_model("r").notes["step"] == 4


def test_a_divergence_is_reported_and_the_last_good_checkpoint_survives(photos, eusr, monkeypatch):
    run_steps = StepRunner.__call__

    def diverge_at_step_6(self, batches, start, stop):
        if start < 6 <= stop:
            shutil.copy("r/checkpoint.npz", "step_4.npz")
            self.trainer.networks["generator"].lasts[0].bias.assign([900, 900, 900])
        return run_steps(self, batches, start, stop)

    command = f"{SMALLEST} --skip --learning_rate=1e-5"
    with monkeypatch.context() as patch:
        patch.setattr(StepRunner, "__call__", diverge_at_step_6)
        printed = eusr(f"{command} --run_dir=r --steps=12", status=2)
    assert "diverged: at step 8" in printed
    assert "checkpoint, of step 4, is in r/last_good" in printed.splitlines()[-1]
    assert_same_arrays("r/last_good/checkpoint.npz", "step_4.npz")
    assert "Resuming after step 4" in eusr(f"{command} --branch_from=r/last_good --steps=5")


@pytest.mark.parametrize(("min_rmse", "expected"), [(2, 7), (12, 24), (40, 65)])
def test_the_divergence_threshold_is_the_documented_one(min_rmse, expected):
    assert checkpoint_manager.DivergenceState(min_rmse).max_rmse == expected


def test_a_failed_save_or_report_does_not_end_training(photos, eusr, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    def fail_at_step_4(path, trainer, header, save=checkpoint_manager.save_checkpoint):
        if header["step"] == 4:
            raise eusr_tf.EusrError("Cannot write it.")
        save(path, trainer, header)

    monkeypatch.setattr(SummaryLogger, "_append_history", raise_disk_full)
    monkeypatch.setattr(checkpoint_manager, "save_checkpoint", fail_at_step_4)
    printed = eusr(f"{SMALLEST} --run_dir=r --steps=6")
    assert printed.count("No space left") == printed.count("Step 4 was not saved") == 1
    assert read_model("r").notes["step"] == 6


def test_hr_lr_and_validation_data_name_their_directories(eusr):
    for index in range(3):
        save_image(f"large/{index}.png", make_texture(48, 48, index))
        save_image(f"small/{index}.png", make_texture(12, 12, index))
    write_photos(Path("held_out"), count=2)
    command = f"{SMALLEST} --data= --hr=large --lr=small --validation_data=held_out --steps=1"
    assert "on 3 images, and validating on 2" in eusr(command)
    assert f"--lr={Path('small').resolve()}" in eusr("train --phase=gan --dry_run")


def test_16_bit_images_are_validated_at_their_own_precision(eusr):
    for index in range(3):  # Rounded to 8 bits, these images would all be one flat gray.
        pixels = 100 * 257 + make_texture(40, 40, index)[..., 0].astype(np.uint16) // 3
        save_image(f"photos/{index}.png", pixels)
    make_random_model(gain=0, skip=True, head_blocks=0).write(Path("bicubic.npz"))
    eusr(f"{SMALLEST} --init_from=bicubic.npz --learning_rate=1e-7 --steps=1 --run_dir=r")
    bicubic_rmse = read_history("r", "validation_bicubic/rmse")[-1][1]
    assert 0 < bicubic_rmse < 0.1
    assert read_history("r", "validation/rmse")[-1][1] == pytest.approx(bicubic_rmse, rel=0.2)


def test_is_better_uses_the_first_metric_that_both_have():
    best = {"niqe": 5, "psnr": 30}
    assert is_better({"niqe": 9}, None, ("pi", "niqe"))
    assert is_better({"pi": 9, "niqe": 4}, best, ("pi", "niqe"))
    assert not is_better({"pi": 4.5, "niqe": 3}, best | {"pi": 4}, ("pi", "niqe"))
    assert is_better({"psnr": 31}, best, ("psnr",))
    assert not is_better({"psnr": 31}, None, ())


def test_a_better_score_above_rmse_cap_is_not_the_best(photos, start_model, eusr, monkeypatch):
    scores = {0: (10, 0.5), 1: (11.5, 0.9), 2: (10.5, 0.6), 3: (11.5, 0.9), 4: (10, 0.55)}

    def get_scripted_scores(self, model_file):
        rmse, ssim = scores[model_file.notes.get("step", 0)]
        return {"rmse": rmse, "ssim": ssim}, []

    monkeypatch.setattr(Validator, "__call__", get_scripted_scores)
    command = f"{GAN} --losses=c --best_by=ssim --checkpoint_every=1 --run_dir=r"
    assert "There is no best.npz" in eusr(f"{command} --steps=1")
    eusr(f"{command} --steps=4")
    assert read_model("r/best.npz").notes["step"] == 2


@pytest.mark.parametrize(
    "error",
    [
        tf.errors.ResourceExhaustedError(None, None, "OOM"),
        tf.errors.NotFoundError(None, None, "No algorithm worked!"),
        tf.errors.InternalError(None, None, "Dst tensor is not initialized."),
    ],
)
def test_a_full_gpu_gets_a_hint_with_training_flags(error, photos, eusr, monkeypatch):
    def raise_error(*_):
        raise error

    monkeypatch.setattr("eusr_tf.startup.has_gpu", lambda: True)
    monkeypatch.setattr(loop, "build_trainer", raise_error)
    assert "Lower --batch_size and raise --accumulation_steps" in eusr(SMALLEST, status=2)
    assert not Path("runs").exists()


def test_the_step_agrees_under_xla_in_bfloat16_and_eagerly(photos, start_model, eusr, monkeypatch):
    def train_two_steps(run, *flags):
        command = f"{GAN} --discriminator=paper(widths=(4,8)) --learning_rate=1e-4 --steps=2"
        eusr(command, f"--run_dir={run}", *flags)
        names = ("c", "d", "dct", "adversarial", "discriminator")
        return [read_history(run, f"loss/{name}")[-1][1] for name in names]

    expected = train_two_steps("graph")
    assert train_two_steps("half", "--precision=bfloat16") == pytest.approx(expected, rel=0.05)
    tf.config.run_functions_eagerly(True)
    try:
        assert train_two_steps("eager") == pytest.approx(expected, rel=1e-3)
    finally:
        tf.config.run_functions_eagerly(False)
    monkeypatch.setattr(loop, "uses_xla", lambda: True)  # As on a GPU.
    assert train_two_steps("xla", "--fast_path=false") == pytest.approx(expected, rel=1e-3)
    initial, graph, xla = (read_model(name).weights for name in ("start.npz", "graph", "xla"))
    for name, value in graph.items():
        assert np.linalg.norm(xla[name] - value) < 0.01 * np.linalg.norm(value - initial[name])


def test_a_gpus_step_is_compiled_once(vgg_file, photos, start_model, monkeypatch):
    """XLA compiles again whenever a value that it treats as a constant changes."""
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=programs --xla_dump_hlo_module_re=step")
    script = (
        "from eusr_tf.training import loop; loop.uses_xla = lambda: True; import eusr_tf.__main__"
    )
    command = (
        f"{GAN} --losses=c,d,dct,band,features --discriminator=patch,features --backbone=vgg16 "
        "--ema_decay=0.9 --clip_norm=1 --milestones=1 --fast_path=false --steps=3 --run_dir=r"
    )
    arguments = [*command.split(), f"--vgg_weights={vgg_file}"]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    assert len(list(Path("programs").glob("*.before_optimizations.txt"))) == 1


def test_a_short_training_beats_bicubic_on_held_out_images(eusr):
    for index, pair in enumerate(render_synthetic_pairs(5, (2,), 0)):
        save_image(f"synthetic/{index}.png", pair.hr)
    eusr(
        "train --data=synthetic --model=compact --scales=2 --filters=16 --blocks=1 --run_dir=r "
        "--optimizer=soap --learning_rate=3e-3 --batch_size=8 --patch_size=12 "
        "--steps=600 --decay_steps=300,600 --beta2=0.99"
    )
    bicubic_psnr = read_history("r", "validation_bicubic/psnr")[0][1]
    assert read_history("r", "validation/psnr")[-1][1] > bicubic_psnr + 1


def test_the_feature_loss_and_discriminator_resume_exactly(vgg_file, photos, start_model, eusr):
    command = f"{GAN} --losses=c,features --discriminator=patch:2,features --backbone=vgg16"
    for run, steps in (("a", 4), ("b", 2), ("b", 4)):
        eusr(f"{command} --run_dir={run} --steps={steps}", f"--vgg_weights={vgg_file}")
    assert_same_arrays("a/checkpoint.npz", "b/checkpoint.npz")
    assert read_history("a", "loss/features")[-1][1] > 0


def test_the_feature_loss_uses_resnet18_by_default(hub):
    config = eusr_tf.TrainConfig(losses="features", model="compact", filters=4, fast_path=False)
    loss = builder.build_trainer(config, config.get_model_config()).losses["features"]
    first, second = (tf.constant(make_texture(32, 32, seed)[None], tf.float32) for seed in (0, 1))
    assert float(loss(first, first)) == 0
    assert 0.05 < float(loss(first, second)) < 2  # The maps are nonnegative, with an RMS of 1.


def test_fine_tuning_takes_every_photo_and_any_number_of_steps(vgg_file, eusr):
    write_photos(Path("mine"), count=3, size=(136, 136))
    command = "train --preset=photo_finetune --data=mine --batch_size=1 --patch_size=8"
    printed = eusr(f"{command} --steps=1", f"--vgg_weights={vgg_file}")
    assert "on 3 images" in printed
    assert "validation sees training images" in printed
    eusr(f"{command} --steps=1e6 --dry_run")
