import io
import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps
from PIL.ExifTags import GPS, IFD, Base
from support import get_max_abs_error, make_texture, read_pixels, save_image

from eusr_tf import EusrError, load, read_image, write_image
from eusr_tf.images.provenance import has_output_marker
from eusr_tf.images.reading import read_header, read_rgb


@given(
    st.sampled_from([".png", ".tif"]),
    st.sampled_from([np.uint8, np.uint16]),
    st.integers(1, 4),
    st.integers(1, 9),
    st.integers(1, 9),
)
def test_lossless_formats_round_trip_every_mode_and_depth(suffix, dtype, channels, height, width):
    shape = (height, width, channels) if channels > 1 else (height, width)
    image = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    write_image(f"a{suffix}", image)
    decoded = read_image(f"a{suffix}")
    assert decoded.dtype == dtype
    assert np.array_equal(decoded, image)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once(suffix, orientation):
    exif = Image.Exif()
    exif[Base.Orientation] = orientation
    path = save_image(f"a{suffix}", make_texture(12, 20), exif=exif)
    with path.open("rb") as file:
        shown = np.asarray(ImageOps.exif_transpose(Image.open(file)))
    assert np.array_equal(read_image(path), shown)
    assert (read_header(path).height, read_header(path).width) == shown.shape[:2]
    write_image("b.png", read_image(path))
    assert np.array_equal(ImageOps.exif_transpose(Image.open("b.png")), shown)


def test_planar_16_bit_tiff_applies_orientation():
    image = make_texture(6, 9).astype(np.uint16) * 257
    tifffile.imwrite(
        "a.tif",
        np.moveaxis(image, -1, 0),
        photometric="rgb",
        planarconfig="separate",
        extratags=[(274, "H", 1, 6)],
    )
    assert np.array_equal(read_image("a.tif"), np.rot90(image, -1))


def test_read_rgb_is_independent_of_file_encoding():
    gray = make_texture(10, 12)[..., 0]
    rgb = np.dstack([gray] * 3)
    Path("deep_rgb.png").write_bytes(imagecodecs.png_encode(rgb.astype(np.uint16) * 257))
    tifffile.imwrite("float.tif", gray.astype(np.float32) / 255)
    save_image("gray.png", gray)
    save_image("deep_gray.png", gray.astype(np.uint16) * 257)
    save_image("opaque.PNG", np.dstack([rgb, np.full_like(gray, 255)]))
    save_image("misnamed.jpg", rgb, format="PNG")
    Image.fromarray(gray).convert("P").save("palette.png")
    Image.fromarray(rgb).convert("CMYK").save("cmyk.tif")
    assert [
        path.name for path in Path().glob("[a-z]*") if not np.array_equal(read_rgb(path), rgb)
    ] == []


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_profile_date_camera_and_dpi_are_kept_and_location_is_dropped(suffix):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif = Image.Exif()
    exif[Base.Model] = "Box Brownie"
    exif[IFD.Exif] = {
        Base.DateTimeOriginal: "2020:01:02 03:04:05",
        Base.MakerNote: b"SECRET LOCATION",
    }
    exif[IFD.GPSInfo] = {GPS.GPSMapDatum: "SECRET LOCATION"}
    upscaled = load("bicubic")(
        read_image(
            save_image(
                "a.jpg",
                make_texture(8, 8),
                exif=exif,
                icc_profile=profile,
                dpi=(75, 75),
                xmp=b"SECRET LOCATION",
            )
        )
    )
    write_image(f"b{suffix}", upscaled)
    with Image.open(f"b{suffix}") as result:
        assert result.info["icc_profile"] == profile
        assert result.getexif()[Base.Model] == "Box Brownie"
        assert suffix == ".webp" or result.info["dpi"] == pytest.approx((300, 300), abs=0.01)
    content = Path(f"b{suffix}").read_bytes()
    assert b"2020:01:02 03:04:05" in content
    assert b"SECRET" not in content
    write_image("c.jpg", upscaled, keep_location=True)
    assert Image.open("c.jpg").getexif().get_ifd(IFD.GPSInfo)[GPS.GPSMapDatum] == "SECRET LOCATION"


