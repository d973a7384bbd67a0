import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, read_pixels


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_installed_package_works_outside_the_checkout(route, photos, tmp_path):
    source, target = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT,
        source,
        ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__"),
    )
    if route == "wheel":  # Built from the source distribution, so that is tested too.
        subprocess.run(
            [sys.executable, "-m", "build", "--no-isolation", "-o", "dist", source], check=True
        )
        (package,) = Path("dist").glob("*.whl")
    else:
        for command in (
            "init -q",
            "add .",
            "-c user.name=t -c user.email=t@example.com commit -qm t",
        ):
            subprocess.run(["git", *command.split()], cwd=source, check=True)
        package = f"git+{source.as_uri()}"
    environment = {**os.environ, "PYTHONPATH": str(target)}
    install = [
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        target,
        package,
    ]
    subprocess.run([sys.executable, "-m", *install], check=True, env=environment)
    assert {path.name for path in target.iterdir() if path.suffix != ".dist-info"} == {
        "bin",
        "eusr_tf",
    }

    def run_command(*command):
        return subprocess.check_output(command, env=environment, text=True)

    assert run_command(sys.executable, "-c", "import eusr_tf; print(eusr_tf.__file__)").startswith(
        str(target)
    )
    assert "--filters=32" in run_command(
        sys.executable, "-m", "eusr_tf", "train", "--preset=demo", "--dry_run"
    )
    for path in (ROOT / "eusr_tf").rglob("*.*"):
        if "__pycache__" not in path.parts:
            assert (target / path.relative_to(ROOT)).exists(), path
    run_command(target / "bin/eusr", "upscale", "photos/0.png")
    assert read_pixels("photos/0_x4.png").shape == (288, 320, 3)
