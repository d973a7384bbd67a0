import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import make_random_model, make_texture, read_pixels, save_image, write_photos

from eusr_tf import evaluate
from eusr_tf.reports import figures, tables
from eusr_tf.reports.intervals import compute_paired_interval


@pytest.fixture
def scored(photos, eusr):
    """The score files bicubic.json and noisy.json, of one set."""
    for path in photos.iterdir():
        save_image(f"noisy/{path.name}", read_pixels(path) ^ 3)
    eusr("evaluate --hr=photos --model=bicubic --output=bicubic.json")
    eusr("evaluate --hr=photos --sr=noisy --output=noisy.json")


@pytest.fixture
def drawn_figures(monkeypatch):
    """The figures that `compare` makes, in order. Their files are empty, which saves time."""
    collected = []

    def collect_figure(figure, file_format):
        if file_format == "png":
            collected.append(figure)
        return b""

    monkeypatch.setattr(figures, "render_figure", collect_figure)
    return collected


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def get_lines(axes):
    return {line.get_label().strip(): line.get_xydata().tolist() for line in axes.lines}


def write_score_file(path, method, set_name, fields=(), **columns):
    """Write a score file without paths, with one of each metric's `columns` for each image."""
    rows = zip(*columns.values(), strict=True)
    images = {str(i): dict(zip(columns, row, strict=True)) for i, row in enumerate(rows)}
    scores = {"format": "eusr_tf scores", "version": 2, "protocol": "x4", **dict(fields)}
    scores |= {"method": method, "set": set_name, "images": images}
    scores["sources"] = {name: {"hr_pixels": set_name + name} for name in images}
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(json.dumps(scores))


def edit_score_file(path, output_path, **fields):
    Path(output_path).write_text(json.dumps(json.loads(Path(path).read_text()) | fields))


def test_a_report_has_tables_plots_and_crops_with_names_escaped(data, eusr):
    for index in range(3):
        save_image(f"set/{index}.png", make_texture(208, 208, index))
        save_image(f"noisy/{index}.png", make_texture(208, 208, index) ^ 3)
    command = "evaluate --hr=set --metrics=rmse,psnr,ssim,niqe"
    eusr(command, "--output=a.json", "--model=bicubic")
    eusr(command, "--output=b.json", "--sr=noisy", "--name==a|b_c%$^$")
    eusr("compare a.json b.json --output=r --crops=1:8:8:32")
    first, second = read_rows("r/table.csv")
    assert list(first) == ["Set", "Method", "RMSE", "PSNR", "SSIM", "NIQE", "Images"]
    assert float(first["NIQE"]) < float(second["NIQE"])
    assert "'=a|b_c%$^$" in (first["Method"], second["Method"])
    assert r"=a\|b\_c%" in Path("r/table.md").read_text()
    assert r"=a\textbar{}b\_c\%" in Path("r/table.tex").read_text()
    assert "yes" in Path("r/differences.md").read_text()
    for stem in ("plot_set", "crops_set_1_8_8_32"):
        assert Path(f"r/{stem}.pdf").read_bytes().startswith(b"%PDF")
        assert read_pixels(f"r/{stem}.png").std() > 0


def test_published_results_join_only_the_real_bsd100(data, eusr, drawn_figures):
    scores = evaluate("BSD100", model="bicubic", metrics="rmse,psnr", output="real.json")
    images = {name: values | {"pi": 7.0} for name, values in scores["images"].items()}
    edit_score_file("real.json", "renamed.json", set="B", images=images)
    eusr("compare renamed.json --published --output=r")
    assert (
        "B,EUSR-PCL (published),13.0691,27.1131,0.7043,3.2417," in Path("r/table.csv").read_text()
    )
    for axes, x in zip(drawn_figures[0].axes, (13.0691, 27.1131), strict=True):
        assert {text.get_text(): text.xy for text in axes.texts}["EUSR-PCL"] == (x, 3.2417)
        assert get_lines(axes)["HR (published)"][0][1] == 2.2974

    edit_score_file("real.json", "subset.json", images=dict(list(images.items())[:99]))
    edit_score_file("real.json", "basicsr.json", protocol="x4, unrounded")
    sources = {name: x | {"lr_pixels": name} for name, x in scores["sources"].items()}
    edit_score_file("real.json", "degraded.json", sources=sources)
    evaluate(write_photos(Path("BSD100"), 2), model="bicubic", metrics="psnr", output="fake.json")
    for name in ("subset", "basicsr", "degraded", "fake"):
        printed = eusr(f"compare {name}.json --published")
        assert "EUSR-PCL" not in printed
        assert "--published adds no rows" in printed


