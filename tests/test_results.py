"""Which files `upscale` reads and writes: every input gets its output, and nothing is lost."""

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import EUSR, ROOT, get_max_abs_error, make_texture, read_pixels, save_image

from eusr_tf import write_image
from eusr_tf.batch import output_names
from eusr_tf.cli import main
from eusr_tf.images import encoders
from eusr_tf.images.resize import resize
from eusr_tf.storage.files import PARTIAL, open_atomically

U = "upscale --model=bicubic"


def test_batch_continues_after_bad_file_and_rerun_completes_it(eusr):
    for name in ("a.jpg", "a.png", "a.bmp", "cut.png", "sub/c.png"):
        save_image(f"in/{name}", make_texture(40, 40))
    os.truncate("in/cut.png", 500)
    Path("in/notes.txt").write_text("text")
    assert "cut.png" in eusr("upscale in --model=bicubic", status=2)
    outputs = sorted(Path("in").glob("*_x4*"))
    assert [path.name for path in outputs] == ["a_bmp_x4.png", "a_x4.jpg", "a_x4.png"]

    outputs[0].unlink()
    Path("in/cut.png").unlink()
    inode = outputs[1].stat().st_ino
    assert "Already done" in eusr("upscale in --model=bicubic")
    assert "Already done" in eusr("upscale --model=bicubic", *Path("in").glob("*.jpg"))
    assert sorted(Path("in").glob("*_x4*")) == outputs
    assert outputs[1].stat().st_ino == inode
    eusr("upscale in/a.jpg --model=bicubic --overwrite")
    assert outputs[1].stat().st_ino != inode


def test_inputs_are_never_replaced(eusr):
    before = {
        name: save_image(name, make_texture(6, 6, len(name))).read_bytes()
        for name in ("in/a.png", "in/a_x4.png", "two/a.png")
    }
    eusr("upscale in --model=bicubic --overwrite")
    assert "never replaced" in eusr(
        "upscale in/a.png --model=bicubic --output=in/../in/a.png --overwrite", status=2
    )
    assert "Already done: in/a_2_x4.png" in eusr("upscale in/a.png --model=bicubic")
    eusr("upscale in two --model=bicubic --output=out")
    assert len(list(Path("out").iterdir())) == 3
    assert {name: Path(name).read_bytes() for name in before} == before


NAMES = st.sampled_from(["a.png", "A.png", "a.bmp", "a_x4.png", "a_2.png", "a_2_x4.png", "é b.tif"])
DIRECTORIES = st.sampled_from(["one", "two", "one/sub", "out"])
FILES = st.builds(Path, DIRECTORIES, NAMES)
COMMANDS = st.tuples(
    st.lists(FILES | st.builds(Path, DIRECTORIES), min_size=1, max_size=3),
    st.sampled_from([None, "out", "one", "new/../two"]),
    st.sets(st.sampled_from(["--overwrite", "--recursive", "--dpi=300", "--dry_run"])),
)
EXPECTED_ERRORS = "does not exist|no images|other settings|only earlier outputs"


@settings(max_examples=100)
@given(st.lists(FILES, min_size=2, max_size=8), st.lists(COMMANDS | FILES, min_size=2, max_size=8))
def test_no_command_sequence_loses_file_or_output(first, steps):
    """Each of the user's images has a distinct pixel value, which identifies its outputs."""
    root = Path(tempfile.mkdtemp(dir="."))
    user_files, values, expected_outputs = {}, {}, set()

    def list_outputs():
        files = (path for path in root.rglob("*") if path.is_file() and path not in user_files)
        return {(path.parent, int(read_pixels(path)[0, 0])) for path in files}

    for value, step in enumerate([*first, *steps]):
        if isinstance(step, Path):  # The user adds or edits an image, or saves over an output.
            path = root / step
            before = list_outputs()
            user_files[path] = save_image(path, np.full((2, 2), value, np.uint8)).read_bytes()
            expected_outputs -= before - list_outputs()
            values[path] = value
            continue
        inputs, output, flags = [root / path for path in step[0]], step[1], sorted(step[2])
        flags += [f"--output={root / output}"] if output else []
        before = list_outputs()
        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            status = main([*U.split(), *map(str, inputs), *flags])
        assert before <= list_outputs()
        if "--dry_run" in flags:
            assert list_outputs() == before
        elif status != 0:
            assert re.search(EXPECTED_ERRORS, stderr.getvalue())
        else:
            seen = set()
            for input_path in inputs:
                listed_paths = (
                    input_path.rglob("*") if "--recursive" in flags else input_path.glob("*")
                )
                for path in {input_path, *listed_paths} & user_files.keys() - seen:
                    relative_directory = (
                        path.parent.relative_to(input_path) if path != input_path else ""
                    )
                    directory = (
                        Path(os.path.normpath(root / output / relative_directory))
                        if output
                        else path.parent
                    )
                    expected_outputs.add((directory, values[path]))
                    seen.add(path)
        assert {path: path.read_bytes() for path in user_files} == user_files
        assert expected_outputs <= list_outputs()


