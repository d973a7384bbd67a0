"""`load` and the function that it returns: modes, sizes, tiles and threads."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from fake_backend import SmoothingBackend
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import (
    get_max_abs_error,
    make_random_model,
    make_texture,
    read_pixels,
    save_image,
)

import eusr_tf
from eusr_tf.images.resize import resize
from eusr_tf.inference.tiles import split_axis
from eusr_tf.inference.upscaler import Upscaler
from eusr_tf.model_io.model_file import read_model


@pytest.fixture(scope="module")
def upscale():
    return eusr_tf.load()


def write_constant_model(color, path="m.npz"):
    """Write a generator whose output is `color` for every input."""
    model_file = make_random_model(gain=0)
    model_file.weights["x4_last/bias"][:] = color - 255 * np.array([0.4488, 0.4371, 0.4040])
    model_file.write(Path(path))


def test_out_of_range_values_are_clipped():
    write_constant_model([-3, 260, 99.6])
    assert (eusr_tf.load("m.npz", preserve_tone=False)(make_texture(3, 3)) == [0, 255, 100]).all()


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("LA", "png"), ("RGBA", "webp"), ("CMYK", "jpg"), ("CMYK", "tif")],
)
def test_mode_is_preserved(mode, suffix, upscale):
    source = Image.fromarray(
        np.dstack([make_texture(24, 20), make_texture(24, 20, 1)[..., 0]])
    ).convert(mode)
    source.save(f"a.{suffix}", **({} if suffix == "tif" else {"quality": 100, "lossless": True}))
    eusr_tf.write_image(f"b.{suffix}", upscale(eusr_tf.read_image(f"a.{suffix}")))
    with Image.open(f"b.{suffix}") as output:
        assert (output.mode, output.size) == (mode, (80, 96))
        assert np.abs(np.asarray(output.reduce(4), float) - source).mean() < 8


def test_palette_transparency_has_no_dark_fringe(upscale):
    image = Image.new("P", (24, 24), 0)
    image.putpalette([0, 0, 0, 250, 220, 200])
    image.paste(1, (8, 8, 16, 16))
    image.save("a.png", transparency=0)
    output = upscale(eusr_tf.read_image("a.png"))
    assert (output[0, 0, 3], output[48, 48, 3]) == (0, 255)
    assert get_max_abs_error(output[output[..., 3] > 0][:, :3], [250, 220, 200]) <= 3


def test_16_bit_ramp_keeps_precision(upscale):
    ramp = np.tile(np.linspace(20_000, 30_000, 200).astype(np.uint16), (8, 1))
    eusr_tf.write_image("b.png", upscale(eusr_tf.read_image(save_image("a.png", ramp))))
    assert len(np.unique(read_pixels("b.png"))) > 256
    assert get_max_abs_error(read_pixels("b.png")[2::4, 2::4], ramp) < 3 * 257


@given(st.integers(1, 3000), st.floats(1, 8), st.integers(8, 500), st.integers(0, 60))
def test_spans_write_each_pixel_once(length, scale, tile_size, overlap):
    spans = split_axis(length, round(length * scale), tile_size, overlap)
    assert [i for span in spans for i in range(span.write.start, span.write.stop)] == list(
        range(round(length * scale))
    )
    assert all(span.read.stop - span.read.start <= tile_size + 2 * overlap for span in spans)


def test_deeper_network_gets_wider_overlap():
    make_random_model(gain=0.9, blocks=1, filters=8).write(Path("shallow.npz"))
    make_random_model(gain=0.9, blocks=12, filters=8).write(Path("deep.npz"))
    deep, lr = eusr_tf.load("deep.npz", tile=32), make_texture(40, 120)
    assert deep.network.overlap > eusr_tf.load("shallow.npz").network.overlap
    assert get_max_abs_error(deep(lr), dataclasses.replace(deep, tile=None)(lr)) <= 1


@pytest.mark.parametrize("scale", [1, 1.5, 3])
def test_smaller_scale_resamples_x4_output(scale, upscale):
    lr = make_texture(40, 50)
    output = dataclasses.replace(upscale, scale=scale, tile=16)(lr)
    assert get_max_abs_error(output, resize(upscale(lr), (int(40 * scale), int(50 * scale)))) <= 2


def test_scale_selects_smallest_sufficient_branch():
    make_random_model(scales=(2, 4)).write(Path("m.npz"))
    assert [eusr_tf.load("m.npz", scale=scale).network.scale for scale in (1.5, 2, 3)] == [2, 2, 4]


def test_self_ensemble_commutes_with_rotation(upscale):
    ensemble, lr = dataclasses.replace(upscale, self_ensemble=True), make_texture(9, 14)
    assert (
        get_max_abs_error(np.rot90(ensemble(lr)), ensemble(np.rot90(lr)))
        <= 1
        < get_max_abs_error(np.rot90(upscale(lr)), upscale(np.rot90(lr)))
    )


def test_perception_blends_run_with_initial_weights():
    write_constant_model([100] * 3, "run/start.npz")
    write_constant_model([200] * 3, "run/generator.npz")
    assert [
        eusr_tf.load("run", perception=p, preserve_tone=False)(make_texture(1, 1))[0, 0, 0]
        for p in (0, 0.25, 1)
    ] == [
        100,
        125,
        200,
    ]


@pytest.mark.parametrize(
    ("model", "end"), [(None, "pcl"), ("psnr", "pcl"), ("pcl", "pcl"), ("Sharp", "sharp")]
)
def test_perception_interpolates_bundled_models(model, end):
    from eusr_tf.model_io.loading import load_model_file

    for fraction, name in ((0, "psnr"), (1, end)):
        assert np.array_equal(
            load_model_file(model, fraction).weights["first/kernel"],
            read_model(name).weights["first/kernel"],
        )


@given(st.integers(1, 60), st.integers(1, 60), st.floats(1, 16), st.sampled_from([None, 8, 21]))
def test_tiled_bicubic_equals_resize(height, width, scale, tile):
    lr = make_texture(height, width)
    output = Upscaler(None, scale, tile=tile)(lr)
    assert np.array_equal(output, resize(lr, output.shape[:2]))
    assert get_max_abs_error(output.shape[:2], (height * scale, width * scale)) <= 0.5


@given(
    st.floats(1, 5),
    st.floats(0, 1) | st.just("auto"),
    st.sampled_from([1, 3, 4]),
    st.integers(16, 30),
)
def test_tiled_output_matches_untiled(scale, denoise, channels, tile):
    lr = np.dstack([make_texture(35, 41), np.tri(35, 41, dtype=np.uint8) * 255])[..., :channels]
    upscaler = Upscaler(SmoothingBackend(), scale, denoise=denoise, preserve_tone=True)
    untiled, tiled = (dataclasses.replace(upscaler, tile=size)(lr) for size in (999, tile))
    visible = untiled[..., 3] > 0 if channels == 4 else slice(None)
    assert get_max_abs_error(untiled[visible], tiled[visible]) <= 1


@given(st.integers(1, 20), st.sampled_from([1.5, 2, 4]), st.booleans(), st.sampled_from([None, 8]))
def test_wrap_matches_center_of_repeated_texture(half_height, scale, has_network, tile):
    lr = np.dstack(
        [make_texture(2 * half_height, 22), np.tri(2 * half_height, 22, 9, np.uint8) * 255]
    )
    upscaler = Upscaler(SmoothingBackend() if has_network else None, scale, preserve_tone=True)
    output = dataclasses.replace(upscaler, wrap=True, tile=tile)(lr)
    copies = 2 * (12 // half_height) + 3
    repeated = upscaler(np.tile(lr, (copies, 3, 1)))
    expected = np.split(np.split(repeated, copies)[copies // 2], 3, axis=1)[1]
    visible = expected[..., 3] > 0
    assert get_max_abs_error(output[visible], expected[visible]) <= 1


@pytest.mark.parametrize("scale", [1, 2.4, 3, 16])
def test_nearest_matches_pillow(scale):
    lr = np.dstack([make_texture(5, 10), np.tri(5, 10, dtype=np.uint8) * 255])
    expected = Image.fromarray(lr).resize(
        (int(10 * scale), int(5 * scale)), Image.Resampling.NEAREST
    )
    assert np.array_equal(eusr_tf.load("nearest", scale=scale, tile=8)(lr), expected)


def test_each_call_may_set_size_and_select_branch():
    make_random_model(scales=(2, 4)).write(Path("m.npz"))
    upscale, lr = eusr_tf.load("m.npz"), make_texture(10, 20)
    assert np.array_equal(upscale(lr, scale=2), eusr_tf.load("m.npz", scale=2)(lr))
    assert upscale(Image.fromarray(lr), width=50).size == (50, 25)
    assert upscale(lr).shape == (40, 80, 3)
    with pytest.raises(eusr_tf.EusrError, match="`scale=0`"):
        upscale(lr, scale=0)


def test_threads_share_loaded_model(upscale):
    images = [make_texture(12 + seed, 30 - seed, seed) for seed in range(6)]
    expected = [upscale(image, scale=len(image) % 3 + 2) for image in images]
    with ThreadPoolExecutor(6) as pool:
        outputs = pool.map(lambda image: upscale(image, scale=len(image) % 3 + 2), images * 2)
    assert all(map(np.array_equal, outputs, expected * 2, strict=True))


@pytest.mark.parametrize("fast_path", [True, False])
def test_load_copies_keras_weights(fast_path):
    from eusr_tf.model_io.keras_model import restore_generator

    generator, lr = restore_generator(make_random_model(scales=(2, 4))), make_texture(8, 8)
    options = {"fast_path": fast_path, "preserve_tone": False}
    upscale, expected = (eusr_tf.load(generator, scale=scale, **options) for scale in (4, 2))
    before = upscale(lr), expected(lr)
    generator.set_weights([3 * weight for weight in generator.get_weights()])
    assert np.array_equal(upscale(lr), before[0])
    assert np.array_equal(upscale(lr, scale=2), before[1])
    assert not np.array_equal(eusr_tf.load(generator, **options)(lr), before[0])


@pytest.mark.parametrize("options", [{"tile": 8}, {"scale": 7}, {"self_ensemble": True}])
def test_progress_fractions_sum_to_1(options):
    fractions, lr = [], np.dstack([make_texture(20, 30), np.tri(20, 30, dtype=np.uint8)])
    Upscaler(SmoothingBackend(), **{"scale": 2} | options)(lr, fractions.append)
    assert sum(fractions) == pytest.approx(1)


def test_tiles_start_on_network_grid():
    assert {span.read.start % 8 for span in split_axis(1000, 4000, 70, 5, grid=8)} == {0}


def test_larger_scale_repeats_network():
    lr, twice = make_texture(20, 30), Upscaler(SmoothingBackend(), 2)
    assert np.array_equal(Upscaler(SmoothingBackend(), 8)(lr), twice(twice(twice(lr))))


@pytest.mark.parametrize("options", [{}, {"denoise": 0.5, "scale": 5}])
def test_gray_image_stored_as_rgb_gains_no_color(options):
    make_random_model(gain=0.9).write(Path("m.npz"))
    output = eusr_tf.load("m.npz", **options)(make_texture(12, 12)[..., :1].repeat(3, 2))
    assert np.ptp(output, axis=2).max() == 0 < np.ptp(output)


def test_undeclared_12_bit_data_is_normalized(upscale):
    lr = make_texture(20, 20)
    output = upscale(np.round(lr * (4095 / 255)).astype(np.uint16))
    assert get_max_abs_error(output * (255 / 4095), upscale(lr)) <= 1


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "CMYK", "I;16"])
def test_pillow_input_gives_pillow_output(mode):
    image = Image.new(mode, (6, 4), 200)
    image.getexif()[0x0112], image.info["dpi"] = (
        6,
        (72, 72),
    )  # EXIF orientation 6 is a rotation by 90 degrees.
    output = eusr_tf.load("bicubic")(image)
    assert (output.mode, output.size, output.info["dpi"]) == (mode, (16, 24), (288, 288))
    assert output.getpixel((5, 5)) == image.getpixel((0, 0))


@pytest.mark.parametrize(
    ("size", "shape"),
    [
        ({"width": 100}, (67, 100)),
        ({"height": 100}, (100, 150)),
        ({"fit": "300x50"}, (50, 75)),
        ({"fit": (60, 300)}, (40, 60)),
        ({"width": 10}, (20, 30)),
    ],
)
def test_max_size_sets_output_shape(size, shape):
    assert eusr_tf.load("bicubic", **size)(make_texture(20, 30)).shape[:2] == shape
