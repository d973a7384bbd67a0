"""Metadata is kept, dropped for privacy, or reported as lost."""

import io
import os
import pickle
import struct
import zlib
from pathlib import Path
from xml.etree import ElementTree

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageCms, IptcImagePlugin, PngImagePlugin
from PIL.ExifTags import IFD, Base
from PIL.TiffImagePlugin import IFDRational
from support import get_max_abs_error, make_texture, read_pixels, save_image

from eusr_tf import load, read_image, write_image
from eusr_tf.images.reading import read_rgb

U = "upscale --model=bicubic"
TAGGED_SUFFIXES = [".jpg", ".png", ".webp", ".tif", ".avif"]
NAME = "© Jürgen 山田"
XMP = f"""<x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:p="http://ns.adobe.com/photoshop/1.0/" p:Credit="Agency" p:City="SECRET"
 xmlns:aux="http://ns.adobe.com/exif/1.0/aux/" aux:SerialNumber="SECRET"
 xmlns:exif="http://ns.adobe.com/exif/1.0/" xmlns:dc="http://purl.org/dc/elements/1.1/">
<exif:GPSLatitude>SECRET</exif:GPSLatitude>
<dc:creator><rdf:Seq><rdf:li>{NAME}</rdf:li></rdf:Seq></dc:creator>
</rdf:Description></rdf:RDF></x:xmpmeta>""".encode()


def read_srgb_color(path):
    """Return the color of the flat image at `path`, converted by its ICC profile."""
    with Image.open(path) as image:
        profile = io.BytesIO(image.info["icc_profile"])
        shown = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"))
    return shown.getpixel((1, 1))


def read_xmp_text(path):
    with Image.open(path) as image:
        return "".join(ElementTree.fromstring(image.info["xmp"]).itertext())


def write_png_with_chunk(path, image, chunk_type, data):
    content = imagecodecs.png_encode(image)
    chunk = len(data).to_bytes(4) + chunk_type + data + zlib.crc32(chunk_type + data).to_bytes(4)
    Path(path).write_bytes(content[:33] + chunk + content[33:])


@pytest.mark.parametrize("suffix", TAGGED_SUFFIXES)
def test_unicode_attribution_is_kept_and_owner_identifiers_are_dropped(suffix, eusr):
    exif = Image.Exif()
    exif[Base.Artist], exif[Base.XPTitle] = NAME.encode(), "Title".encode("utf-16le")
    exif[Base.HostComputer] = exif[0xC000] = "SECRET"
    private = Base.CameraOwnerName, Base.BodySerialNumber, Base.LensSerialNumber, Base.ImageUniqueID
    exif[IFD.Exif] = dict.fromkeys((*private, 0xEEEE), "SECRET")
    save_image("SECRET/a.jpg", make_texture(8, 8), exif=exif, xmp=XMP)
    eusr(f"{U} SECRET/a.jpg --output=b{suffix}")
    tags = Image.open(f"b{suffix}").getexif()
    assert tags[Base.Artist].encode("latin-1").decode() == NAME
    assert tags[Base.XPTitle].decode("utf-16le") == "Title"
    assert NAME in read_xmp_text(f"b{suffix}") and "Agency" in read_xmp_text(f"b{suffix}")
    assert b"SECRET" not in Path(f"b{suffix}").read_bytes()

    eusr(f"{U} b{suffix} --output=c.png")  # It is read from each format, too.
    assert NAME in read_xmp_text("c.png")
    assert Image.open("c.png").getexif()[Base.Artist] == tags[Base.Artist]


@pytest.mark.parametrize("suffix", TAGGED_SUFFIXES)
def test_iptc_attribution_and_comments_are_kept_and_location_is_dropped(suffix, eusr):
    fields = {80: "Jürgen".encode("cp1252"), 116: b"CC BY 4.0", 90: b"SECRET"}
    iptc = b"".join(bytes([28, 2, n, 0, len(text)]) + text for n, text in fields.items())
    block = b"Photoshop 3.0\08BIM\x04\x04\0\0" + len(iptc).to_bytes(4) + iptc + b"\0"
    extra = b"\xff\xed" + (len(block) + 2).to_bytes(2) + block
    save_image("a.jpg", make_texture(8, 8), extra=extra, comment="A caption")
    eusr(f"{U} a.jpg --output=b{suffix}")
    eusr(f"{U} b{suffix} --output=c.jpg")
    assert all(text in read_xmp_text("c.jpg") for text in ("Jürgen", "CC BY 4.0", "A caption"))
    assert b"SECRET" not in Path(f"b{suffix}").read_bytes()
    if suffix in (".jpg", ".tif"):
        for path in (f"b{suffix}", "c.jpg"):
            assert IptcImagePlugin.getiptcinfo(Image.open(path))[2, 80].decode() == "Jürgen"