def test_same_names_from_two_directories_share_output_directory(eusr):
    for seed, year in enumerate(["2023", "2024"]):
        save_image(f"{year}/IMG_1.png", make_texture(6, 6, seed))
        assert "Already done" not in eusr(f"{U} {year} --output=large")
    Path("large/IMG_1_x4.png").unlink()
    shutil.move("2024", "renamed")
    assert "Already done: large/IMG_1_2_x4.png" in eusr(f"{U} renamed --output=large")


@pytest.mark.parametrize("flags", ["", "--overwrite"])
def test_another_image_at_same_path_gets_its_own_output(flags, eusr):
    for seed in (1, 2):
        save_image("inbox/scan.png", make_texture(6, 6, seed))
        eusr(f"{U} inbox --output=large {flags}")
    for seed, name in enumerate(["scan_x4.png", "scan_2_x4.png"], 1):
        assert np.array_equal(read_pixels(f"large/{name}"), resize(make_texture(6, 6, seed), 4))


def test_changed_settings_are_named_in_error(eusr):
    save_image("a.png", make_texture(6, 6))
    eusr(f"{U} a.png --keep_location")
    assert "settings: --keep_location" in eusr(f"{U} a.png", status=2)
    assert "another --model" in eusr("upscale a.png --keep_location", status=2)
    eusr(f"{U} a.png --overwrite")
    assert "Already done: a_x4.png" in eusr(f"{U} a.png")
    save_image("b.png", make_texture(6, 6, 1))
    assert "another image than b.png" in eusr(f"{U} b.png --output=a_x4.png", status=2)


@pytest.mark.parametrize("name", ["png", "jpeg", "tiff", "webp", "avif", "bmp"])
def test_output_with_provenance_1_is_already_done(name, eusr):
    shutil.copytree(ROOT / "tests/data/outputs_v1", "old")  # Written by version 0.7.0.
    assert "Already done: old/a_x4." in eusr(f"{U} old --format={name}")
    assert len(os.listdir("old")) == 7


def test_file_without_provenance_belongs_to_user(eusr):
    save_image("a.png", make_texture(30, 30))
    write_image("a_x4.png", resize(make_texture(30, 30), 4))
    content = Path("a_x4.png").read_bytes()
    assert "a_2_x4.png" in eusr(f"{U} a.png --overwrite")
    assert Path("a_x4.png").read_bytes() == content


def test_encoder_failure_affects_only_its_file_and_summary_counts_it(eusr, monkeypatch):
    def encode_image(file, image, *arguments, encode=encoders.encode_image):
        if image.shape[0] == 8:
            raise ZeroDivisionError("a codec's bug")
        encode(file, image, *arguments)

    for height in (1, 2, 3, 4):
        save_image(f"in/{height}.png", make_texture(height, 4))
    eusr(f"{U} in/4.png")
    monkeypatch.setattr(encoders, "encode_image", encode_image)
    printed = eusr(f"{U} in", status=2)
    assert "4 files: 2 upscaled, 1 already done, 1 failed." in printed
    assert "in/2.png cannot be upscaled (ZeroDivisionError: a codec's bug)" in printed
    assert len(os.listdir("in")) == 7


def test_edited_output_belongs_to_user(eusr):
    save_image("a.png", make_texture(6, 6))
    eusr(f"{U} a.png")
    edited_content = save_image(
        "a_x4.png", make_texture(24, 24), exif=Image.open("a_x4.png").getexif()
    ).read_bytes()
    assert "a_2_x4.png" in eusr(f"{U} a.png --overwrite")
    assert Path("a_x4.png").read_bytes() == edited_content
    assert "already exists" in eusr(f"{U} a.png --output=a_x4.png", status=2)
    eusr(f"{U} a.png --output=a_x4.png --overwrite")
    assert Path("a_x4.png").read_bytes() != edited_content