def test_perception_values_of_one_model_form_a_curve(eusr, drawn_figures):
    write_photos(Path("photos"), 1, (24, 24))
    make_random_model(0, skip=True).write(Path("run/start.npz"))
    make_random_model(1, skip=True).write(Path("run/generator.npz"))
    eusr("evaluate --hr=photos --metrics=psnr --output=s --model=run --perception=0.5,0")
    eusr("evaluate --hr=photos --metrics=psnr --output=s --model=run,bicubic")
    expected = []
    for pi, name in enumerate(("run-perception0", "run-perception0.5", "run", "bicubic")):
        path = Path(f"s/{name}_photos.json")
        psnr = json.loads(path.read_text())["mean"]["psnr"]
        edit_score_file(path, path, images={"0": {"psnr": psnr, "pi": pi}}, scale=None)
        expected.append([psnr, pi])
    eusr("compare s --output=r")
    lines = get_lines(drawn_figures[0].axes[0])
    assert lines == {"run, by perception": expected[:3], "bicubic": expected[3:]}
    assert len({psnr for psnr, _ in expected}) == 4


def test_costs_are_plotted_against_psnr(eusr, drawn_figures):
    write_score_file("s/a.json", "a", "A", {"parameters": 10, "flops_per_lr_pixel": 90}, psnr=[27])
    write_score_file("s/b.json", "b", "A", {"parameters": 500}, psnr=[28])
    write_score_file("s/c.json", "bicubic", "A", {"parameters": 0}, psnr=[25])
    write_score_file("s/d.json", "unknown cost", "A", psnr=[29])
    eusr("compare s --costs --output=r")
    by_parameters, by_flops = map(get_lines, drawn_figures[0].axes)
    assert by_parameters == {"a": [[10, 27]], "b": [[500, 28]], "bicubic": [[0, 25], [1, 25]]}
    assert by_flops == {"a": [[90, 27]], "bicubic": [[0, 25], [1, 25]]}
    assert Path("r/costs_A.pdf").exists()


def test_incomparable_files_are_rejected_by_name(scored, eusr):
    eusr("evaluate --hr=photos --model=bicubic --scale=2 --name=two --output=x2.json")
    write_photos(Path("other"), 2)
    write_photos(Path("elsewhere/photos"), 2)
    eusr("evaluate --hr=other --model=bicubic --name=b --output=other.json")
    eusr("evaluate --hr=elsewhere/photos --model=bicubic --output=same_set_name.json")
    edit_score_file("noisy.json", "same_method_name.json", method="bicubic")
    Path("invalid.json").write_text("[]")
    reasons = {
        "x2": "protocols",
        "other": "image sets",
        "same_set_name": "different images",
        "same_method_name": "--average_runs",
        "invalid": "not a score file",
    }
    for name, reason in reasons.items():
        printed = eusr(f"compare bicubic.json {name}.json", status=2)
        assert f"{name}.json" in printed
        assert reason in printed


def test_seeds_are_averaged_and_each_run_counts_once(scored, eusr):
    edit_score_file("noisy.json", "seed.json", method="bicubic-seed1")
    shutil.copy("seed.json", "copy.json")
    eusr("evaluate --hr=photos --sr=noisy --metrics=psnr --name=bicubic-seed2 --output=again.json")
    means = [json.loads(Path(f"{x}.json").read_text())["mean"] for x in ("bicubic", "noisy")]
    printed = eusr("compare bicubic.json again.json seed.json seed.json copy.json --average_runs")
    assert "mean of 2 runs" in printed
    for metric in ("psnr", "ssim"):  # again.json lacks SSIM, which seed.json supplies.
        assert f"{np.mean([mean[metric] for mean in means]):.4f}" in printed
    assert "counts once" in eusr("compare seed.json copy.json")


