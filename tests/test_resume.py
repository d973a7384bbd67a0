"""Run directories: resuming, branching, stored formats, and the files that a run may write."""

import json
import os
import shutil
import signal
import stat
from pathlib import Path

import filelock
import numpy as np
import pytest
from support import (
    ROOT,
    TINY,
    assert_same_arrays,
    get_max_abs_error,
    make_random_model,
    make_texture,
    read_arrays,
    read_history,
    read_pixels,
    save_image,
    write_photos,
)
from training_support import GAN

import eusr_tf
from eusr_tf.cli.parsing import parse
from eusr_tf.cli.train import Options
from eusr_tf.model_io.model_file import read_model
from eusr_tf.training import builder, checkpoints
from eusr_tf.training.run_directory import TrainingRun
from eusr_tf.training.step_runner import StepRunner

pytest_plugins = ["training_support"]

RESUME = "train --flagfile=soap/config.flags --data=photos --steps=6"


def read_header(path):
    return json.loads(str(read_arrays(path)["__header__"]))


def update_header(path, **entries):
    header = json.dumps(read_header(path) | entries)
    np.savez(path, **read_arrays(path) | {"__header__": np.array(header)})


def read_tree(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["gan", "soap", "muon"])
def test_format_2_resumes_to_the_weights_that_its_own_code_reached(name, stored_runs, eusr):
    eusr(f"train --flagfile={name}/config.flags --data=photos --steps=8")
    expected, actual = read_model(f"{name}/expected_step_8.npz").weights, read_model(name).weights
    previous = read_arrays(ROOT / f"tests/data/runs_v2/{name}/checkpoint.npz")
    actual_change, expected_change = (
        np.concatenate([(weights[key] - previous[f"generator/{key}"]).ravel() for key in expected])
        for weights in (actual, expected)
    )
    # They are equal on one processor. Another rounds differently, most of all in float16.
    error = np.linalg.norm(actual_change - expected_change) / np.linalg.norm(expected_change)
    assert error < (0.02 if name == "muon" else 0.002)


def test_format_1_resumes_and_rejects_other_settings(photos, eusr):
    shutil.copytree(ROOT / "tests/data/run_v1", "r")
    command = f"train {TINY} --run_dir=r --steps=6"
    printed = eusr(f"{command} --seed=3 --batch_size=4", status=2)
    assert "--seed: 0 in the run, 3 now" in printed
    assert "--batch_size: 2 in the run, 4 now" in printed
    with filelock.FileLock("r/.lock"):
        assert "Another process" in eusr(command, status=2)
    assert "Resuming after step 4" in eusr(command)
    assert "already at step 6" in eusr(f"{command} --steps=5", status=2)
    Path("r/checkpoint.npz").write_bytes(b"corrupt")
    assert "checkpoint.npz is corrupt" in eusr(command, status=2)
    Path("r/checkpoint.npz").unlink()
    assert "--init_from=r" in eusr(command, status=2)


def test_format_1_keeps_its_optimizer_state_and_branches_past_a_removed_loss(photos, eusr):
    """This run has PReLUs, SOAP, float16 and the luma loss, which were renamed or removed."""
    shutil.copytree(ROOT / "tests/data/run_v1_soap", "old")
    command = "train --flagfile=old/config.flags --data=photos --steps=3"
    assert "--branch_from" in eusr(command, status=2)
    branch = f"{command} --losses=c --branch_from=old --run_dir=new"
    run = TrainingRun(parse(Options, branch.split()[1:], takes_paths=False)[0])
    trainer = builder.build_trainer(run.config, run.model)
    checkpoints.restore_checkpoint(run.source.checkpoint, trainer)
    checkpoints.save_checkpoint(Path("again.npz"), trainer, {})
    stored, restored = read_arrays("old/checkpoint.npz"), read_arrays("again.npz")
    assert len(stored) == len(restored)
    for name in stored.keys() - {"__header__"}:
        renamed = name.replace("slope", "alpha").replace("spread", "covariance")
        assert np.array_equal(restored[renamed].ravel(), stored[name].ravel())
    assert "Resuming after step 2" in eusr(branch)
    output = eusr_tf.load("old", denoise=1, preserve_tone=False)(make_texture(8, 8))
    assert get_max_abs_error(output, read_pixels("old/result.png")) <= 1