@pytest.mark.parametrize("output", ["new/../a.png", "link.png", "hard.png"])
def test_no_alias_of_input_is_replaced(output, eusr):
    save_image("a.png", make_texture(6, 6))
    os.symlink("a.png", "link.png")
    os.link("a.png", "hard.png")
    assert "never replaced" in eusr(f"{U} a.png --output={output} --overwrite", status=2)


def test_abandoned_temporary_file_is_removed_and_active_one_is_kept(eusr):
    save_image("a.png", make_texture(6, 6))
    abandoned = Path(f"{PARTIAL}0123.png")
    with open_atomically(Path("other.txt")) as active_file:
        abandoned.touch()
        eusr(f"{U} a.png")
        assert Path(active_file.name).exists() and not abandoned.exists()


def test_unusual_names_and_patterns(eusr):
    names = ["é" * 124 + "aa.png", "é" * 124 + "ab.png", "~a.png", "[1].png", "1.png", "a\nb.png"]
    for seed, name in enumerate(names):
        save_image(name, make_texture(4, 4, seed))
    assert eusr(f"{U} [1].png") == "[1]_x4.png\n"
    eusr(f"{U} ~a.png")
    eusr(f"{U} *.png")
    assert "Already done" in eusr(f"{U} *.png")
    assert len(list(Path().glob("*.png"))) == 2 * len(names)
    assert "too long" in eusr(f"{U} 1.png --output={'a' * 300}.png", status=2)


def test_closed_stdout_and_unencodable_names_do_not_stop_batch():
    for name in ("山.png", os.fsdecode(b"\xff.png"), "c.png"):
        save_image(f"in/{name}", make_texture(4, 4))
    reader, writer = os.pipe()
    os.close(reader)
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    command = [*EUSR, *U.split(), "in"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=environment)
    os.close(writer)
    assert (result.returncode, result.stderr, len(os.listdir("in"))) == (
        0,
        b"3 files: 3 upscaled.\n",
        6,
    )


def test_unreadable_directory_is_reported_and_batch_continues(eusr, monkeypatch):
    def scan_directory(path, real=os.scandir):  # Permissions would not stop root.
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    save_image("in/locked/a.png", make_texture(4, 4))
    save_image("in/b.png", make_texture(4, 4))
    monkeypatch.setattr(os, "scandir", scan_directory)
    assert "in/locked cannot be read" in eusr(f"{U} in --recursive", status=2)
    assert Path("in/b_x4.png").exists()


@pytest.mark.parametrize(("flags", "format_name"), [([], "PNG"), (["--format=tiff"], "TIFF")])
def test_stdout_contains_only_image(flags, format_name, capsysbinary, monkeypatch):
    with save_image("a.png", make_texture(6, 6)).open("rb") as file:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(file))
        assert main([*U.split(), "-", *flags]) == 0
    result = Image.open(io.BytesIO(capsysbinary.readouterr().out))
    assert result.format == format_name
    assert get_max_abs_error(result, resize(make_texture(6, 6), 4)) == 0
    assert list(Path().iterdir()) == [Path("a.png")]


def test_directory_is_converted_to_one_width_and_format(eusr):
    for name, shape in {"a.png": (10, 20), "b.webp": (30, 15), "c.jpg": (10, 100)}.items():
        save_image(f"in/{name}", make_texture(*shape))
    command = f"{U} in --width=100 --format=jpeg --quality=50 --output=out"
    listed = eusr(f"{command} --dry_run")
    assert not Path("out").exists()
    assert eusr(command) == f"{listed}3 files: 2 upscaled, 1 already large enough.\n"
    assert "in/c.jpg is already large enough" in listed
    assert sorted(os.listdir("out")) == ["a_100x50.jpg", "b_100x200.jpg"]
    assert Image.open("out/a_100x50.jpg").quantization[0][0] == 16  # The standard's table.


def test_planning_is_linear_in_same_named_files(eusr, monkeypatch):
    sources = [save_image(f"{n}/a.png", np.full((1, 1), n, np.uint8)) for n in range(200)]
    calls, name = [], output_names.NameRequest.format_name
    monkeypatch.setattr(
        output_names.NameRequest, "format_name", lambda *args: calls.append(0) or name(*args)
    )
    eusr(f"{U} --output=out", *sources)
    assert "195 more" in eusr(f"{U} --output=out", *reversed(sources))
    assert len(os.listdir("out")) == 200
    assert len(calls) < 15 * 200
