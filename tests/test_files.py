"""The writer and the output check that all commands share."""

import io
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import make_texture, save_image

from eusr_tf import EusrError
from eusr_tf.storage.files import (
    PARTIAL,
    FilePermissions,
    open_atomically,
    read_permissions,
    remove_partial_files,
    stage_atomically,
    write_text,
)
from eusr_tf.storage.outputs import check_output

# Runs `eusr upscale` with an encoder that never finishes.
STALLED_UPSCALE = """
import sys, time
from eusr_tf.cli import run_script
from eusr_tf.images import encoders
from eusr_tf.inference.upscaler import Upscaler

def encode_forever(file, image, *arguments):
    print(file=sys.stderr, flush=True)
    while True:
        time.sleep(0.01)
        callbacks[0](0)  # Raises after a cancellation.

def record_callback(self, image, progress, upscale=Upscaler.upscale_to_stream):
    callbacks.append(progress)
    return upscale(self, image, progress)

callbacks = []
encoders.encode_image, Upscaler.upscale_to_stream = encode_forever, record_callback
run_script("upscale", "--model=bicubic", "a.png")
"""


def get_mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_failure_keeps_old_file_and_leaves_nothing():
    write_text(Path("a"), "old")
    with pytest.raises(KeyboardInterrupt), open_atomically(Path("a")) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    with pytest.raises(EusrError, match="meanwhile"), open_atomically(Path("a"), replace=False):
        pass
    assert (os.listdir(), Path("a").read_text()) == (["a"], "old")


def test_yielded_file_is_descriptor_that_holds_lock():
    import fcntl

    with open_atomically(Path("a")) as file, open(file.name, "rb") as other:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)


@given(st.lists(st.integers(0, 0o077), min_size=1, max_size=3), st.booleans())
def test_output_is_no_more_accessible_than_any_source(modes, has_other_group):
    sources = [Path(f"source{index}") for index in range(len(modes))]
    for source, mode in zip(sources, modes, strict=True):
        source.touch()
        source.chmod(0o600 | mode)
    permissions = read_permissions(*sources)
    if has_other_group:
        permissions = permissions._replace(group=permissions.group + 1)
    Path("output").unlink(missing_ok=True)
    write_text(Path("output"), "", permissions=permissions)
    for mode in modes:
        allowed = mode & (0o007 | (mode & 0o007) << 3) if has_other_group else mode
        assert get_mode("output") & ~allowed == 0o600


def test_replacement_of_private_file_stays_private():
    Path("a").touch(0o600)
    write_text(Path("a"), "new")
    assert get_mode("a") == 0o600


def test_staged_directory_is_private_and_never_replaces():
    def write_directory():
        with stage_atomically(Path("model"), permissions=FilePermissions(0o600, 0)) as path:
            path.mkdir()
            (path / "weights").touch()
            remove_partial_files(Path())

    write_directory()
    with pytest.raises(EusrError, match="meanwhile"):
        write_directory()
    assert (os.listdir(), os.listdir("model"), get_mode("model")) == (["model"], ["weights"], 0o700)


def test_first_write_removes_leftovers_of_killed_writer():
    Path(f"{PARTIAL}0.staging/model").mkdir(parents=True)
    Path(f"{PARTIAL}0").touch()
    write_text(Path("a"), "")
    assert os.listdir() == ["a"]


@pytest.mark.parametrize("name", ["pipe", "pipe.tif"])
def test_fifo_is_written_through(name, eusr):
    save_image("a.png", make_texture(4, 4))
    os.mkfifo(name)
    with ThreadPoolExecutor(1) as pool:
        content = pool.submit(Path(name).read_bytes)
        assert eusr(f"upscale a.png --model=bicubic --format=tiff --output={name}") == ""
    assert Image.open(io.BytesIO(content.result())).size == (16, 16)
    assert Path(name).is_fifo()


def test_open_descriptor_is_appended_to():
    Path("log").write_text("old ")
    with open("log", "a") as file:
        write_text(Path(f"/dev/fd/{file.fileno()}"), "new")
    assert Path("log").read_text() == "old new"


def test_check_output_accepts_only_same_job_or_overwrite():
    path, link = Path("a"), Path("link")
    assert check_output(path, "output") is False
    path.touch()
    link.symlink_to(path)
    assert check_output(path, "output", is_same_job=lambda path: True)
    assert check_output(path, "output", overwrite=True)
    with pytest.raises(EusrError, match=r"already exists.*`overwrite=True`"):
        check_output(path, "output", overwrite=False)
    with pytest.raises(EusrError, match="already exists"):
        check_output(link, "output", is_same_job=lambda path: True)
    with pytest.raises(EusrError, match="nonexistent directory"):
        check_output(Path("new/../a"), "output")
    with pytest.raises(EusrError, match="never replaced"):
        check_output(link, "output", overwrite=True, inputs=[None, path])


@pytest.mark.parametrize("flags", [[], ["--output=-"]])
def test_sigterm_removes_temporary_files(flags):
    save_image("a.png", make_texture(4, 4))
    with subprocess.Popen(
        [sys.executable, "-c", STALLED_UPSCALE, *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"TMPDIR": os.getcwd()},
    ) as process:
        assert process.stderr.readline() == b"\n"
        process.terminate()
        assert process.communicate(timeout=60) == (b"", b"")
    assert (process.returncode, os.listdir()) == (128 + signal.SIGTERM, ["a.png"])
