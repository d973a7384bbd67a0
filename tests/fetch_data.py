"""Downloads the public files that some tests read: python tests/fetch_data.py DIRECTORY

Then set EUSR_TEST_DATA=DIRECTORY. A rerun verifies the existing files and downloads the rest.
"""

import argparse
import csv
import os
import sys
from pathlib import Path

from tqdm import tqdm

from eusr_tf import EusrError
from eusr_tf.data.benchmarks import fetch_benchmark
from eusr_tf.parallel import map_in_threads
from eusr_tf.storage import downloads, pretrained

MANIFEST = Path(__file__).parent / "data" / "public_files.csv"
BENCHMARKS = ("Set5", "Set14", "BSD100")


def fetch_listed_files(directory):
    """Download each file of MANIFEST to its name under `directory`."""
    with MANIFEST.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))

    def fetch_row(row):
        url = downloads.get_github_url(row["source"], row["commit"], row["path"])
        downloads.fetch_file(directory / row["name"], url, f"git:{row['blob']}", progress=False)

    list(tqdm(map_in_threads(fetch_row, rows), "Fetching", len(rows), leave=False, disable=None))


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args(argv).directory.expanduser().absolute()
    os.environ["EUSR_ASSETS"] = str(directory / "assets")
    try:
        fetch_listed_files(directory)
        for name in BENCHMARKS:
            fetch_benchmark(name)
        for name in pretrained.METRIC_FILES:
            pretrained.fetch_metric_weights(name)
    except EusrError as error:
        sys.exit(str(error))
    print(f"export EUSR_TEST_DATA={directory}")


if __name__ == "__main__":
    main(sys.argv[1:])