def test_alpha_is_composited_on_white_for_jpeg_with_warning(eusr):
    save_image("a.png", np.zeros((4, 4, 4), np.uint8))
    assert "on white" in eusr("upscale a.png --model=bicubic --output=b.jpg")
    assert get_max_abs_error(read_pixels("b.jpg"), 255) <= 1


def test_mpo_with_second_image_is_one_frame():
    first = Image.fromarray(make_texture(16, 16))
    first.save("a.jpg", "MPO", save_all=True, append_images=[first.resize((8, 8))])
    assert read_image("a.jpg").shape == (16, 16, 3)


@pytest.mark.parametrize("suffix", [".gif", ".png", ".webp", ".tif"])
def test_multiple_frames_are_rejected(suffix):
    frames = [Image.fromarray(make_texture(8, 8, seed)) for seed in range(3)]
    frames[0].save(f"a{suffix}", save_all=True, append_images=frames[1:])
    with pytest.raises(EusrError, match=f"a{suffix} has 3 frames"):
        read_image(f"a{suffix}")


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".bmp"])
def test_truncated_files_are_rejected(suffix):
    path = save_image(f"a{suffix}", make_texture(64, 64))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(EusrError, match=path.name):
        read_image(path)


@pytest.mark.parametrize(
    ("size", "output", "message"),
    [
        ((11_000, 11_000), "b.png", "megapixels"),
        ((10**5, 10**5), "b.png", "megapixels"),
        ((5000, 9), "b.webp", "WebP does not support"),
    ],
)
def test_oversized_image_is_rejected_from_header(size, output, message, eusr):
    file = io.BytesIO()
    Image.new("L", (1, 1)).save(file, "PNG")
    header = b"IHDR" + struct.pack(">II", *size) + file.getvalue()[24:29]
    Path("a.png").write_bytes(
        file.getvalue()[:12] + header + zlib.crc32(header).to_bytes(4) + file.getvalue()[33:]
    )
    assert message in eusr(f"upscale a.png --output={output}", status=2)


def test_sample_files_keep_their_appearance(data, eusr):
    """At scale 1, any difference comes from reading or writing. Pillow is the reference."""

    def render_image(path):
        image = Image.open(path)
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        oriented = ImageOps.exif_transpose(image).convert("RGBA")
        background = Image.alpha_composite(Image.new("RGBA", oriented.size, "magenta"), oriented)
        return np.asarray(background, float), image.info.get("icc_profile"), image.info.get("gamma")

    printed = eusr(
        "upscale --model=bicubic --scale=1 --recursive --output=out", data / "formats", status=2
    )
    assert printed.count("frames or pages") == 3
    assert "3 files were not upscaled" in printed
    unsupported_by_pillow = {
        "testorig12",
        "hpredict_cmyk",
        "rgb32f_color",
        "tbbn0g04",
        "tbwn0g16",
        "tbbn2c16",
        "tbgn2c16",
    }
    for result in Path("out").glob("*/*"):
        (source,) = (data / "formats" / result.parent.name).glob(
            result.stem.removesuffix("_x1") + ".*"
        )
        if source.stem not in unsupported_by_pillow:
            before, after = render_image(source), render_image(result)
            assert np.abs(before[0] - after[0]).mean() < 3, source  # Some are lossy.
            assert before[1:] == after[1:], source
    assert (
        np.abs(
            read_rgb(data / "formats/jpeg/testorig12.jpg")
            - read_rgb(data / "formats/jpeg/testorig.jpg").astype(int)
        ).mean()
        < 4
    )
    for name in ("tbbn0g04", "tbwn0g16", "tbbn2c16", "tbgn2c16"):
        assert read_pixels(f"out/pngsuite/{name}_x1.png")[0, 0, -1] == 0