def test_png_text_is_kept_and_its_loss_in_bmp_is_reported(eusr):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("Author", f"<{NAME}>")
    text.add_text("parameters", "SECRET")
    save_image("a.png", make_texture(8, 8), pnginfo=text)
    eusr(f"{U} a.png")
    assert Image.open("a_x4.png").text["Author"] == f"<{NAME}>"
    assert b"SECRET" not in Path("a_x4.png").read_bytes()
    eusr(f"{U} a.png --format=jpeg")
    assert f"<{NAME}>" in read_xmp_text("a_x4.jpg")
    assert "attribution" in eusr(f"{U} a.png --format=bmp")


def test_corrupt_or_oversized_tags_are_reported_without_failure(eusr):
    save_image("a.jpg", make_texture(8, 8), xmp=XMP[:-30], exif=b"Exif\0\0MM\0*\xff\xff\xff\xff")
    assert "corrupt XMP" in eusr(f"{U} a.jpg")
    exif = Image.Exif()
    exif[Base.ImageDescription] = "long " * 20_000
    save_image("b.png", make_texture(8, 8), exif=exif)
    assert "do not fit" in eusr(f"{U} b.png --format=jpeg")
    assert "Already done" in eusr(f"{U} b.png --format=jpeg")


@pytest.mark.parametrize("suffix", TAGGED_SUFFIXES)
def test_adobe_rgb_specified_by_exif_keeps_its_colors(suffix, eusr):
    exif = Image.Exif()
    exif[IFD.Exif] = {Base.ColorSpace: 0xFFFF, IFD.Interop: {1: "R03"}}
    save_image("a.jpg", np.full((8, 8, 3), (128, 60, 200), np.uint8), exif=exif, quality=100)
    eusr(f"{U} a.jpg --output=b{suffix}")
    # By Adobe's matrix: red is 1.398 R - 0.398 G and blue is 1.043 B - 0.043 G, in linear light.
    assert get_max_abs_error(read_srgb_color(f"b{suffix}"), (147, 57, 205)) <= 3


def test_png_gamma_becomes_profile_in_jpeg(eusr):
    write_png_with_chunk("a.png", np.full((8, 8, 3), 55, np.uint8), b"gAMA", (100_000).to_bytes(4))
    eusr(f"{U} a.png --format=jpeg")
    assert (
        get_max_abs_error(read_srgb_color("a_x4.jpg"), 128) <= 1
    )  # sRGB's 128 is 21.6% of the light.


def test_hdr_is_kept_in_png_and_its_loss_is_reported_elsewhere(eusr):
    # In PQ, 0.4403 is 50 cd/m2: a quarter of the reference white, which sRGB shows as 136.
    image = np.full((16, 16, 3), round(0.4403 * 65535), np.uint16)
    write_png_with_chunk("a.png", image, b"cICP", bytes([9, 16, 0, 1]))
    assert "HDR" not in eusr(f"{U} a.png")
    assert b"cICP\x09\x10" in Path("a_x4.png").read_bytes()
    assert "HDR" in eusr(f"{U} a.png --format=jpeg")
    assert get_max_abs_error(read_srgb_color("a_x4.jpg"), 136) <= 2

    colors = {"color_primaries": 9, "transfer_characteristics": 16, "matrix_coefficients": 9}
    pillow_heif.from_bytes("RGB;16", (16, 16), image.tobytes()).save("b.heic", **colors)
    Path("c.avif").write_bytes(
        imagecodecs.avif_encode(image >> 6, 90, bitspersample=10, primaries=9, transfer=16)
    )
    eusr(f"{U} b.heic c.avif")
    for name in ("b_x4.png", "c_x4.png"):
        assert b"cICP\x09\x10" in Path(name).read_bytes()
        assert get_max_abs_error(imagecodecs.png_decode(Path(name).read_bytes()), image[0, 0]) < 200