@pytest.mark.parametrize("directory", ["noisy", "photos"])
def test_crops_never_show_other_files_than_were_scored(directory, scored, eusr, drawn_figures):
    eusr("compare noisy.json --output=r")
    assert list(Path("r").glob("crops*"))
    save_image(f"{directory}/0.png", make_texture(72, 80, 9))
    assert "score it again" in eusr("compare noisy.json --output=r")
    assert not list(Path("r").glob("crops*"))


def test_recomputed_crops_are_checked_by_the_model_digest(photos, eusr, drawn_figures):
    make_random_model(0).write(Path("m.npz"))
    scores = evaluate(photos, model="m.npz", metrics="psnr", output="s.json")
    # Another device rounds some pixels differently.
    sources = {name: x | {"sr_pixels": "0" * 16} for name, x in scores["sources"].items()}
    edit_score_file("s.json", "s.json", sources=sources)
    eusr("compare s.json --output=r")
    assert Path("r/crops_photos_0.png").exists()
    make_random_model(1).write(Path("m.npz"))
    assert "m.npz has changed" in eusr("compare s.json --output=r")
    assert not Path("r/crops_photos_0.png").exists()


def test_intervals_agree_with_scipy():
    rng = np.random.default_rng(1)
    baseline = rng.normal(27, 3, 60)
    differences = rng.normal(0.1, 0.2, 60)
    bounds = stats.bootstrap([differences], np.mean, method="percentile", rng=0).confidence_interval
    interval = compute_paired_interval("psnr", baseline + differences, baseline)
    assert interval == pytest.approx((differences.mean(), *bounds), abs=0.004)


def test_intervals_cover_the_true_difference_with_three_seeds(monkeypatch):
    monkeypatch.setattr("eusr_tf.reports.intervals._RESAMPLES", 200)
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(400):
        image_effects, interactions = rng.normal(27, 3, 30), rng.normal(0, 0.2, (2, 1, 30))
        values, baseline = image_effects + interactions + rng.normal(0, 0.1, (2, 3, 1))
        _, low, high = compute_paired_interval("psnr", values, baseline)
        is_covered.append(low < 0 < high)
    assert 0.93 <= np.mean(is_covered) <= 0.99


@given(st.text(alphabet='=+-@|\\\n\t"&%_ a,', min_size=1))
def test_any_name_stays_one_cell_of_text(name):
    rows = [["Method", "PSNR"], [name, -1.0]]
    cell, number = list(csv.reader(tables.format_csv_table(rows).splitlines()))[1]
    assert not cell.lstrip().startswith(("=", "+", "-", "@"))
    assert number == "-1.0000"
    _, _, markdown_row = tables.format_markdown_table(rows).splitlines()
    assert markdown_row.replace("\\\\", "").replace("\\|", "").count("|") == 3
    assert tables.format_latex_table(rows).splitlines()[5].replace("\\&", "").count("&") == 1


def test_a_name_that_looks_like_a_number_stays_text():
    assert "007" in tables.format_text_table([["Image", "PSNR"], ["007", 1.0]])