@given(st.sampled_from(["L", "RGB", "CMYK"]), st.integers(1, 200), st.integers(1, 30))
def test_jpeg_written_in_strips_equals_single_pass(mode, height, width):
    image = Image.fromarray(make_texture(height, width)).convert(mode)
    image.save("whole.jpg", quality=80, subsampling=0)
    write_image("strips.jpg", image, quality=80)
    assert np.array_equal(read_pixels("strips.jpg"), read_pixels("whole.jpg"))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_png_and_tiff_strips_decode_with_other_libraries(dtype):
    image = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (1500, 700, 3), dtype)
    write_image("a.png", image)
    write_image("a.tif", image)
    assert np.array_equal(imagecodecs.png_decode(Path("a.png").read_bytes()), image)
    assert np.array_equal(imagecodecs.tiff_decode(Path("a.tif").read_bytes()), image)


@pytest.mark.parametrize(
    "suffix", [".jpg", ".png", ".webp", ".tif", ".avif", ".bmp", ".tga", ".dds"]
)
def test_output_marker_is_found_in_every_format(suffix, eusr):
    noise = np.random.default_rng(0).integers(0, 256, (400, 400, 3), np.uint8)
    exif = Image.Exif()
    exif[Base.ImageDescription] = "eusr_tf"
    profile = imagecodecs.cms_profile("srgb") + bytes(300_000)
    user_file = save_image(f"a{suffix}", noise, exif=exif, icc_profile=profile)
    command = f"upscale {user_file} --model=bicubic --scale=1 --output=b{suffix}"
    eusr(command)
    assert has_output_marker(Path(f"b{suffix}"))
    assert not has_output_marker(user_file)
    assert "Already done" in eusr(command)
    Image.open(f"b{suffix}").verify()
    assert read_pixels(f"b{suffix}").shape == noise.shape


def test_12_bits_in_16_are_scaled_by_specified_depth_or_rejected():
    rgb = make_texture(8, 8)
    pixels_12_bit = np.round(rgb * (4095 / 255)).astype(np.uint16)
    tifffile.imwrite("stated.tif", pixels_12_bit, extratags=[(281, "H", 3, [4095] * 3)])
    assert np.array_equal(read_rgb("stated.tif"), rgb)
    tifffile.imwrite("unstated.tif", pixels_12_bit)
    with pytest.raises(EusrError, match=r"unstated\.tif uses only 12 of its 16 bits"):
        read_rgb("unstated.tif")
    tifffile.imwrite("dark.tif", (rgb // 20).astype(np.uint16) * 257)
    assert np.array_equal(read_rgb("dark.tif"), rgb // 20)


@pytest.mark.parametrize("bits", [10, 12])
def test_avif_and_jpeg_2000_keep_their_depth(bits):
    image = np.random.default_rng(0).integers(0, 2**bits, (16, 16, 3), np.uint16)
    Path("a.avif").write_bytes(imagecodecs.avif_encode(image, 100, bitspersample=bits))
    Path("a.jp2").write_bytes(imagecodecs.jpeg2k_encode(image, bitspersample=bits))
    for name in ("a.avif", "a.jp2"):
        assert get_max_abs_error(read_image(name), image * (65535 / (2**bits - 1))) <= 0.5


def test_raw_file_preview_is_rejected():
    with tifffile.TiffWriter("raw.tif") as file:
        file.write(make_texture(6, 8), subfiletype=1, subifds=1)
        file.write(np.zeros((48, 64), np.uint16))
    with pytest.raises(EusrError, match="raw file"):
        read_image("raw.tif")
    with tifffile.TiffWriter("scan.tif") as file:
        file.write(make_texture(6, 8), subfiletype=1)
        file.write(make_texture(48, 64))
    assert np.array_equal(read_image("scan.tif"), make_texture(48, 64))


def test_memory_error_is_not_reported_as_corruption(monkeypatch):
    def raise_memory_error(image, box):
        raise MemoryError

    path = save_image("a.png", make_texture(8, 8))
    monkeypatch.setattr(Image.Image, "crop", raise_memory_error)
    with pytest.raises(MemoryError, match=r"memory to read a\.png"):
        read_rgb(path)


def test_file_objects_are_read_and_written():
    file = io.BytesIO()
    write_image(file, make_texture(8, 8), format="tiff")
    file.seek(0)
    assert np.array_equal(read_image(file), make_texture(8, 8))
    with pytest.raises(EusrError, match="Give a format"):
        write_image(file, make_texture(8, 8))
