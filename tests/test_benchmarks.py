"""benchmarks/run.py, at its tiny size."""

import importlib
import re
import shutil
from pathlib import Path

import pytest
from support import ROOT


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    module = importlib.import_module("run")
    monkeypatch.setattr(module, "PAGE_PATH", Path(shutil.copy(module.PAGE_PATH, ".")).absolute())
    return module


def test_page_has_one_section_per_table(script):
    names = re.findall(r"<!-- (\w+) -->", script.PAGE_PATH.read_text())
    assert sorted(name for name in names if name != "end") == sorted(["machine", *script.TABLES])


def test_worker_reports_time_and_peak_memory_of_command(script):
    job = script.make_job("run_command", arguments="-c bytes([1])*300_000_000 {}", size="8x8")
    (result,) = importlib.import_module("harness").compare_jobs([job], 0, in_process=False)
    assert result.seconds > 0
    assert 300e6 < result.peak_bytes < 400e6


def test_tiny_run_fills_every_table_beside_pytorch(script, data):
    pytest.importorskip("spandrel")
    page = script.PAGE_PATH.read_text()
    for name in script.TABLES:
        page = script.replace_section(page, name, "EMPTY")
    script.PAGE_PATH.write_text(page)
    script.main(["--size=tiny", "--write"])
    page = script.PAGE_PATH.read_text()
    assert "EMPTY" not in page
    for engine in ("eusr_tf", "PyTorch", "spandrel", "ncnn"):
        assert re.search(rf"\| {engine} \| \d[\d.]* \| \d+\.\d\d \| [\d,]+ \|", page)