def test_gain_map_loss_is_reported(eusr):
    first = Image.fromarray(make_texture(16, 16))
    xmp = b'<a xmlns:hdrgm="http://ns.adobe.com/hdr-gain-map/1.0/" hdrgm:Version="1.0"/>'
    first.save("a.jpg", "MPO", save_all=True, append_images=[first.reduce(2)], xmp=xmp)
    assert "gain map" in eusr(f"{U} a.jpg")
    assert b"hdrgm" not in Path("a_x4.jpg").read_bytes()


def test_lab_becomes_rgb_without_its_profile(eusr):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
    Image.new("RGB", (8, 8), (200, 90, 40)).convert("LAB").save("a.tif", icc_profile=profile)
    eusr(f"{U} a.tif")
    assert "icc_profile" not in Image.open("a_x4.tif").info
    assert get_max_abs_error(read_pixels("a_x4.tif"), (200, 90, 40)) <= 2


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_infrared_band_is_not_alpha(dtype, eusr):
    image = np.full((8, 8, 4), (100, 150, 200, 3), dtype)
    tifffile.imwrite("a.tif", image, photometric="rgb", extrasamples=["unspecified"])
    assert "extra band" in eusr(f"{U} a.tif")
    assert np.array_equal(tifffile.imread("a_x4.tif"), np.full((32, 32, 3), (100, 150, 200)))


@pytest.mark.parametrize("raster_type", [1, 2], ids=["area", "point"])
@pytest.mark.parametrize("by_matrix", [False, True])
def test_geotiff_keeps_its_bounds_and_mask(raster_type, by_matrix, eusr):
    def read_bounds(path):
        page = tifffile.TiffFile(path).pages[0]
        corners = np.array([[0, 0], page.shape[1::-1]]) - (raster_type - 1) / 2
        if by_matrix:
            matrix = np.reshape(page.tags[34264].value, (4, 4))
            return corners @ matrix[:2, :2].T + matrix[:2, 3]
        tie, step = page.tags[33922].value, page.tags[33550].value
        return (corners - tie[:2]) * (step[0], -step[1]) + tie[3:5]

    position_tags = (
        [(34264, "d", 16, (10, 1, 0, 5e5, 2, -10, 0, 4e6, 0, 0, 0, 0, 0, 0, 0, 1))]
        if by_matrix
        else [(33550, "d", 3, (10, 10, 0)), (33922, "d", 6, (1, 2, 0, 5e5, 4e6, 0))]
    )
    keys = (34735, "H", 8, (1, 1, 0, 1, 1025, 0, 1, raster_type))
    with tifffile.TiffWriter("a.tif") as file:
        file.write(make_texture(16, 24), extratags=[*position_tags, keys], metadata=None)
        file.write(np.tri(16, 24, dtype=bool), subfiletype=4, photometric="mask", metadata=None)
    eusr(f"{U} a.tif")
    assert np.allclose(read_bounds("a_x4.tif"), read_bounds("a.tif"), rtol=0, atol=1e-6)
    assert (read_pixels("a_x4.tif")[-1, 0, 3], read_pixels("a_x4.tif")[0, -1, 3]) == (255, 0)
    assert "georeference" in eusr(f"{U} a.tif --format=png")


@pytest.mark.parametrize("orientation", [1, 2, 6, 7])
@pytest.mark.parametrize(("suffix", "result"), [(".heic", ".jpg"), (".avif", ".avif")])
def test_heic_and_avif_keep_orientation_profile_and_date(suffix, result, orientation, eusr):
    stored = make_texture(32, 48)[..., :1].repeat(3, 2)  # Both formats blur color.
    profile = imagecodecs.cms_profile("adobergb")
    exif = Image.Exif()
    exif[Base.Orientation] = orientation
    exif[IFD.Exif] = {Base.DateTimeOriginal: "2020:01:02 03:04:05"}
    options = {"exif": exif.tobytes(), "icc_profile": profile, "quality": 95}
    if suffix == ".heic":
        pillow_heif.encode("RGB", (48, 32), stored.tobytes(), "a.heic", **options)
    else:
        save_image("a.avif", stored, **options)
    eusr(f"{U} a{suffix} --scale=1 --dpi=300")
    shown = {1: stored, 2: stored[:, ::-1], 6: np.rot90(stored, -1), 7: np.rot90(stored)[:, ::-1]}
    with Image.open(f"a_x1{result}") as image:
        assert np.abs(np.asarray(image, float) - shown[orientation]).mean() < 3
        assert image.info["icc_profile"] == profile
        tags = image.getexif()
    assert tags.get(Base.Orientation, 1) == 1
    assert tags[Base.XResolution] == 300
    assert tags.get_ifd(IFD.Exif)[Base.DateTimeOriginal] == "2020:01:02 03:04:05"


