import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, make_random_model, make_texture, save_image

from eusr_tf import TrainConfig
from eusr_tf.cli import COMMANDS
from eusr_tf.cli.parsing import list_presets, parse
from eusr_tf.cli.train import Options
from eusr_tf.model_io.model_file import read_model


def test_commands_without_network_do_not_import_tensorflow(photos):
    commands = [
        *(f"{name} --help" for name in COMMANDS),
        *("train --stpes=1", "train --dry_run", "train --data=photos", "upscale missing.png"),
        *("evaluate --hr=photos --sr=photos --output=s.json", "compare s.json --output=r"),
    ]
    program = (
        "import sys, eusr_tf.metrics; from eusr_tf.cli import main; print([main(c.split()) "
        f"for c in {commands}])\n"
        "assert 'tensorflow' not in sys.modules"
    )
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert result.stdout.endswith(f"{[0] * len(COMMANDS) + [2, 0, 2, 2, 0, 0]}\n")


@pytest.mark.parametrize("name", ["train", "evaluate"])
def test_scripts_equal_commands(name, eusr):
    assert subprocess.check_output(
        [sys.executable, ROOT / f"{name}.py", "--help"], text=True
    ) == eusr(f"{name} --help")


@pytest.mark.parametrize("name", list_presets())
def test_every_preset_parses(name):
    options, _ = parse(Options, [f"--preset={name}", "--seed=7"], takes_paths=False)
    assert (options.preset, options.seed) == ((name,), 7)


def test_defaults_match_paper(eusr):
    defaults = eusr("train --dry_run")
    paper = "blocks=80 upscale_blocks=2 batch_size=2 patch_size=48 learning_rate=1e-05"
    paper += " halve_every=200000 steps=500000 scales=2,4,8"
    assert {f"--{flag}" for flag in paper.split()} <= set(defaults.split())
    assert eusr("train --dry_run --preset=eusr_pretrain") == defaults
    assert not Path("runs").exists()
    make_random_model(filters=6).write(Path("runs/eusr-pretrain/generator.npz"))
    gan = eusr("train --dry_run --phase=gan --losses=dct,c,d")
    assert eusr("train --dry_run --preset=eusr_pcl") == gan
    assert "--filters=6\n" in gan
    assert "--filters=8 does not fit" in eusr("train --phase=gan --filters=8", status=2)


def test_flags_override_flagfiles_with_bom_crlf_and_indents(eusr):
    Path("my.flags").write_bytes(
        b"\xef\xbb\xbf--seed=3\r\n\r\n  # note\r\n  --losses='c, D:0.2' \r\n"
        b"--steps=1e3\r\n--blocks=9"
    )
    printed = eusr("train --blocks=5 --flagfile my.flags --preset=demo --seed=4 --dry_run").split()
    assert {"--seed=4", "--losses=c,d:0.2", "--steps=1000", "--blocks=9", "--filters=32"} <= set(
        printed
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stpes=3", "Did you mean: steps"),
        ("--steps=many", "--steps=many"),
        ("--steps=0", "--steps=0"),
        ("--learning_rate=nan", "--learning_rate"),
        ("--phase=post", "pretrain, gan"),
        ("--losses=c,x", "'x' is unknown"),
        ("--losses=c,d:-1", "d:-1"),
        ("--losses=c,grain", "--branch_from"),
        ("--losses=c,band --scales=2 --patch_size=7", "band needs HR patches of 24"),
        ("--losses=c,nowhere.loss", "no module 'nowhere'"),
        ("--init_from=psnr --blocks=40", "--blocks=40 does not fit"),
        ("--discriminator=critic", "'critic' is unknown"),
        ("--best_by=taste", "lpips_vgg"),
        ("--lr=small", "--hr"),
        ("--scales=3", "--scales=3"),
        ("--phase=gan --scales=2,4", "one scale"),
        ("--phase=gan", "--phase=pretrain"),
        ("--preset=none", "eusr_pcl"),
        ("--preset=demo --steps=99999", "--decay_steps"),
        ("--model=srresnet --skip", "belong to"),
        ("--data=nowhere", "--data: nowhere"),
        ("--data=.", "no images"),
        ("--flagfile=nowhere", "--flagfile"),
        ("photos", "not a flag"),
    ],
)
def test_invalid_arguments_get_one_message(flags, message, eusr):
    assert message in eusr(f"train {flags}", status=2)


@pytest.mark.parametrize(
    ("model", "presets"),
    [
        ("photo", ["photo_pretrain", "photo_gan"]),
        ("psnr", ["psnr"]),
        ("pcl", ["psnr", "pcl"]),
        ("sharp", ["psnr", "sharp"]),
    ],
)
def test_bundled_model_matches_its_presets(model, presets):
    first, last = (
        parse(Options, [f"--preset={presets[i]}"], takes_paths=False)[0] for i in (0, -1)
    )
    stored = read_model(model)
    assert (stored.config, stored.notes["step"]) == (first.get_model_config(), last.steps)
    assert len(presets) == 1 or Path(last.init_from) == first.run_dir


def test_all_presets_are_applied(eusr):
    printed = eusr("train --preset=srresnet --preset=short_run --dry_run").split()
    assert {"--model=srresnet", "--batch_size=4"} <= set(printed)


def test_two_flags_on_one_line_are_rejected_and_quotes_group_value(eusr):
    Path("a.flags").write_text("--steps=5 --seed=2")
    assert "is not one flag" in eusr("train --flagfile=a.flags", status=2)
    Path("set #2").mkdir()
    Path("a.flags").write_text("--data='set #2'")
    Path("b.flags").write_text(eusr("train --flagfile=a.flags --dry_run"))
    assert "set #2\n" in eusr("train --flagfile=b.flags --dry_run")


def test_python_settings_are_coerced():
    config = TrainConfig(losses="c,d", scales=4, steps=5e5, run_dir="r", decay_steps=[1, 5e5])
    assert (config.losses, config.scales, config.run_dir) == (("c", "d"), (4,), Path("r"))
    assert repr((config.steps, config.decay_steps)) == "(500000, (1, 500000))"
    gan = dataclasses.replace(TrainConfig(), phase="gan").resolved()
    assert (gan.losses, gan.run_dir) == (("c", "d", "dct"), Path("runs/eusr-gan-c-d-dct"))
    assert TrainConfig(seed=3).resolved().run_dir == Path("runs/eusr-pretrain-seed3")


def test_other_keras_backend_is_reported():
    program = "import eusr_tf\ntry: eusr_tf.load(fast_path=False)\n"
    program += "except eusr_tf.EusrError as error: print(error)"
    environment = os.environ | {"KERAS_BACKEND": "jax"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert "KERAS_BACKEND=tensorflow" in printed


def test_jpeg_upscale_imports_no_unused_library():
    save_image("a.jpg", make_texture(8, 8))
    unused = {"imagecodecs", "matplotlib", "multiprocessing", "pillow_heif", "psutil", "tifffile"}
    program = (
        "import sys; from eusr_tf.cli import main\n"
        "assert main(['upscale', 'a.jpg', '--model=bicubic']) == 0\n"
        f"print(sorted({unused} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "a_x4.jpg\n[]\n"
