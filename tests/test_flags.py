"""Arguments and flagfiles mean what the user intended, or are rejected with the cause."""

import dataclasses
import os
import shutil
from pathlib import Path

import pytest
from support import ROOT, make_texture, save_image

from eusr_tf import EusrError, TrainConfig, write_image
from eusr_tf.cli import train
from eusr_tf.cli.parsing import parse
from eusr_tf.errors import format_as_flags
from eusr_tf.settings import from_text


def parse_flagfile(path):
    return parse(train.Options, [f"--flagfile={path}"], takes_paths=False)[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--keep_location false", "--keep_location=true or --keep_location=false"),
        ("--overwrite No", "takes no separate value"),
        ("--nofast_path TRUE", "--fast_path=true"),
        ("-recursive 0", "takes no separate value"),
        ("--output --overwrite", "--output has no value"),
        ("\u2014scale=2", "long dash"),
        ("--output=\u201cout\u201d", "curly quote"),
    ],
)
def test_ambiguous_arguments_are_rejected_before_writing(arguments, message, eusr):
    save_image("a.png", make_texture(4, 4))
    assert message in eusr(f"upscale --model=bicubic a.png {arguments}", status=2)
    assert os.listdir() == ["a.png"]


def test_path_that_spells_boolean_can_be_named(eusr):
    save_image("no/a.png", make_texture(4, 4))
    assert eusr("upscale --model=bicubic --overwrite ./no") == "no/a_x4.png\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--steps=500.000", "thousands separators"),
        ("--decay_steps=100,000", "thousands separators"),
        ("--run_dir=runs/a // note", "is not one flag"),
        ("--run_dir runs/a", "is not one flag"),
        ("--run_dir=\u201cruns/a\u201d", "curly quote"),
        ("--run_dir=runs\\a", "backslash"),
        ("--run_dir=my\\ runs", "backslash"),
        ("--run_dir=$UNSET_VARIABLE/a", "$UNSET_VARIABLE, which is not a set"),
        ("--run_dir=$(pwd)/a", "$(pwd)"),
    ],
)
@pytest.mark.parametrize("first_line", ["", "# eusr_tf run, format 2"])
def test_ambiguous_flagfile_lines_are_rejected(first_line, line, message, eusr):
    Path("a.flags").write_text(f"{first_line}\n{line}\n", encoding="utf-8")
    assert message in eusr("train --flagfile=a.flags --dry_run", status=2)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("runs/a \\", "runs/a"),
        ("$HOME/a", "/home/user/a"),
        ('"${HOME}/a #1" \\', "/home/user/a #1"),
        ("'$HOME\\a'", "$HOME\\a"),
        ("cost$5", "cost$5"),
    ],
)
def test_flagfile_values_are_read_as_shell_would(value, expected, monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    Path("a.flags").write_text(f"--run_dir={value}\n// A comment.\n--steps=500\n")
    options = parse_flagfile("a.flags")
    assert (options.run_dir, options.steps) == (Path(expected), 500)


@pytest.mark.parametrize("run", ["run_v1", "runs_v2/gan"])
def test_run_flagfile_follows_moved_run_unless_run_dir_is_edited(run):
    shutil.copytree(ROOT / "tests/data" / run, "moved")
    text = Path("moved/config.flags").read_text()
    Path("moved/copy.flags").write_text(text)
    Path("moved/try2.flags").write_text(text.replace("--run_dir=", "--run_dir=new_"))
    assert parse_flagfile("moved/config.flags").run_dir == Path("moved")
    assert parse_flagfile("moved/copy.flags").run_dir == Path("moved")
    assert parse_flagfile("moved/try2.flags").run_dir.parts[0].startswith("new_")


def test_tuples_are_split_outside_specs():
    items = ("a.f(x='1,2', y=(1, 2)):0.1", "b")
    assert from_text(tuple[str, ...], f'"{",".join(items)}"') == items
    assert from_text(tuple[str, ...], "'a','b'") == ("a", "b")


def test_errors_name_argument_in_python_and_flag_on_command_line(eusr):
    with pytest.raises(EusrError, match="`quality=0` is out of range"):
        write_image("a.jpg", make_texture(4, 4), quality=0)
    assert "--quality=0 is out of range" in eusr("upscale a.png --quality=0", status=2)
    with pytest.raises(EusrError, match="`steps=many` is not valid"):
        dataclasses.replace(TrainConfig(), steps="many")
    message = "`a=True`, `a=False`, `plugins`, `other` and `eusr train`"
    expected = "--a, --noa, --plugin, `other` and `eusr train`"
    assert format_as_flags(message, {"a", "plugin"}) == expected
