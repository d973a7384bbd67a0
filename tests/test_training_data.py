import os
import shutil
import stat
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tifffile
from support import make_texture, read_pixels, save_image, write_photos

from eusr_tf import EusrError
from eusr_tf.data import decoding, loading
from eusr_tf.data.loading import load_pairs
from eusr_tf.images.resize import downsample_bicubic
from eusr_tf.storage.downloads import get_cache_directory


def load_by_name(directory, scales=(4,), patch_size=8):
    training, validation = load_pairs(str(directory), scales, patch_size, 10)
    return {pair.name: pair for pair in training + validation}


def test_clutter_and_sr_images_are_skipped():
    names = ("a_HR.png", "a_SRGAN.png", "trip/b.JPG", "trip/1024x768.png", ".thumbnails/c.png")
    for seed, name in enumerate(names):
        save_image(Path("d", name), make_texture(40, 40, seed))
    for name in ("Thumbs.db", ".DS_Store", "._a.png", "notes.txt"):
        Path("d", name).write_text("junk")
    assert set(load_by_name("d")) == {"a_HR.png", "trip/b.JPG", "trip/1024x768.png"}


def test_given_lr_is_used_and_other_scales_are_made():
    hr = make_texture(767, 1023)
    save_image("d/HR/a.png", hr)
    save_image("d/LR/a.png", np.zeros((191, 255, 3), np.uint8))
    (pair,) = load_by_name("d", (2, 4, 8)).values()
    assert not pair.lr[4].any()
    assert np.array_equal(pair.lr[8], downsample_bicubic(hr[:760, :1016], 8))


def test_one_check_lists_every_bad_file():
    for name, hr, lr in (
        ("good", 64, 16),
        ("x2pair", 64, 32),
        ("no_lr", 64, 0),
        ("no_hr", 0, 16),
        ("tiny", 16, 4),
        ("truncated", 64, 16),
    ):
        for directory, size in (("HR", hr), ("LR", lr)):
            if size:
                save_image(f"d/{directory}/{name}.png", make_texture(size, size))
    os.truncate("d/HR/truncated.png", 2000)
    with pytest.raises(EusrError) as caught:
        load_by_name("d")
    assert [
        name
        for name in ("good", "x2pair", "no_lr", "no_hr", "tiny", "truncated")
        if f"{name}.png" not in str(caught.value)
    ] == ["good"]


def test_small_images_are_named_and_skipped(photos, monkeypatch):
    warnings = []
    monkeypatch.setattr(
        loading.log, "warning", lambda text, *values: warnings.append(text % values)
    )
    save_image(photos / "small.png", make_texture(20, 20))
    assert "small.png" not in {pair.name for pair in load_pairs("photos", (4,), 8, 10)[0]}
    assert "small.png" in warnings[0]
    with pytest.raises(EusrError, match="`patch_size=18`"):
        load_by_name(photos, patch_size=48)