def test_display_p3_specified_by_cicp_keeps_its_colors(eusr):
    image = np.full((16, 16, 3), (200, 100, 50), np.uint8)
    Path("a.avif").write_bytes(imagecodecs.avif_encode(image, 100, primaries=12, transfer=13))
    eusr(f"{U} a.avif --format=png")
    # From linear P3, sRGB's red is 1.225 R - 0.225 G, and its green is 1.042 G - 0.042 R.
    assert get_max_abs_error(read_srgb_color("a_x4.png")[:2], (215, 92)) <= 2


@pytest.mark.parametrize("suffix", [*TAGGED_SUFFIXES, ".bmp", ".tga", ".dds"])
@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "CMYK"])
def test_every_mode_is_written_to_every_format(mode, suffix):
    write_image(f"a{suffix}", Image.new("RGB", (70, 70), (90, 90, 90)).convert(mode))
    assert get_max_abs_error(read_rgb(f"a{suffix}"), 90) <= 1


def test_heic_with_alpha_becomes_png(eusr):
    pillow_heif.from_pillow(Image.new("RGBA", (17, 15), (9, 99, 199, 0))).save("a.heic")
    eusr(f"{U} a.heic")
    assert read_pixels("a_x4.png").shape == (60, 68, 4)


@pytest.mark.parametrize("command", [U, "preview --model=bicubic"])
def test_output_permissions_are_limited_by_source(command, eusr):
    os.chmod(save_image("a.png", make_texture(8, 8)), 0o400)
    eusr(f"{command} a.png --output=b.png")
    write_image("c.png", load("bicubic")(read_image("a.png")))
    assert [os.stat(name).st_mode & 0o777 for name in ("b.png", "c.png")] == [0o600, 0o600]


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_pickled_image_keeps_its_profile(protocol):
    profile = imagecodecs.cms_profile("adobergb")
    image = read_image(save_image("a.png", make_texture(8, 8), icc_profile=profile))
    write_image("b.png", pickle.loads(pickle.dumps(image, protocol)))
    assert Image.open("b.png").info["icc_profile"] == profile
    assert np.array_equal(read_pixels("b.png"), image)


def test_non_square_pixels_keep_aspect_ratio_at_another_dpi(eusr):
    write_png_with_chunk("a.png", make_texture(8, 8), b"pHYs", struct.pack(">IIB", 8000, 4000, 1))
    eusr(f"{U} a.png --dpi=300")
    assert Image.open("a_x4.png").info["dpi"] == pytest.approx((300, 150), abs=0.02)


def read_exif_types(content):
    """Return the TIFF type of each tag in the EXIF IFD of the JPEG `content`."""
    tiff = io.BytesIO(content.partition(b"Exif\0\0")[2])
    order = "<" if tiff.read(2) == b"II" else ">"

    def read_entries(offset):
        tiff.seek(offset)
        (count,) = struct.unpack(f"{order}H", tiff.read(2))
        entries = struct.iter_unpack(f"{order}HHII", tiff.read(12 * count))
        return {tag: (tag_type, value) for tag, tag_type, _, value in entries}

    return {tag: entry[0] for tag, entry in read_entries(read_entries(8)[IFD.Exif][1]).items()}


