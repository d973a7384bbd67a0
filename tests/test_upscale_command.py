"""`eusr upscale` and `eusr preview`."""

import os
import re
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import (
    EUSR,
    ROOT,
    get_max_abs_error,
    make_random_model,
    make_texture,
    read_pixels,
    save_image,
)

import eusr_tf
from eusr_tf.parallel import CORES


def test_nan_output_fails_without_file(eusr):
    make_random_model(gain=1e20).write(Path("m.npz"))
    save_image("a.png", make_texture(8, 8))
    assert "not numbers" in eusr("upscale a.png --model=m.npz --output=out", status=2)
    assert not list(Path().glob("out/*"))


def test_12_megapixel_photo_stays_within_memory_limit(monkeypatch):
    lr = np.tile(make_texture(500, 500), (6, 8, 1))
    # A child's peak starts at its parent's, so a small process must come between.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True)\n"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    # As wide as `photo`, which determines the memory, but with one block, which saves the time.
    make_random_model(model="compact", filters=64, gain=0.1).write(Path("m.npz"))
    save_image("a.jpg", lr, quality=92)
    command = [*EUSR, "upscale", "a.jpg", "--model=m.npz", "--denoise=auto"]
    peak = int(subprocess.check_output([sys.executable, "-c", measure, *command]).split()[-1])
    overhead_bytes = peak * 1024 - (1 + 16) * lr.nbytes
    assert overhead_bytes < (1.3 + 0.3 * max(CORES - 2, 0)) * 2**30
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    with Image.open("a_x4.jpg") as output:
        assert output.size == (16_000, 12_000)
        output.draft("RGB", (4000, 3000))
        reduced = np.asarray(output)[-430:, -430:]
    # The far corner, which spans several tiles, against the same corner upscaled in one piece.
    untiled = eusr_tf.load("m.npz", denoise="auto", tile=450)(read_pixels("a.jpg")[-450:, -450:])
    expected = untiled.reshape(450, 4, 450, 4, 3).mean((1, 3))[20:, 20:]
    assert np.abs(reduced - expected).mean() < 2


def test_version_0_7_output_is_done_unless_settings_differ(eusr):
    shutil.copytree(ROOT / "tests/data/output_model_v1", "old")
    shutil.copy(ROOT / "tests/data/run_v1/generator.npz", "m.npz")
    command = "upscale old --model=m.npz --denoise=0.5 --scale=2 --dpi=300 --self_ensemble"
    assert "Already done" in eusr(command)
    for flag in ("--denoise=auto", "--wrap", "--alpha=separate", "--nopreserve_tone"):
        assert "other settings" in eusr(command, flag, status=2)


def test_command_matches_load(eusr):
    lr = make_texture(24, 30)
    eusr("upscale", save_image("a.png", lr))
    assert np.array_equal(read_pixels("a_x4.png"), eusr_tf.load()(lr))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_command_streams_output(suffix, eusr, monkeypatch):
    monkeypatch.setattr("eusr_tf.inference.tiled_pass.CORES", 2)
    save_image("a.png", np.zeros((5000, 500), np.uint8))
    tracemalloc.start()
    eusr(f"upscale a.png --model=bicubic --tile=64 --output=b{suffix}")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 2000 * 0.6


def test_insufficient_memory_is_rejected_from_header(eusr, monkeypatch):
    monkeypatch.setattr("eusr_tf.images.memory._get_free_bytes", lambda: 10**9)
    os.truncate(save_image("a.png", np.zeros((3000, 3000), np.uint8)), 100)
    assert "GB of memory" in eusr("upscale a.png --format=avif", status=2)


def test_preview_matches_upscale_in_detailed_region(eusr):
    photo = np.full((300, 400, 3), 90, np.uint8)
    photo[150:278, 40:168] = make_texture(128, 128)
    save_image("a.png", photo)
    make_random_model().write(Path("m.npz"))
    messages = eusr("preview a.png --model=m.npz,bicubic --denoise=0,1")
    x, y = map(int, re.search(r"--crop=(\d+),(\d+),128,128", messages).groups())
    assert get_max_abs_error((x, y), (40, 150)) <= 1
    grid, expected = read_pixels("a_preview.png"), eusr_tf.load("m.npz")(photo)
    assert grid.shape[:2] == (2 * 542 + 8, 3 * 520 + 8)
    assert get_max_abs_error(grid[30:542, 1048:1560], expected[4 * y :, 4 * x :][:512, :512]) <= 1

    eusr("preview a.png --model=bicubic --crop=0,0,60,10")
    assert read_pixels("a_preview.png").shape[0] == 78
    assert eusr("upscale . --model=bicubic --dry_run").count("_x4") == 1
    save_image("mine.png", photo)
    assert "already exists" in eusr("preview a.png --output=mine.png", status=2)
    assert "beyond" in eusr("preview a.png --crop=390,0,20,20", status=2)
    assert "X,Y,WIDTH,HEIGHT" in eusr("preview a.png --crop=1,2", status=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Name an image"),
        ("missing.png", "missing.png does not exist"),
        ("photos --output=one.png", "names one file"),
        ("photos/0.png --output=a.gif", "must end in"),
        ("photos --scale=17", "1 to 16"),
        ("photos/0.png --output=a.pdf", "must end in"),
        ("photos --width=0", "--width=0"),
        ("photos --width=9000", "limit is 16 times"),
        ("photos --width=300 --scale=2", "in one way"),
        ("photos --fit=4k", "3840x2160"),
        ("photos --dpi=0", "--dpi=0"),
        ("photos --denoise=2", "--denoise=2"),
        ("photos --denoise=nan", "--denoise=nan"),
        ("photos --denoise=high", "Use auto"),
        ("photos --alpha=none", "separate"),
        ("photos --tile=4", "--tile=4"),
        ("photos --format=heic", "Choose from"),
        ("photos/0.png --format=png --output=a.jpg", "names a JPEG"),
        ("photos --quality=101", "1 to 100"),
        ("photos --quality=90 --format=png", "lossless"),
        ("photos --output=-", "names one file"),
        ("photos --perception=2", "0 to 1"),
        ("photos --perception=0.5 --model=photo", "has none"),
        ("photos --model=photos/0.png", "not a generator file"),
        ("photos --output=photos/0.png/x", "cannot write"),
    ],
)
def test_invalid_arguments_get_message(arguments, message, photos, eusr):
    assert message in eusr(f"upscale {arguments}", status=2)