def test_files_are_decoded_once_and_again_when_replaced(photos, monkeypatch):
    read_rgb = mock.Mock(wraps=decoding.read_rgb)
    monkeypatch.setattr(decoding, "read_rgb", read_rgb)
    load_by_name(photos, (2, 4, 8))
    pair = load_by_name(photos)["0.png"]
    assert read_rgb.call_count == 4
    assert isinstance(pair.hr.base, np.memmap)  # So the system can reclaim it.

    times = (photos / "0.png").stat()
    save_image(photos / "0.png", make_texture(72, 80, 7))
    os.utime(photos / "0.png", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert np.array_equal(
        load_by_name(photos)["0.png"].lr[4], downsample_bicubic(make_texture(72, 80, 7), 4)
    )


def test_validation_images_are_held_out(photos):
    training, validation = load_pairs("photos", (4,), 8, 10)
    assert (len(training), len(validation)) == (3, 1)
    assert validation[0].name not in {pair.name for pair in training}


def list_names(pairs):
    return [pair.name for pair in pairs]


def test_the_order_and_the_held_out_images_are_those_of_older_runs():
    names = ("b.png", "a.png", "a.k.png", "a.webp", "Z.png", "t/1.png", "t 2/1.png")
    for seed, name in enumerate(names):
        save_image(Path("d", name), make_texture(32, 32, seed))
    training, validation = load_pairs("d", (4,), 8, 10)
    # As version 0.6.0 gives them.
    assert (list_names(training), list_names(validation)) == (
        ["Z.png", "a.k.png", "a.png", "a.webp", "b.png"],
        ["t 2/1.png", "t/1.png"],
    )


def record_split(training, validation):
    """Return the digests as a checkpoint stores them."""
    return {
        "training": [pair.digest[:12] for pair in training],
        "validation": {pair.name: pair.digest[:12] for pair in validation},
    }


def test_a_resumed_run_finds_its_validation_images_by_content(photos):
    recorded = record_split(*load_pairs("photos", (4,), 8, 10))
    (name,) = recorded["validation"]
    write_photos(photos / "more", 9, (32, 32))
    assert list_names(load_pairs("photos", (4,), 8, 10)[1]) != [name]
    training, validation = load_pairs("photos", (4,), 8, 10, recorded=recorded)
    assert (len(training), list_names(validation)) == (12, [name])

    (photos / name).rename(photos / "renamed.png")
    save_image(photos / name, make_texture(72, 80, 99))
    training, validation = load_pairs("photos", (4,), 8, 10, recorded=recorded)
    assert (len(training), list_names(validation)) == (13, ["renamed.png"])
    (photos / "renamed.png").unlink()
    with pytest.raises(EusrError, match=f"changed.*{name}"):
        load_pairs("photos", (4,), 8, 10, recorded=recorded)


def test_copies_of_a_validation_image_are_held_out(photos):
    for path in list(photos.iterdir()):
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
        save_image(photos / f"copy of {path.stem}.bmp", read_pixels(path))
    training, validation = load_pairs("photos", (4,), 8, 1)
    assert len(training) == 9
    assert not any(np.array_equal(pair.hr, validation[0].hr) for pair in training)


def test_copies_of_validation_data_are_held_out_unless_a_resumed_run_has_them(photos):
    everything, _ = load_pairs("photos", (4,), 8, 0)
    save_image("val/v.bmp", read_pixels(photos / "2.png"))
    training, validation = load_pairs("photos", (4,), 8, 10, validation_data="val")
    assert list_names(training) == ["0.png", "1.png", "3.png"]
    for previous in (training, everything):
        recorded = record_split(previous, validation)
        resumed, _ = load_pairs("photos", (4,), 8, 10, validation_data="val", recorded=recorded)
        assert list_names(resumed) == list_names(previous)
    with pytest.raises(EusrError, match="Every training image is also in `validation_data"):
        load_pairs("photos", (4,), 8, 10, validation_data="photos")


def test_nothing_is_held_out_on_request(photos):
    training, validation = load_pairs("photos", (3,), 8, 0)
    assert (len(training), len(validation)) == (4, 2)
    assert np.array_equal(training[0].lr[3], downsample_bicubic(training[0].hr, 3))
    write_photos(photos / "-first", 2)
    recorded = record_split(training, validation)
    training, resumed_validation = load_pairs("photos", (3,), 8, 0, recorded=recorded)
    assert (len(training), list_names(resumed_validation)) == (6, list_names(validation))


def test_validation_data_is_never_trained_on(photos):
    save_image("photos/val/v.png", make_texture(40, 40, 9))
    training, validation = load_pairs("photos", (4,), 8, 10, validation_data="photos/val")
    assert (len(training), list_names(validation)) == (4, ["v.png"])


def test_hr_and_lr_replace_the_data(photos):
    for index in range(4):
        save_image(f"inputs/{index}.png", np.zeros((18, 20), np.uint8))
    training, _ = load_pairs("div2k", (4,), 8, 10, hr="photos", lr="inputs")
    assert not any(pair.lr[4].any() for pair in training)


def test_a_digest_follows_the_contents_and_not_the_path():
    save_image("d/HR/a.png", make_texture(32, 32))
    save_image("d/LR/a.png", make_texture(8, 8))
    shutil.copytree("d", "copy")
    assert load_by_name("d")["HR/a.png"].digest == load_by_name("copy")["HR/a.png"].digest
    save_image("copy/LR/a.png", make_texture(8, 8, 1))
    assert load_by_name("d")["HR/a.png"].digest != load_by_name("copy")["HR/a.png"].digest


@pytest.mark.parametrize("suffix", ["bin", "json"])
def test_a_truncated_cache_file_is_rebuilt(suffix, photos):
    load_by_name(photos)
    for path in get_cache_directory().rglob(f"*.{suffix}"):
        os.truncate(path, path.stat().st_size // 2)
    assert np.array_equal(load_by_name(photos)["3.png"].hr, make_texture(72, 80, 3))


@pytest.mark.parametrize(
    ("error", "message"), [(MemoryError(), "not enough memory"), (EusrError("denied"), "denied")]
)
def test_a_transient_error_is_not_cached(error, message, photos):
    with (
        mock.patch.object(decoding, "read_rgb", side_effect=error),
        pytest.raises(EusrError, match=message),
    ):
        load_by_name(photos)
    assert len(load_by_name(photos)) == 4


def test_16_bit_files_keep_their_values_beside_8_bit_ones():
    dim = np.random.default_rng(0).integers(0, 600, (40, 40, 3), np.uint16)
    dim[0, 0] = 65535
    save_image("d/a.png", make_texture(33, 33))  # An odd number of bytes precedes b.tif.
    tifffile.imwrite("d/b.tif", dim)
    for _ in ("cache miss", "cache hit"):
        pairs = load_by_name("d", (1, 4))
        assert pairs["a.png"].hr.dtype == np.uint8
        assert np.array_equal(pairs["b.tif"].hr, dim)
        assert np.array_equal(pairs["b.tif"].lr[1], dim)
        assert np.array_equal(pairs["b.tif"].lr[4], downsample_bicubic(dim, 4))


@pytest.mark.parametrize("is_existing", [False, True])
def test_only_the_owner_can_read_the_cache(is_existing, photos):
    directory = get_cache_directory() / "decoded"
    if is_existing:
        directory.mkdir(0o755, parents=True)
    load_by_name(photos)
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in directory.rglob("*.bin")} == {0o600}
