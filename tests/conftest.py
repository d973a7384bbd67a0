import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(EUSR_OFFLINE="1", NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="3")
os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Exact resuming, and the fast path, are a CPU's.
os.environ.pop("TF_CONFIG", None)

from support import write_photos

from eusr_tf.cli import main

settings.register_profile(
    "quick",
    max_examples=25,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has an empty working directory, cache and assets directory."""
    monkeypatch.chdir(tmp_path)
    for name in ("EUSR_CACHE", "EUSR_ASSETS", "KERAS_HOME"):
        monkeypatch.setenv(name, str(tmp_path / f".{name.lower()}"))


@pytest.fixture
def data(monkeypatch):
    """The directory of public test data (docs/development.md)."""
    directory = Path(os.environ.get("EUSR_TEST_DATA", "/nowhere"))
    if not directory.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("EUSR_TEST_DATA is not a directory")
    monkeypatch.setenv("EUSR_ASSETS", str(directory / "assets"))
    return directory


@pytest.fixture
def hub(data, monkeypatch):
    """Allow the download of pretrained weights, for tests that also have the test data."""
    monkeypatch.setenv("EUSR_OFFLINE", "0")


@pytest.fixture
def photos():
    return write_photos(Path("photos"))


@pytest.fixture
def eusr(capsys):
    """Runs a command in this process, checks its exit status, and returns all that it printed."""

    def run_command(command, *more, status=0):
        result = main([*command.split(), *map(str, more)])
        printed = "".join(capsys.readouterr())
        assert result == status, printed
        return printed

    return run_command
