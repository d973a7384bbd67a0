"""The named test sets, downloaded on first use."""

import os
from pathlib import Path

from tqdm import tqdm

from eusr_tf.errors import EusrError
from eusr_tf.parallel import map_in_threads
from eusr_tf.storage import downloads

BENCHMARKS = ("Set5", "Set14", "BSD100", "Urban100")

_SELF_EX_SR = "jbhuang0604/SelfExSR/8f6dd8c1d20cb7e8792a7177b4f6fd677633f598/data"


def locate_set(name: str | Path, label: str) -> Path:
    """Return the directory `name`, or else that of the benchmark set called `name`.

    `label` names the argument in an error message.
    """
    directory = Path(os.path.expanduser(name))
    if os.path.isdir(directory):
        return directory
    for benchmark in BENCHMARKS:
        if benchmark.lower() == str(name).lower():
            return fetch_benchmark(benchmark)
    raise EusrError(
        f"{label}: {name} is not a directory that can be opened. Give a directory of images, or "
        f"one of: {', '.join(BENCHMARKS)}."
    )


def fetch_benchmark(name: str) -> Path:
    """Return the parent of the HR and LR directories of the set `name`, downloading its files."""
    lines = Path(__file__).with_name("benchmarks.sha256").read_text().splitlines()
    digests = {path: digest for digest, path in map(str.split, lines)}
    paths = [path for path in digests if path.startswith(f"{name}/")]
    directory = downloads.get_assets_directory()

    def fetch_image(path: str) -> None:
        url = downloads.get_github_url(_SELF_EX_SR, name, "image_SRF_4", Path(path).name)
        downloads.fetch_file(directory / path, url, f"sha256:{digests[path]}", progress=False)

    results = map_in_threads(fetch_image, paths)
    list(tqdm(results, f"Fetching {name}", len(paths), leave=False, delay=1, disable=None))
    return directory / name