def test_tables_show_seeds_sets_costs_and_plugin_metrics(eusr, drawn_figures):
    fields = {"parameters": 1_517_571, "flops_per_lr_pixel": 3_970_000, "seconds_per_image": 0.25}
    fields["better"] = {"my_iqa": "higher"}
    for name in "AB":
        scores = {"psnr": [25, 27], "dists": [0.2, 0.3], "my_iqa": [1, 2]}
        write_score_file(f"s/{name}.json", "base", name, **scores)
        for seed, suffix in enumerate(("", "-seed1", "-seed2")):
            scores = {"psnr": [26 + seed, 28 + seed], "dists": [0.3, 0.4], "my_iqa": [3, 5]}
            write_score_file(f"s/{name}{seed}.json", f"ours{suffix}", name, fields, **scores)
    printed = eusr("compare s --average_runs --costs --baseline=base --output=r")
    assert "does not contain the paths" in printed
    row = read_rows("r/table.csv")[1]
    assert row["Method"] == "ours (mean of 3 runs)"
    assert (row["PSNR"], row["PSNR SD"], row["my_iqa"]) == ("28.0000", "1.0000", "4.0000")
    assert (row["Parameters"], row["Seconds per image"]) == ("1517571", "0.2500")
    psnr, _, my_iqa = read_rows("r/differences.csv")[:3]
    # The images all agree, so the interval is Student's for the three seeds.
    expected = stats.ttest_1samp([1, 2, 3], 0).confidence_interval()
    assert (float(psnr["95% from"]), float(psnr["95% to"])) == pytest.approx(expected, abs=1e-4)
    assert my_iqa["Difference"] == "2.5000"
    latex = Path("r/table.tex").read_text()
    assert r"\multicolumn{4}{c}{A} & \multicolumn{4}{c}{B}" in latex
    assert r"base & -- & -- & 26.00 & \textbf{0.2500} & 1.500 & -- & 26.00" in latex
    assert r"ours (3 runs) & 1.52\,M & 3.97\,M & \textbf{28.00}{\scriptsize\,$\pm$\,1.00}" in latex
    assert r"\textbf{4.000}" in latex
    assert Path("r/plot_B_dists.pdf").exists()


def test_a_report_replaces_only_its_own_files(eusr):
    write_score_file("a.json", "a", "A", psnr=[25, 27])
    Path("paper").mkdir()
    Path("paper/table.tex").write_text("mine")
    assert "table.tex" in eusr("compare a.json --output=paper", status=2)
    assert {x.name: x.read_text() for x in Path("paper").iterdir()} == {"table.tex": "mine"}
    eusr("compare a.json --output=paper --overwrite")
    write_score_file("a.json", "a", "A", psnr=[35, 37])
    eusr("compare a.json --output=paper")
    assert "36.00" in Path("paper/table.tex").read_text()
    Path("paper/table.md").write_text("edited")
    assert "table.md" in eusr("compare a.json --output=paper", status=2)


def test_a_report_removes_only_its_own_stale_files(eusr):
    write_score_file("a.json", "a", "A", psnr=[25, 27])
    write_score_file("b.json", "b", "A", psnr=[26, 29])
    eusr("compare a.json b.json --output=r")
    Path("r/differences.tex").write_text("edited")
    Path("r/notes.md").write_text("mine")
    assert "differences.tex" in eusr("compare a.json --output=r")
    names = {path.name for path in Path("r").glob("[!.]*")}
    assert names == {"table.md", "table.csv", "table.tex", "differences.tex", "notes.md"}


def test_other_lr_images_are_another_set(photos, eusr):
    write_photos(Path("degraded"), size=(18, 20))
    command = "evaluate --hr=photos --model=bicubic --metrics=rmse"
    eusr(command, "--output=clean.json")
    eusr(command, "--output=degraded.json", "--lr=degraded")
    eusr(command, "--output=second.json", "--lr=degraded", "--name=second")
    assert "--lr" in eusr("compare clean.json second.json", status=2)
    eusr("compare clean.json degraded.json second.json --output=r")
    (row,) = read_rows("r/differences.csv")
    assert (row["Set"], row["Difference"]) == ("photos (degraded)", "0.0000")


def test_differences_without_hr_images_are_marked_as_paired_by_name(eusr):
    directories = [write_photos(Path(name), 2, (8, 8 + len(name))) for name in ("a", "bb")]
    evaluate(sr=directories, metrics=[lambda sr: sr.mean()], output="s")
    assert "paired by name alone" in eusr("compare s")