@pytest.mark.parametrize(("endian", "encoding"), [("<", "utf-16le"), (">", "utf-16be")])
def test_exif_keeps_standard_types_and_byte_order(endian, encoding, eusr):
    comment = b"UNICODE\0" + NAME.encode(encoding)
    values = {
        Base.ExposureBiasValue: IFDRational(1, 3),
        Base.ShutterSpeedValue: IFDRational(7, 1),
        Base.BrightnessValue: IFDRational(-1, 2),
        Base.UserComment: comment,
        Base.FNumber: IFDRational(28, 10),
    }
    exif = Image.Exif()
    exif.endian, exif[IFD.Exif] = endian, values
    save_image("a.jpg", make_texture(8, 8), exif=exif)
    eusr(f"{U} a.jpg")
    types = read_exif_types(Path("a_x4.jpg").read_bytes())
    assert [types[tag] for tag in values] == [10, 10, 10, 7, 5]  # From the EXIF standard.
    output_tags = Image.open("a_x4.jpg").getexif()
    assert (output_tags.endian, output_tags.get_ifd(IFD.Exif)) == (endian, values)
    assert "Already done" in eusr(f"{U} a.jpg")


def test_dpi_is_read_only_if_file_specifies_unit():
    def read_dpi(path):
        return read_image(path).metadata.dpi

    exif = Image.Exif()
    exif[Base.Model] = "Box Brownie"
    assert read_dpi(save_image("a.jpg", make_texture(8, 8), exif=exif)) is None
    exif[Base.XResolution], exif[Base.YResolution] = 300, 150
    assert read_dpi(save_image("a.jpg", make_texture(8, 8), exif=exif)) == (300, 150)
    exif[Base.ResolutionUnit] = 1
    assert read_dpi(save_image("a.jpg", make_texture(8, 8), exif=exif)) is None
    for dtype in (np.uint8, np.uint16):
        for unit, expected in {"none": None, "inch": (100, 50), "centimeter": (254, 127)}.items():
            pixels = np.zeros((4, 4), dtype)
            tifffile.imwrite("a.tif", pixels, resolution=(100, 50), resolutionunit=unit)
            assert read_dpi("a.tif") == expected


def test_icc_profiles_of_jpeg_2000_and_bmp_are_kept(eusr):
    profile, pixels = imagecodecs.cms_profile("adobergb"), make_texture(8, 8)
    content = save_image("a.jp2", pixels).read_bytes()
    header_offset, box_offset = content.index(b"jp2h") - 4, content.index(b"colr") - 4
    box = (11 + len(profile)).to_bytes(4) + b"colr\2\0\0" + profile
    content = bytearray(content[:box_offset] + box + content[box_offset + 15 :])
    (header_length,) = struct.unpack_from(">I", content, header_offset)
    struct.pack_into(">I", content, header_offset, header_length + len(box) - 15)
    Path("a.jp2").write_bytes(content)

    rows = pixels[::-1, :, ::-1].tobytes()
    header = struct.pack("<IiiHH40x4s48x", 124, 8, 8, 1, 24, b"DEBM")
    header += struct.pack("<4I", 4, 124 + len(rows), len(profile), 0)
    Path("b.bmp").write_bytes(struct.pack("<2s8xI", b"BM", 138) + header + rows + profile)

    eusr(f"{U} a.jp2 b.bmp --scale=1")
    for name in ("a_x1.png", "b_x1.png"):
        assert Image.open(name).info["icc_profile"] == profile
        assert np.array_equal(read_pixels(name), pixels)


def test_heic_with_profile_and_cicp_keeps_hdr(eusr):
    image = pillow_heif.from_bytes("RGB;16", (16, 16), np.full((16, 16, 3), 30000, "u2").tobytes())
    profile = imagecodecs.cms_profile("adobergb")
    # libheif writes only one colr box, so a mastering display box is overwritten with the second.
    display = dict.fromkeys(["display_primaries_x", "display_primaries_y"], (1, 1, 1))
    display |= dict.fromkeys(["white_point_x", "white_point_y"], 1)
    display |= {"max_display_mastering_luminance": 2, "min_display_mastering_luminance": 1}
    image.save("a.heic", icc_profile=profile, mastering_display_colour_volume=display)
    before, _, after = Path("a.heic").read_bytes().partition(b"mdcv")
    Path("a.heic").write_bytes(before + b"colrnclx\0\x09\0\x10\0\x09\x80" + after[11:])
    eusr(f"{U} a.heic")
    assert b"cICP\x09\x10" in Path("a_x4.png").read_bytes()
    assert Image.open("a_x4.png").info["icc_profile"] == profile