def test_a_run_with_max_niqe_is_told_to_branch(stored_runs, eusr):
    settings = read_header("soap/checkpoint.npz")["settings"] | {"max_niqe": "3.7"}
    update_header("soap/checkpoint.npz", settings=settings)
    assert "max_niqe=3.7" in eusr(RESUME, status=2)
    eusr(f"{RESUME} --branch_from=soap --run_dir=branch --dry_run")
    with Path("soap/config.flags").open("a") as file:
        file.write("--max_niqe=3.7\n")
    assert "--branch_from" in eusr(RESUME, status=2)


@pytest.mark.parametrize(
    "flag",
    [
        "--gan_loss=hinge",
        "--discriminator_learning_rate=0.1",
        "--ema_decay=0.9",
        "--clip_norm=1",
        "--accumulation_steps=2",
        "--optimizer=adam(epsilon=0.1)",
        "--discriminator=small_nets.Critic(width=3)",
        "--milestones=3 --halve_every=200000",
        "--schedule=cosine --halve_every=200000",
        "--damage=realistic",
    ],
)
def test_resuming_rejects_a_changed_recipe(flag, stored_runs, eusr):
    printed = eusr(f"train --flagfile=gan/config.flags --data=photos {flag}", status=2)
    assert f"  {flag.partition('=')[0]}: " in printed


def test_resuming_compares_the_initial_weights_by_content(stored_runs, eusr):
    shutil.move("start.npz", "moved.npz")
    eusr(f"{RESUME} --dry_run")  # The recorded file is gone, and the run has its own copy.
    eusr(f"{RESUME} --init_from=moved.npz --dry_run")
    make_random_model(seed=1, skip=True, head_blocks=0).write(Path("start.npz"))
    shutil.copy("start.npz", "other.npz")
    for flags in ("", "--init_from=other.npz", "--branch_from=soap --run_dir=branch"):
        assert "--init_from=soap/start.npz" in eusr(f"{RESUME} {flags}", status=2)
    assert "--init_from=start.npz" in eusr(f"{RESUME} --init_from= --dry_run")
    assert "did not branch" in eusr(f"{RESUME} --init_from= --branch_from=muon", status=2)


def test_a_branch_continues_both_networks_and_leaves_its_source(photos, start_model, eusr):
    command = f"{GAN} --optimizer=muon --muon_momentum=0.5"
    eusr(f"{command} --run_dir=trunk --steps=2")
    shutil.copytree("trunk", "copy")
    branch = "train --flagfile=trunk/config.flags --branch_from=trunk --steps=4"
    eusr(f"{branch} --run_dir=same")
    eusr(f"{branch} --run_dir=other --losses=mse --ema_decay=0.5")
    assert [step for step, _ in read_history("other", "loss/mse")] == [4]
    assert Path("trunk/checkpoint.npz").read_bytes() == Path("copy/checkpoint.npz").read_bytes()
    assert "optimizer=muon" in eusr(f"{branch} --run_dir=bad --optimizer=adam", status=2)
    assert "no checkpoint.npz" in eusr(f"{branch} --run_dir=bad --branch_from=photos", status=2)
    assert not Path("bad").exists()

    eusr(f"{command} --run_dir=trunk --steps=4")
    assert_same_arrays("trunk/checkpoint.npz", "same/checkpoint.npz")
    resume = "train --flagfile=same/config.flags --dry_run"
    eusr(resume)  # Its source has been trained further.
    eusr(f"{resume} --branch_from=copy")
    assert "did not branch" in eusr(f"{resume} --branch_from=other", status=2)


