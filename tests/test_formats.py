"""Unusual files of each format are decoded correctly or rejected, and large ones are encoded."""

import struct
from pathlib import Path

import imagecodecs
import numpy as np
import psutil
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin
from support import get_max_abs_error, make_texture, read_pixels, save_image

from eusr_tf import EusrError, read_image, write_image
from eusr_tf.images import memory
from eusr_tf.images.reading import read_rgb

U = "upscale --model=bicubic"
JPEG_OPTIONS = [{}, {"progressive": True}, {"restart_marker_blocks": 1}]


@pytest.mark.parametrize("options", JPEG_OPTIONS)
def test_jpeg_without_end_marker_is_read(options):
    path = save_image("a.jpg", make_texture(40, 40), dpi=(300, 300), **options)
    expected = read_pixels(path)
    path.write_bytes(path.read_bytes()[:-2])
    assert np.array_equal(read_image(path), expected)
    assert read_image(path).metadata.dpi == (300, 300)


@given(st.sampled_from(JPEG_OPTIONS), st.integers(4, 100))
def test_jpeg_with_truncated_scan_is_rejected(options, missing_bytes):
    path = save_image("a.jpg", make_texture(64, 64), quality=95, **options)
    path.write_bytes(path.read_bytes()[:-missing_bytes])
    with pytest.raises(EusrError, match=r"a\.jpg cannot be read"):
        read_image(path)


def test_jpeg_truncated_at_restart_marker_is_rejected():
    path = save_image("a.jpg", make_texture(64, 64), restart_marker_rows=1)
    path.write_bytes(path.read_bytes().rpartition(b"\xff\xd1")[0])
    with pytest.raises(EusrError, match="truncated"):
        read_image(path)


def test_png_with_large_text_and_profile_is_read():
    text, profile = PngImagePlugin.PngInfo(), imagecodecs.cms_profile("srgb") + bytes(2**21)
    text.add_text("workflow", "x" * 2**21, zip=True)
    image = read_image(save_image("a.png", make_texture(8, 8), pnginfo=text, icc_profile=profile))
    assert np.array_equal(image, make_texture(8, 8))
    assert image.metadata.icc == profile


@pytest.mark.parametrize("compression", ["webp", "lerc", "jpegxl", "jpeg2000", "png", "zstd"])
def test_tiff_compressions_are_decoded(compression):
    tifffile.imwrite("a.tif", make_texture(16, 16), compression=compression)
    assert np.array_equal(read_image("a.tif"), tifffile.imread("a.tif"))
    assert get_max_abs_error(read_image("a.tif"), make_texture(16, 16)) < 30


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_signed_tiff_is_rejected(dtype):
    tifffile.imwrite("a.tif", np.arange(-8, 8, dtype=dtype).reshape(4, 4))
    with pytest.raises(EusrError, match="is not unsigned"):
        read_image("a.tif")


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(
    "options", [{"imagej": True, "truncate": True}, {"truncate": True}, {"volumetric": True}]
)
def test_tiff_stack_under_one_directory_is_rejected(options, dtype):
    tifffile.imwrite("a.tif", np.zeros((5, 8, 8), dtype), **options)
    assert len(tifffile.TiffFile("a.tif").pages) == 1
    with pytest.raises(EusrError, match="has 5 frames"):
        read_image("a.tif")


def test_single_imagej_image_is_read():
    tifffile.imwrite("a.tif", make_texture(8, 8), imagej=True)
    assert np.array_equal(read_image("a.tif"), make_texture(8, 8))


@pytest.mark.parametrize("suffix", [".tga", ".dds", ".webp"])
def test_textures_keep_format_and_colors_under_zero_alpha(suffix):
    pixels = np.dstack([make_texture(8, 8), np.tri(8, dtype=np.uint8) * 255])
    write_image(f"a{suffix}", pixels)
    assert Image.open(f"a{suffix}").format == suffix[1:].upper()
    assert np.array_equal(read_pixels(f"a{suffix}"), pixels)
    assert np.array_equal(read_image(f"a{suffix}"), pixels)


def test_compressed_textures_are_upscaled_in_their_format(eusr):
    pixels = np.full((8, 8, 4), (255, 0, 255, 136), np.uint8)
    save_image("in/a.tga", pixels, compression="tga_rle")
    save_image("in/b.dds", pixels, pixel_format="DXT3")
    eusr(f"{U} in")
    for name in ("in/a_x4.tga", "in/b_x4.dds"):
        assert np.array_equal(read_pixels(name), np.full((32, 32, 4), pixels[0, 0]))
    assert Path("in/a_x4.tga").read_bytes().endswith(b"TRUEVISION-XFILE.\0")


@pytest.mark.parametrize(
    ("offset", "value", "message", "status"),
    [
        (28, 4, "its mipmaps", 0),
        (112, 0xFE00, "cube map", 2),
        (140, 6, "texture array", 2),
        (128, 95, "BC6H", 2),
    ],
)
def test_dds_content_beyond_one_image_is_reported(offset, value, message, status, eusr):
    content = bytearray(save_image("a.dds", make_texture(8, 8), pixel_format="BC3").read_bytes())
    struct.pack_into("<I", content, offset, value)
    Path("a.dds").write_bytes(content)
    assert message in eusr(f"{U} a.dds", status=status)


def test_large_detailed_image_is_encoded_as_lossy_webp():
    noise = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), np.uint8)
    # This size overflows the first partition with libwebp's methods 0 and 1.
    write_image("a.webp", Image.fromarray(noise).resize((5760, 3240)), quality=95)
    assert Image.open("a.webp").size == (5760, 3240)


def test_16_bit_files_keep_their_depth_on_request():
    pixels = np.array([[[0, 30001, 65535, 65535], [0, 30001, 65535, 21845]]], np.uint16)
    write_image("a.png", pixels)
    # At an alpha of one third, a value v becomes 65535 - (65535 - v) / 3.
    expected = [[[0, 30001, 65535], [43690, 53690, 65535]]]
    assert read_rgb(Path("a.png"), keep_depth=True).tolist() == expected
    assert read_rgb(Path("a.png")).dtype == np.uint8
    assert read_rgb(save_image("b.png", make_texture(4, 4)), keep_depth=True).dtype == np.uint8


@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [
        ("0::/job/step", "job/memory.max"),
        ("4:memory:/job/step", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_memory_check_honors_ancestor_cgroup_and_survives_swap_error(
    membership, limit_file, monkeypatch
):
    def raise_error():
        raise RuntimeError("PdhAddEnglishCounterW failed")

    Path("cgroup").write_text(f"9:name=systemd:/\n{membership}\n")
    Path(limit_file).with_name("step").mkdir(parents=True)
    Path(limit_file).with_name("step").joinpath("memory.max").write_text("max\n")
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIPS", Path("cgroup"))
    monkeypatch.setattr(memory, "_CGROUP_ROOT", Path())
    monkeypatch.setattr(psutil, "swap_memory", raise_error)
    memory.check_memory(3 * 10**8, "The task", "")
    Path(limit_file).write_text(f"{psutil.Process().memory_info().rss + 10**8}\n")
    with pytest.raises(EusrError, match=r"needs about 0\.3 GB of memory, and 0\.1 GB is free"):
        memory.check_memory(3 * 10**8, "The task", "")
