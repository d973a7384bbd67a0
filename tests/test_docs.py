import re
import shlex
from pathlib import Path

import pytest
from support import (
    ROOT,
    make_random_model,
    make_texture,
    read_code_blocks,
    read_pixels,
    save_image,
    write_photos,
)

from eusr_tf.cli.parsing import list_presets

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if read_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_run(page):
    save_image("photo.jpg", make_texture(12, 16))
    write_photos(Path("photos"), size=(96, 96))
    write_photos(Path("Set5"), count=2)  # A directory takes precedence over the download.
    code, namespace = "\n".join(read_code_blocks(page, "python")), {}
    exec(code, namespace)
    assert set(re.findall(r"^(?:def|class) (\w+)", code, re.MULTILINE)) <= set(namespace)
    if "large.png" in code:
        assert read_pixels("large.png").shape[0] in (24, 48)


def test_readme_commands_run(eusr):
    save_image("photo.jpg", make_texture(12, 16))
    write_photos(Path("Set5"), count=2)
    lines = "".join(read_code_blocks(PAGES[0], "sh")).splitlines()
    commands = [
        re.sub(r"^python (\w+)\.py|^eusr ", r"\1", line)
        for line in lines
        if re.match("eusr (?!ui)|python ", line)  # tests/test_ui.py runs the server.
    ]
    for name, *arguments in (shlex.split(command, comments=True) for command in commands):
        eusr(name, *arguments, *["--dry_run"] * (name == "train"))
        if "--phase=pretrain" in arguments:  # What the run would have left.
            make_random_model().write(Path("runs/eusr-pretrain/generator.npz"))
    assert read_pixels("photo_x4.jpg").shape == (48, 64, 3)
    assert Path("report/table.md").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_presets_exist(page):
    text = page.read_text()
    assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!http)([^)#]+)", text))
    assert set(re.findall(r"--preset=([a-z_0-9]+)", text)) <= set(list_presets())
