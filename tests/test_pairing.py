"""The rules of pairing, which training and scoring share."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import make_texture, save_image

from eusr_tf import EusrError, evaluate, write_image
from eusr_tf.data.discovery.paired_paths import find_pairs
from eusr_tf.data.loading import load_pairs
from eusr_tf.images.resize import downsample_bicubic

NAMES = ("1", "10", "2")


def write_images(pattern, scale=1, names=NAMES, root="d"):
    for name in names:
        image = make_texture(48, 48, sum(name.encode()))
        save_image(
            Path(root, pattern.format(name)),
            downsample_bicubic(image, scale) if scale > 1 else image,
        )


def find_lr_paths(scales=(4,), root="d", **options):
    pairing = find_pairs(Path(root), "`data`", scales, **options)
    assert pairing.errors == []
    return {source.hr: source.lr for source in pairing.sources}, "\n".join(
        pairing.skipped_files.format_lines()
    )


def make_expected_paths(hr, lr, scale=4):
    return {Path("d", hr.format(n)): {scale: Path("d", lr.format(n))} for n in NAMES}


@pytest.mark.parametrize("scoring", [False, True])
@pytest.mark.parametrize(
    ("hr", "lr", "others"),
    [
        ("{}.png", "{}x4.png", {}),
        ("{}_HR.png", "{}_LR.png", {"{}_SRGAN.png": 1}),
        ("{}_HR.png", "{}_LR4.png", {"{}_LR2.png": 2}),
        ("{}_gt.png", "{}_lq.jpg", {}),
        ("HR/{}.png", "LR/{}.png", {"SRGAN/{}.png": 1, "LR_bicubic/X4/{}x4.png": 4}),
        ("gt/{}.png", "lq/{}.png", {}),
        ("HQ/{}.png", "LQ/{}.png", {}),
        ("original/{}.png", "LRbicx4/{}.png", {}),
        ("HR/{}_HR.png", "LR/{}_HR.png", {}),
        ("test_HR/{}_LR4.png", "test_LR/{}_LR4.png", {}),
        ("train_hr/sub/{}.PNG", "train_lr/sub/{}_x4.bmp", {}),
        # EDSR's benchmarks, BasicSR's, SelfExSR's, Flickr2K and DIV2K.
        ("HR/{}.png", "LR_bicubic/X4/{}x4.png", {"LR_bicubic/X3/{}x3.png": 3}),
        ("GTmod12/{}.png", "LRbicx4/{}.png", {"original/{}.png": 1, "LRbicx2/{}.png": 2}),
        (
            "image_SRF_4/{}_SRF_4_HR.png",
            "image_SRF_4/{}_SRF_4_LR.png",
            {"image_SRF_2/{}_SRF_2_HR.png": 1, "image_SRF_2/{}_SRF_2_LR.png": 2},
        ),
        (
            "Flickr2K_HR/{}.png",
            "Flickr2K_LR_bicubic/X4/{}x4.png",
            {"Flickr2K_LR_unknown/X4/{}x4.png": 4},
        ),
        (
            "DIV2K_train_HR/{}.png",
            "DIV2K_train_LR_bicubic/X4/{}x4.png",
            {
                "DIV2K_train_LR_mild/{}x4m.png": 4,
                "DIV2K_train_HR_sub/{}_s001.png": 1,
                "DIV2K_train_LR_bicubic/X4_sub/{}_s001.png": 4,
            },
        ),
    ],
)
def test_layouts_pair_and_every_other_file_is_named(hr, lr, others, scoring):
    for pattern, scale in {hr: 1, lr: 4, **others}.items():
        write_images(pattern, scale)
    pairs, report = find_lr_paths(scoring=scoring)
    assert pairs == make_expected_paths(hr, lr)
    counts = [int(line.split()[1]) for line in report.splitlines()]
    assert sum(counts) == len(others) * len(NAMES)


def test_realsr_is_trained_on_and_scored_on_its_own_splits():
    for split in ("Train", "Test"):
        for scale in (2, 3, 4):
            write_images(f"Canon/{split}/{scale}/{{}}_HR.png")
            write_images(f"Canon/{split}/{scale}/{{}}_LR{scale}.png", scale)
    assert find_lr_paths((3,))[0] == make_expected_paths(
        "Canon/Train/3/{}_HR.png", "Canon/Train/3/{}_LR3.png", 3
    )
    tested = make_expected_paths("Canon/Test/4/{}_HR.png", "Canon/Test/4/{}_LR4.png")
    assert find_lr_paths(scoring=True)[0] == tested
    with pytest.raises(EusrError, match="`scales=4`"):
        find_lr_paths((2, 4, 8))
    write_images("{}_LR4_out.png", root="results")
    assert evaluate("d", sr="results", metrics="rmse")["mean"]["rmse"] == 0


@pytest.mark.parametrize(("hr", "lr"), [("4/a_HR.png", "4/a_LR4.png"), ("gt/a.png", "lq/a.png")])
def test_evaluate_upscales_the_lr_file_and_not_a_bicubic_image(hr, lr):
    save_image(Path("d", hr), np.full((48, 48, 3), 100, np.uint8))
    save_image(Path("d", lr), np.full((12, 12, 3), 151, np.uint8))
    scores = evaluate("d", model="bicubic", metrics="rmse")
    assert scores["mean"]["rmse"] == pytest.approx(146 - 102, abs=0.21)  # BT.601 luma.


@pytest.mark.parametrize(
    ("large", "small"), [("sharp", "blurry"), ("HR", "input"), (".", "small"), ("a/b", "c")]
)
def test_unlabeled_pairs_are_rejected_with_the_flags_that_pair_them(large, small, eusr):
    write_images(large + "/{}.png")
    write_images(small + "/{}.png", 4)
    flags = f"--hr={Path('d', large)} --lr={Path('d', small)}"
    assert flags in eusr("evaluate --hr=d --model=bicubic", status=2)
    with pytest.raises(EusrError, match=f"`hr={Path('d', large)}` `lr={Path('d', small)}`"):
        load_pairs("d", (4,), 4, 1)
    pairs, _ = find_lr_paths(root=Path("d", large), lr=Path("d", small))
    assert pairs == make_expected_paths(large + "/{}.png", small + "/{}.png")


def test_a_small_copy_beside_its_image_is_never_a_target():
    write_images("{}.png")
    write_images("{}_small.png", 2, names=["2"])
    with pytest.raises(EusrError, match=r"2_small\.png.*_HR and _LR"):
        find_lr_paths()


def test_other_images_that_share_a_name_by_chance_are_hr_images():
    write_images("2023/{}.png")
    save_image("d/2024/1.png", make_texture(24, 24, 5))
    save_image("d/2024/7.png", make_texture(24, 24, 6))
    assert len(find_lr_paths()[0]) == 5


def test_lr_files_are_for_the_scale_that_their_size_says(eusr):
    write_images("HR/{}.png")
    write_images("LR/{}.png", 2)
    assert "x2 LR images come from d/LR" in eusr("evaluate --hr=d --model=bicubic --scale=2")
    assert "--scale=2" in eusr("evaluate --hr=d --model=bicubic", status=2)
    assert find_lr_paths((2, 4))[0] == make_expected_paths("HR/{}.png", "LR/{}.png", 2)
    with pytest.raises(EusrError, match="`scales=2`"):
        find_lr_paths()


def test_two_degradations_are_neither_mixed_nor_guessed():
    write_images("HR/{}.png")
    write_images("LR_jpeg/{}.png", 4)
    write_images("LR_noisy/{}.png", 4)
    assert "several: LR_jpeg/1.png, LR_noisy/1.png" in find_pairs(Path("d"), "", (4,)).errors[0]
    assert find_lr_paths(lr=Path("d/LR_noisy"))[0] == make_expected_paths(
        "HR/{}.png", "LR_noisy/{}.png"
    )
    write_images("LR_bicubic/{}.png", 4, names=NAMES[:2])
    assert find_pairs(Path("d"), "", (4,)).errors == [
        "d/HR/2.png: it has no x4 LR image, and the others do"
    ]


@pytest.mark.parametrize("flags", ["--hr=d", "--hr=d/HR --lr=d/LR"])
def test_what_is_missing_on_either_side_is_named(flags, eusr):
    write_images("HR/{}.png", names=["both", "large"])
    write_images("LR/{}.png", 4, names=["both", "small"])
    printed = eusr(f"evaluate {flags} --model=bicubic", status=2)
    assert "large.png" in printed
    assert "small.png" in printed


def test_eusr_outputs_are_neither_hr_nor_lr(photos, eusr):
    command = "evaluate --hr=photos --model=bicubic --metrics=psnr --save_dir=photos/out"
    first = eusr(command)
    write_image("photos/0_x4.png", make_texture(288, 320))
    write_image("photos/1_LR.png", make_texture(18, 20))
    second = eusr(command)
    assert first[: first.index("Protocol")] == second[: second.index("Protocol")]
    assert "Skipped 6 files that eusr wrote" in second
    assert find_lr_paths(root="photos")[0] == {photos / f"{n}.png": {} for n in range(4)}
    assert "never taken" in eusr("evaluate --hr=photos/out --model=bicubic", status=2)


def test_sr_images_in_a_directory_under_the_hr_images_are_not_among_them():
    write_images("{}.png")
    write_images("method/{}.png")
    assert list(evaluate("d", sr="d/method", metrics="rmse")["images"]) == list(NAMES)


def test_every_skipped_file_is_reported(photos, eusr, monkeypatch):
    write_images("{}.png", names=["mustang_gt", "mustang_red", "locked/a"], root=photos)
    (photos / "scan.psd").write_text("")
    scandir = os.scandir

    def scan_or_deny(path):  # Permissions do not bind root, who may be running the tests.
        if Path(path).name == "locked":
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_or_deny)
    printed = eusr("evaluate --hr=photos --model=bicubic --metrics=psnr")
    for text in ("Found 5 HR images", "mustang_red.png", "scan.psd", "denied): photos/locked"):
        assert text in printed
    assert "permissions" in eusr("evaluate --hr=photos/locked --model=bicubic", status=2)


@given(
    st.lists(st.text("abx14_", min_size=1, max_size=4), min_size=1, max_size=5, unique=True),
    st.sampled_from([("HR/{}.png", "LR/{}.bmp"), ("GT/s/{}.png", "lq/S/{}.PNG")]),
)
def test_any_names_find_their_own_lr_files(names, layout):
    shutil.rmtree("d", ignore_errors=True)
    for name in names:
        for pattern, size in zip(layout, (16, 4), strict=True):
            save_image(Path("d", pattern.format(name)), np.zeros((size, size), np.uint8))
    pairs, _ = find_lr_paths()
    assert {hr.stem: lr[4].stem for hr, lr in pairs.items()} == {name: name for name in names}


def test_an_accent_pairs_however_it_is_stored():
    write_images("HR/{}.png", names=["caf\u00e9"])
    write_images("LR/{}.png", 4, names=["cafe\u0301"])
    assert all(find_lr_paths()[0].values())


@pytest.mark.parametrize(
    ("hr", "lr"),
    [("gt/{}.png", "lq/{}.jpg"), ("{}_HR.png", "{}_LR.png"), ("{}.png", "{}x1.png")],
)
def test_files_of_equal_size_pair_at_scale_1(hr, lr):
    write_images(hr)
    write_images(lr)
    assert find_lr_paths((1,))[0] == make_expected_paths(hr, lr, 1)


def test_unlabeled_pairs_of_equal_size_are_rejected_at_scale_1():
    write_images("clean/{}.png")
    for name in NAMES:
        save_image(f"d/other/{name}.png", make_texture(48, 48, 1000 + int(name)))
    assert len(find_lr_paths((1,))[0]) == 6
    write_images("noisy/{}.png")
    with pytest.raises(EusrError, match="`hr=d/clean` `lr=d/noisy`, or the reverse"):
        find_lr_paths((1,))
    assert len(find_lr_paths((4,))[0]) == 9


LAYOUTS = st.sampled_from(
    [
        ("HR/{}.png", "LR/{}.png"),
        ("HR/{}.png", "LR_bicubic/X4/{}x4.png"),
        ("gt/s/{}.png", "lq/s/{}.png"),
        ("{}_HR.png", "{}_LR.png"),
        ("{}.png", "{}x4.png"),
    ]
)
EXTRA_PATHS = st.builds(
    "{}/{}{}.png".format,
    st.sampled_from([".", "HR", "LR", "LR/X2", "LR_bicubic", "gt/s", "lq/s", "other"]),
    st.sampled_from("ab"),
    st.sampled_from(["", "_HR", "_LR", "x4", "_z"]),
)


def test_every_file_beside_a_paired_layout_has_one_use_or_is_reported():
    accepted_count = 0

    @settings(max_examples=150)
    @given(
        LAYOUTS,
        st.dictionaries(EXTRA_PATHS, st.sampled_from([1, 2, 4]), min_size=1, max_size=2),
        st.booleans(),
    )
    def check_directory(layout, extra_files, scoring):
        nonlocal accepted_count
        shutil.rmtree("d", ignore_errors=True)
        scales = {Path("d", path): scale for path, scale in extra_files.items()}
        for name in "ab":
            scales |= {Path("d", layout[0].format(name)): 1, Path("d", layout[1].format(name)): 4}
        for path, scale in scales.items():
            save_image(path, np.zeros((48 // scale, 48 // scale), np.uint8))
        try:
            pairing = find_pairs(Path("d"), "`data`", (4,), scoring=scoring)
        except EusrError:
            return
        used = [path for source in pairing.sources for path in (source.hr, *source.lr.values())]
        assert len(set(used)) == len(used)
        if not pairing.errors:
            lines = pairing.skipped_files.format_lines()
            assert len(used) + sum(int(line.split()[1]) for line in lines) == len(scales)
            assert all(source.lr[4].name[0] == source.hr.name[0] for source in pairing.sources)
            accepted_count += 1

    check_directory()
    assert accepted_count >= 25  # Otherwise the draws test little but the error paths.