def test_each_signal_saves_and_the_run_resumes_exactly(photos, eusr, monkeypatch, request):
    run_steps = StepRunner.__call__
    command = f"train {TINY} --head_blocks=0 --steps=4 --report_every=1"
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        handler = signal.signal(number, lambda *_: pytest.fail("The loop missed the signal."))
        request.addfinalizer(lambda number=number, handler=handler: signal.signal(number, handler))

        def run_with_signal(*arguments, number=number):
            os.kill(os.getpid(), number)
            return run_steps(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(StepRunner, "__call__", run_with_signal)
            assert "The same command resumes" in eusr(f"{command} --run_dir=stopped", status=130)
    assert "Resuming after step 3" in eusr(f"{command} --run_dir=stopped")
    printed = eusr(f"{command} --run_dir=uninterrupted")
    assert_same_arrays("stopped/checkpoint.npz", "uninterrupted/checkpoint.npz")
    assert [f"Step {step}:" in printed for step in range(1, 5)] == [True] * 4


def test_a_run_and_its_images_may_move_but_the_images_may_not_change(eusr):
    write_photos(Path("set #2"), count=6)
    eusr(f"train {TINY} --head_blocks=0 --run_dir=a --steps=2", "--data=set #2")
    shutil.move("a", "moved")
    with Path("moved/history.jsonl").open("ab") as file:
        file.write(b"\n\0\0\0\n")
    resume = "train --flagfile=moved/config.flags --steps=3"
    validation = read_header("moved/checkpoint.npz")["images"]["validation"]

    # These sets have the same names, and one of them has the same validation images too.
    for directory, kept_names in (("other", ["5.png"]), ("edited", [*validation, "5.png"])):
        for index in range(6):
            save_image(f"{directory}/{index}.png", make_texture(50, 50, 99 + index))
        for name in kept_names:
            shutil.copy(Path("set #2", name), directory)
        assert "--branch_from" in eusr(f"{resume} --data={directory}", status=2)

    shutil.copytree("set #2", "more")
    for index in range(20):
        save_image(f"more/new{index}.png", make_texture(40, 40, 200 + index))
    printed = eusr(f"{resume} --data=more")
    assert "Resuming after step 2" in printed
    assert "20 are new" in printed
    assert read_header("moved/checkpoint.npz")["images"]["validation"] == validation
    assert not Path("a").exists()
    settings = Path("moved/config.flags")
    settings.write_text(settings.read_text().replace("--seed=0", "--seed=1"))
    assert "--seed: 0 in the run, 1 now" in eusr(resume, status=2)


@pytest.mark.parametrize(
    "name",
    [
        "config.flags",
        "history.jsonl",
        "start.npz",
        "best.npz",
        "snapshot_0000002.npz",
        ".lock",
        "last_good/checkpoint.npz",
        "tensorboard/notes.txt",
    ],
)
def test_a_new_run_never_replaces_a_users_file(name, photos, eusr):
    path = Path("r", name)
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    assert "Choose another --run_dir" in eusr(f"train {TINY} --run_dir=r", status=2)
    assert read_tree("r") == {path: b"mine"}


def test_a_run_without_a_checkpoint_restarts_and_keeps_private_crops(photos, eusr, monkeypatch):
    def fail_to_save(*_):
        raise eusr_tf.EusrError("Cannot write it.")

    for path in photos.iterdir():
        path.chmod(0o600)
    command = f"train {TINY} --head_blocks=0 --run_dir=r --steps=1"
    with monkeypatch.context() as patch:
        patch.setattr("eusr_tf.training.checkpoint_manager.save_checkpoint", fail_to_save)
        assert "Cannot write it" in eusr(command, status=2)
    assert Path("r/config.flags").exists()
    eusr(f"{command} --batch_size=1")
    assert [step for step, _ in read_history("r", "loss/c")] == [1]
    event_files = list(Path("r/tensorboard").iterdir())
    assert {stat.S_IMODE(path.stat().st_mode) for path in event_files} == {0o600}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--patch_size=100", "Use --patch_size"),
        ("--optimizer=keras.optimizers.SGD(speed=3)", "--optimizer: keras.optimizers.SGD(speed=3)"),
        ("--model=compact --scales=1", "each input would equal its target"),
        ("--best_by=niqe", "niqe, which is unavailable"),
    ],
)
def test_a_rejected_run_leaves_no_directory(flags, message, photos, eusr):
    assert message in eusr(f"train {TINY} --run_dir=runs/new/r {flags}", status=2)
    assert not Path("runs").exists()
