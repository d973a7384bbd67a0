"""`eusr ui`: the command in headless Chromium, and the workspace behind the page."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect, sync_playwright
from support import get_max_abs_error, make_texture, read_pixels, save_image

import eusr_tf
from eusr_tf.ui.workspace import Settings, Workspace

SETTINGS = Settings("bicubic", 2, "", "", "", False, False, False)
# The command, with a hook that blocks and logs any connection or DNS query beyond loopback.
GUARDED_COMMAND = """
import sys
from eusr_tf.cli import run_script

def block_other_hosts(event, arguments):
    if event not in ("socket.getaddrinfo", "socket.connect"):
        return
    host = arguments[1][0] if event == "socket.connect" else arguments[0]
    if host not in ("127.0.0.1", b"127.0.0.1"):
        open("other_hosts.txt", "a").write(f"{event} {arguments}")
        raise OSError("blocked")

sys.addaudithook(block_other_hosts)
run_script("ui", "--nobrowser", "--model=bicubic")
"""
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        page = browser.new_page()
        page.set_default_timeout(120_000)
        expect.set_options(timeout=120_000)
        yield page
        browser.close()


@pytest.fixture
def server(tmp_path):
    Path("temporary").mkdir()
    environment = os.environ | {"TMPDIR": str(tmp_path / "temporary")}
    environment["GRADIO_ANALYTICS_ENABLED"] = "True"  # The command must override it.
    command = [sys.executable, "-c", GUARDED_COMMAND]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        yield process
        process.kill()


def test_page_from_upload_to_download(server, page, eusr):
    exif = Image.Exif()
    exif[ExifTags.Base.Artist] = "A. Uthor"
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitudeRef] = "N"
    save_image("a.jpg", make_texture(40, 60), exif=exif)
    url = re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline())[0]
    listeners = [c for c in psutil.Process(server.pid).net_connections() if c.status == "LISTEN"]
    assert [listener.laddr.ip for listener in listeners] == ["127.0.0.1"]
    foreign_urls = []
    page.route(
        re.compile(f"^(?!{re.escape(url)})"),
        lambda route: (foreign_urls.append(route.request.url), route.abort()),
    )

    page.goto(url)
    page.locator("#inputs input[type=file]").set_input_files(
        [
            {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": Path("a.jpg").read_bytes()},
            {"name": "<b id=markup>bad.png", "mimeType": "image/png", "buffer": b"not an image"},
        ]
    )
    preview = page.get_by_label("Preview")
    expect(preview).to_have_value("a.jpg: 60x40 to 240x160 pixels.")
    page.get_by_label("number input for Scale").fill("2")
    expect(preview).to_have_value("a.jpg: 60x40 to 120x80 pixels.")
    expect(page.locator("#comparison img").last).to_have_js_property("naturalWidth", 120)
    expect(page.get_by_role("button", name="Undo")).to_be_disabled()
    page.locator("#comparison").hover(position={"x": 100, "y": 100})
    page.mouse.wheel(0, -500)
    expect(page.get_by_role("button", name="Undo")).to_be_enabled()
    page.get_by_role("button", name="Upscale", exact=True).click()
    expect(page.get_by_label("Status")).to_have_value(re.compile(r"1 of 2\.\n[^/]*bad\.png"))
    with page.expect_download() as download:
        page.locator("#outputs a[download]").click()

    eusr("upscale a.jpg --model=bicubic --scale=2")
    assert download.value.suggested_filename == "a_x2.jpg"
    assert download.value.path().read_bytes() == Path("a_x2.jpg").read_bytes()
    assert page.locator("#markup").count() == 0
    assert list(Path("temporary").rglob("a_x2.jpg"))
    server.terminate()
    assert server.wait(60) == 143
    assert os.listdir("temporary") == foreign_urls == []
    assert not Path("other_hosts.txt").exists()


def test_batch_gives_archive_and_reports_lost_transparency(tmp_path):
    paths = [
        save_image("first/a.png", make_texture(8, 8)),
        save_image("second/a.png", make_texture(8, 8, 1)[..., :2]),
    ]
    fractions = []
    result = Workspace(tmp_path).upscale_files(
        paths, SETTINGS._replace(format="jpeg"), fractions.append
    )
    assert zipfile.ZipFile(result.output_paths[0]).namelist() == ["a_x2.jpg", "a_png_x2.jpg"]
    assert fractions == [0.5, 1]
    assert result.messages[0] == "Upscaled 2 of 2."
    assert re.match(r"a_png_x2\.jpg: JPEG has no alpha", result.messages[1])


def test_stop_leaves_no_partial_output(tmp_path):
    workspace, path = Workspace(tmp_path), save_image("a.png", make_texture(1600, 520))
    result = workspace.upscale_files([path], SETTINGS, lambda fraction: workspace.cancelled.set())
    assert result == ([], ["Upscaled 0 of 1.", "Stopped."])
    assert [file.name for file in tmp_path.rglob("*") if file.is_file()] == ["a.png"]


def test_clicked_region_matches_full_output(tmp_path):
    path = save_image("a.png", make_texture(400, 960))  # Its thumbnail is half as large.
    comparison = Workspace(tmp_path).compare_region(path, SETTINGS, (479, 100))
    expected = eusr_tf.load("bicubic", scale=2)(read_pixels(path))[208:592, -384:]
    assert get_max_abs_error(comparison.upscaled, expected) == 0


def test_invalid_flags_get_message(eusr, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    assert "missing.npz" in eusr("ui --model=missing.npz", status=2)
    assert "--port=0" in eusr("ui --port=0", status=2)
    monkeypatch.setitem(sys.modules, "gradio", None)
    assert '".[ui]"' in eusr("ui", status=2)
