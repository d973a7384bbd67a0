"""The score files and SR images that `evaluate` writes."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest
from support import ROOT, make_random_model, make_texture, save_image, write_photos

from eusr_tf import EusrError, evaluate
from eusr_tf.cli import main

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes and FIFOs")


def read_json(path):
    return json.loads(Path(path).read_text())


def read_directory(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def test_several_sets_and_models_score_as_they_do_alone_and_from_saved_images(photos, eusr):
    write_photos(Path("more/photos"), 2, (40, 48))
    make_random_model(skip=True).write(Path("run/generator.npz"))
    sets = "--hr=photos --hr=more/photos --metrics=psnr"
    printed = eusr(f"evaluate {sets} --model=bicubic,run --output=scores --save_dir=out")
    assert "Protocol: x4" in printed
    files = [read_json(path) for path in Path("scores").iterdir()]
    assert len({(scores["method"], scores["set"]) for scores in files}) == 4
    alone = evaluate("more/photos", model="run", metrics="psnr")
    assert list(alone["images"]) == ["0", "1"]
    assert read_json("scores/run_more_photos.json")["images"] == alone["images"]
    from_files = evaluate(["photos", "more/photos"], sr="out/run", metrics="psnr")
    assert from_files[1]["images"] == alone["images"]
    assert f"{alone['mean']['psnr']:.4f}" in eusr("compare scores")


def test_only_the_same_job_replaces_a_score_file(photos, eusr):
    shutil.copytree(photos, "a")
    shutil.copytree(photos, "copy_of_a")
    save_image(shutil.copytree(photos, "b") + "/0.png", make_texture(72, 80, 9))
    command = "evaluate --hr=photos --name=c,d --output=s.json"
    eusr(command, "--sr=copy_of_a")
    eusr(command, "--sr=a")
    content = Path("s.json").read_bytes()
    for flags in ("--sr=b", "--model=bicubic", "--sr=a --protocol=rgb", "--sr=a --metrics=psnr"):
        assert "--overwrite" in eusr(f"{command} {flags}", status=2)
    save_image("a/0.png", make_texture(72, 80, 9))
    assert "--overwrite" in eusr(command, "--sr=a", status=2)
    assert Path("s.json").read_bytes() == content
    eusr(command, "--sr=b", "--overwrite")
    scores = read_json("s.json")
    assert (scores["method"], scores["sources"]["0"]["sr"]) == ("c,d", "./b/0.png")


@pytest.mark.parametrize("output", ["--output=out/s.json", "--save_dir=out"])
def test_new_weights_at_the_same_path_are_another_job(output, eusr):
    write_photos(Path("photos"), 1, (24, 24))
    make_random_model(0).write(Path("m.npz"))
    command = f"evaluate --hr=photos --metrics=psnr --model=m.npz {output}"
    eusr(command)
    contents = read_directory("out")
    make_random_model(1).write(Path("m.npz"))
    assert "--overwrite" in eusr(command, status=2)
    assert read_directory("out") == contents


def test_save_dir_replaces_only_unedited_outputs_of_the_same_job(photos, eusr):
    command = "evaluate --hr=photos --metrics=psnr --save_dir=out"
    eusr(command, "--model=bicubic")
    eusr(command, "--model=bicubic")
    contents = read_directory("out")
    assert "--overwrite" in eusr(command, "--model=nearest", status=2)
    with pytest.raises(EusrError, match="`overwrite=True`"):
        evaluate(photos, model=lambda lr: lr.repeat(4, 0).repeat(4, 1), save_dir="out")
    assert read_directory("out") == contents

    Path("out/3.png").unlink()
    eusr("upscale photos/3.png --model=bicubic --output=out/3.png")
    assert "out/3.png" in eusr(command, "--model=bicubic", status=2)
    save_image("out/3.png", make_texture(72, 80, 9))
    assert "out/3.png" in eusr(command, "--model=bicubic", status=2)
    eusr(command, "--model=bicubic", "--overwrite")
    assert read_directory("out") == contents


@posix_only
def test_outputs_are_no_more_accessible_than_their_sources(photos, eusr):
    for path in photos.iterdir():
        path.chmod(0o600)
    eusr("evaluate --hr=photos --model=bicubic --save_dir=out --output=out/s.json")
    eusr("compare out/s.json --output=private")
    Path("out/s.json").chmod(0o644)
    eusr("compare out/s.json --output=shared")
    paths = [*Path("out").glob("*.png"), *Path("private").iterdir(), *Path("shared").glob("crops*")]
    assert len(paths) == 4 + 6 + 2
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600}


def test_standard_output_contains_only_the_score_file(photos, capsys):
    assert main(["evaluate", "--hr=photos", "--model=bicubic", "--output=-"]) == 0
    output, table = capsys.readouterr()
    assert json.loads(output)["sources"]["0"]["hr"] == "./photos/0.png"
    assert "PSNR" in table
    assert not Path("-").exists()


@posix_only
def test_a_fifo_is_written_through(photos, eusr):
    os.mkfifo("pipe")
    # A nonblocking reader cannot hang the test. The file fits in the pipe's buffer.
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        eusr("evaluate --hr=photos --model=bicubic --metrics=psnr --output=pipe")
        assert json.loads(reader.read())["method"] == "bicubic"
    assert Path("pipe").is_fifo()


def test_a_score_file_has_no_user_name_and_moves_with_its_directory(tmp_path, eusr, monkeypatch):
    write_photos(Path("alice/work/photos"), 1)
    make_random_model(skip=True).write(Path("alice/work/pcl/generator.npz"))
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))
    command = "evaluate --hr=alice/work/photos --model=alice/work/pcl"
    for path in ("alice/work/scores/s.json", "elsewhere.json"):
        eusr(command, f"--output={path}")
        assert "alice" not in Path(path).read_text()
        assert tmp_path.name not in Path(path).read_text()
    eusr("compare elsewhere.json --output=first")
    shutil.move("alice/work", "moved")
    eusr("compare moved/scores --output=second")
    assert all(Path(directory, "crops_photos_0.png").exists() for directory in ("first", "second"))


@pytest.mark.parametrize("version", [1, 2])
def test_an_old_score_file_gives_crops_and_is_comparable_with_a_new_one(version, photos, eusr):
    text = (ROOT / f"tests/data/scores_v{version}.json").read_text()
    Path("old.json").write_text(text.replace("/elsewhere", Path.cwd().as_posix()))
    shutil.copytree(photos, "exact")
    eusr("evaluate --hr=photos --sr=exact --metrics=rmse --output=new.json")
    printed = eusr("compare old.json new.json --output=report")
    assert "29.9983" in printed
    assert "-8.0703" in printed
    assert Path("report/crops_photos_0.png").exists()

    eusr("evaluate --hr=photos --model=bicubic --output=old.json")  # The job that wrote it.
    scores, old_scores = read_json("old.json"), json.loads(text)
    assert scores["version"] == 3
    assert old_scores.keys() <= scores.keys()
    assert scores["protocol"] == old_scores["protocol"]
    assert scores["sources"]["0"]["sr_pixels"] == old_scores["sources"]["0"]["sr_pixels"]


def test_a_recipe_of_version_2_replays_the_networks_raw_output(eusr):
    write_photos(Path("photos"), 1, (48, 48))
    eusr("evaluate --hr=photos --model=photo --denoise=1 --nopreserve_tone --output=s.json")
    scores = read_json("s.json") | {"version": 2}
    for key in ("denoise", "preserve_tone", "digest"):
        del scores["recipe"][key]
    Path("s.json").write_text(json.dumps(scores))
    eusr("compare s.json --output=report")  # Without a model digest, it compares the SR digest.
    assert Path("report/crops_photos_0.png").exists()
