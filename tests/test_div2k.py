"""The real builder of tensorflow-datasets, on tiny archives from a loopback server."""

import functools
import shutil
import signal
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds
from file_server import serve_files
from support import make_texture, read_pixels, save_image
from tensorflow_datasets.core.download import checksums

from eusr_tf import EusrError
from eusr_tf.data.div2k import prepare_builder
from eusr_tf.data.loading import load_pairs
from eusr_tf.images.resize import downsample_bicubic


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A server with the four archives, which are also in zips/."""
    Path("zips").mkdir()
    for split, numbers in {"train": range(1, 41), "valid": (801, 802)}.items():
        with (
            zipfile.ZipFile(f"zips/DIV2K_{split}_HR.zip", "w") as hr_archive,
            zipfile.ZipFile(f"zips/DIV2K_{split}_LR_bicubic_X4.zip", "w") as lr_archive,
        ):
            for number in numbers:
                hr = make_texture(64, 72, number)
                lr = downsample_bicubic(hr, 4)
                hr_archive.write(save_image(f"DIV2K_{split}_HR/{number:04}.png", hr))
                lr_archive.write(save_image(f"DIV2K_{split}_LR_bicubic/X4/{number:04}x4.png", lr))
    monkeypatch.setattr(
        tfds, "builder", functools.partial(tfds.builder, data_dir=tmp_path / "tfds")
    )
    monkeypatch.setattr(
        tfds.download.DownloadManager, "_download", lambda *_: pytest.fail("TFDS's own download")
    )
    config = functools.partial(tfds.download.DownloadConfig, num_shards=2)
    monkeypatch.setattr(tfds.download, "DownloadConfig", config)
    builder, url_infos = tfds.builder("div2k/bicubic_x4"), {}
    with serve_files(monkeypatch) as server:
        for key, url in builder.builder_config.download_urls.items():
            path = tmp_path / "zips" / url.rpartition("/")[2]
            server.files[path.name] = path.read_bytes()
            monkeypatch.setitem(
                builder.builder_config.download_urls, key, f"{server.url}/{path.name}"
            )
            url_infos[f"{server.url}/{path.name}"] = checksums.compute_url_info(path)
        monkeypatch.setattr(type(builder), "url_infos", url_infos)
        yield server


def test_div2k_works_offline_from_its_archives_in_the_default_order_of_tfds(server, monkeypatch):
    monkeypatch.setenv("EUSR_OFFLINE", "1")
    with pytest.raises(EusrError, match=r"downloads/manual.*EUSR_OFFLINE"):
        load_pairs("div2k", (4,), 8, 10)
    shutil.copytree("zips", "tfds/downloads/manual")
    training, validation = load_pairs("div2k", (2, 3, 4), 8, 10)
    assert server.requests == []
    assert {pair.hr.tobytes() for pair in validation} == {
        read_pixels(path).tobytes() for path in Path("DIV2K_valid_HR").iterdir()
    }
    for pair in training:
        assert all(np.array_equal(pair.lr[s], downsample_bicubic(pair.hr, s)) for s in (2, 3, 4))
    # Stored runs identify images by this order, which with such shards is not the stored order.
    builder = prepare_builder()
    assert min(builder.info.splits["train"].shard_lengths) > 16
    assert builder.info.splits["train"].num_shards > 1
    examples = builder.as_dataset(split="train").as_numpy_iterator()
    assert np.array_equal([pair.hr for pair in training], [example["hr"] for example in examples])
    assert len({pair.digest for pair in training}) == 40


def test_ctrl_c_stops_the_download_and_the_next_run_resumes_it(server, request):
    # A shell starts a background job with Ctrl-C ignored.
    inherited_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited_handler))
    stopped = threading.Event()

    def interrupt_download(output, body):
        output.write(body[:2048])
        stopped.wait(0.5)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        stopped.wait(20)

    server.faults = [interrupt_download]
    previous_threads = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        prepare_builder()
    new_threads = set(threading.enumerate()) - previous_threads
    stopped.set()
    assert [thread for thread in new_threads if not thread.daemon] == []
    assert not list(Path("tfds/downloads/manual").glob("*.zip"))
    assert prepare_builder().info.splits["train"].num_examples == 40
    assert [offset for _, offset in server.requests] == [0, 2048, 0, 0, 0]
